"""The latest of a process's output, with no I/O."""

from warmcell_guest.shared.calls import STDERR, STDOUT


class Log:
    """Bytes from stdout and stderr, in the order that they came. An offset counts from the very first."""

    def __init__(self) -> None:
        self.start = 0  # of what is still kept
        self._data = bytearray()
        self._channels = bytearray()  # one for each byte, which no pattern of writes can make larger

    @property
    def end(self) -> int:
        return self.start + len(self._data)

    def append(self, channel: int, data: bytes) -> None:
        self._data += data
        self._channels += bytes([channel]) * len(data)

    def drop_before(self, offset: int) -> None:
        count = max(min(offset, self.end) - self.start, 0)
        del self._data[:count], self._channels[:count]
        self.start += count

    def read(self, offset: int, size: int) -> tuple[int, bytes]:
        """The channel at `offset`, and up to `size` of its bytes from there on."""
        at = offset - self.start
        channel = self._channels[at]
        switch = self._channels.find(STDERR if channel == STDOUT else STDOUT, at, at + size)
        return channel, bytes(self._data[at : at + size if switch < 0 else switch])
