"""The host's end of one of the Link's streams, for asyncio. See `warmcell_guest.shared.streams`."""

import errno
from collections.abc import Callable
from typing import Self

from warmcell._util import aio, text
from warmcell.errors import GuestError
from warmcell_guest.shared import streams
from warmcell_guest.shared.streams import Reset


class StreamReset(GuestError):
    """The stream is over: the agent has closed it, or the Link has been paused or broken."""

    def __init__(self, reset: Reset) -> None:
        super().__init__(text.one_line(reset.reason), reset.errno)
        self.was_paused = reset == streams.PAUSED


class Stream:
    """Bytes both ways, at the pace of whoever reads them. Leaving a `with` block closes it."""

    def __init__(
        self,
        end: streams.Stream,
        changes: aio.Notifier,
        flush: Callable[[], None],
        on_close: Callable[[], None],
    ) -> None:
        self.request = end.request
        self._end = end
        self._changes = changes
        self._flush = flush
        self._on_close = on_close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def read(self, size: int = streams.WINDOW) -> bytes:
        """Up to `size` bytes, or none once the guest has ended its side. A reset comes after the data."""
        end = self._end
        await self._changes.until(lambda: end.readable or end.at_eof or end.reset)
        if end.reset and not (end.readable or end.at_eof):
            raise StreamReset(end.reset)
        data = end.read(size)
        self._flush()
        return data

    async def read_exactly(self, size: int) -> bytes:
        """`size` bytes, or none if the guest has ended its side before the first."""
        data = b""
        while len(data) < size and (more := await self.read(size - len(data))):
            data += more
        if 0 < len(data) < size:
            raise GuestError("a stream ended in the middle of a record")
        return data

    async def write(self, data: bytes) -> int:
        """Wait for room, and say how many bytes were taken. Those reach the guest even if a pause follows."""
        end = self._end
        await self._changes.until(lambda: end.room or end.reset)
        if end.reset:
            raise StreamReset(end.reset)
        taken = end.write(data)
        self._flush()
        return taken

    def write_eof(self) -> None:
        self._end.write_eof()
        self._flush()

    async def wait_reset(self) -> None:
        """Wait until the guest has closed it, or the Link has been paused or broken."""
        await self._changes.until(lambda: self._end.reset)

    def refuse(self, reason: str = "nothing on the host takes this stream") -> None:
        self.close(Reset(errno.ECONNREFUSED, reason))

    def close(self, reset: Reset = streams.CLOSED) -> None:
        self._end.close(reset)
        self._on_close()
        self._flush()
