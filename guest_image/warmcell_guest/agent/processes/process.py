"""One process: carries bytes between its pipes and the host's streams, and never blocks."""

import contextlib
import dataclasses
import errno
import math
import os
import signal
import time
from collections import deque

from warmcell_guest.agent.processes.log import Log
from warmcell_guest.agent.processes.spawn import Child, set_size
from warmcell_guest.shared import streams
from warmcell_guest.shared.calls import EXIT, OUTPUT_RECORD, ProcessInfo
from warmcell_guest.shared.streams import Reset, Stream
from warmcell_guest.shared.wire import CHUNK, KIB, MIB

FOLLOWER_GRACE = 30.0  # seconds that output is held for a follower that has yet to come, or to come back

_MAX_LAG = 128 * KIB  # of a follower, before the process is held up
_MAX_WRITERS = 16
_MAX_COMMAND = 1000  # characters that are kept to describe it
_LARGEST_PIPE = MIB
_EXIT_RECORD_SIZE = OUTPUT_RECORD.size + 8
_END_OF_INPUT = b"\x04"  # on a terminal


@dataclasses.dataclass(eq=False)
class _Reader:
    """The host's place in the output. With no stream, it is expected back by `deadline`."""

    stream: Stream | None
    offset: int | None  # None if it waits only for the exit
    until: float = math.inf  # the offset that it stops at, if it does not follow
    deadline: float = math.inf


class Process:
    def __init__(
        self, id: str, command: str, child: Child, *, is_terminal: bool, followed: bool, timeout: float | None
    ) -> None:
        self.id = id
        self.pid = child.pid
        self.returncode: int | None = None
        self._command = command[:_MAX_COMMAND]
        self._started = time.time()
        self._kill_at = time.monotonic() + (timeout or math.inf)
        self._is_terminal = is_terminal
        self._stdin = child.stdin
        self._outputs = child.outputs
        self._log = Log()
        self._end_at_exit = math.inf  # a job that it left in the background may write more
        self._readers = [_Reader(None, 0, deadline=time.monotonic() + FOLLOWER_GRACE)] if followed else []
        self._writers: deque[tuple[Stream, bool]] = deque()  # each with whether its end closes stdin
        self._unwritten = b""

    @property
    def has_output_open(self) -> bool:
        return bool(self._outputs)

    @property
    def deadline(self) -> float:
        """When `pump` must be called, if nothing else happens."""
        return min([self._kill_at, *(reader.deadline for reader in self._readers)])

    def describe(self) -> ProcessInfo:
        return {
            "id": self.id,
            "pid": self.pid,
            "command": self._command,
            "pty": self._is_terminal,
            "started": self._started,
            "returncode": self.returncode,
            "output_bytes": self._log.end,
        }

    def descriptors(self) -> tuple[list[int], list[int]]:
        """Those to `read` when they are readable, and those to `pump` for when they are writable."""
        is_held_up = self._log.end - self._slowest() > _MAX_LAG
        blocked = [self._stdin] if self._unwritten and self._stdin is not None else []
        return [] if is_held_up else list(self._outputs), blocked

    def read(self, descriptor: int) -> int:
        """Move what an output has into the log, and say how much that was."""
        if descriptor not in self._outputs:  # it was closed in this turn of the loop
            return 0
        try:
            data = os.read(descriptor, CHUNK)
        except BlockingIOError:
            return 0
        except OSError:  # as a terminal says that nobody has it open
            data = b""
        self._log.append(self._outputs[descriptor], data)
        if not data:
            os.close(descriptor)
            del self._outputs[descriptor]
        return len(data)

    def exited(self, returncode: int) -> None:
        """What is in its pipes now is the last that counts as its own output."""
        for descriptor in list(self._outputs):
            left = _LARGEST_PIPE
            while left > 0 and (count := self.read(descriptor)):
                left -= count
        self.returncode, self._end_at_exit, self._kill_at = returncode, self._log.end, math.inf
        self._close_stdin()

    def send_signal(self, number: int) -> None:
        """Once it has ended and nothing holds its outputs, its number may be another's."""
        with contextlib.suppress(ProcessLookupError):
            if self.returncode is None and os.getpgid(self.pid) != self.pid:  # it has only just been forked
                os.kill(self.pid, number)
            elif self.returncode is None or (self._outputs and not self._is_terminal):
                os.killpg(self.pid, number)

    def resize(self, columns: int, rows: int) -> None:
        if not self._is_terminal:
            raise OSError(errno.ENOTTY, "it has no terminal; start it with `pty`")
        for master in self._outputs:
            set_size(master, columns, rows)

    def add_reader(self, stream: Stream, offset: int | None, *, follow: bool) -> None:
        expected = [reader for reader in self._readers if not reader.stream and reader.offset == offset]
        if expected:
            self._readers.remove(expected[0])
        self._readers.append(_Reader(stream, offset, math.inf if follow else self._log.end))

    def add_writer(self, stream: Stream, *, close: bool) -> None:
        if len(self._writers) >= _MAX_WRITERS:
            raise OSError(errno.EAGAIN, f"{_MAX_WRITERS} writes are already waiting for it to read")
        self._writers.append((stream, close))

    def expect_followers(self) -> None:
        """Start the wait for those whose streams a pause has cut."""
        for reader in self._readers:
            if not reader.stream:
                reader.deadline = time.monotonic() + FOLLOWER_GRACE

    def abandon(self) -> None:
        """End its streams. Its pipes must still be read, or a job in the background would get SIGPIPE."""
        gone = Reset(errno.ENOENT, "it has been removed")
        for stream in filter(None, (reader.stream for reader in self._readers)):
            stream.close(gone)
        for stream, _ in self._writers:
            stream.close(gone)
        self._readers, self._writers = [], deque()
        self._close_stdin()
        while self._is_terminal and self._outputs:  # which hangs up on whoever has it
            os.close(self._outputs.popitem()[0])

    def pump(self, keep: int) -> None:
        """Move all that can be moved, and then cut the log down to `keep` bytes."""
        if self._kill_at <= time.monotonic():
            self._kill_at = math.inf
            self.send_signal(signal.SIGKILL)
        self._readers = [reader for reader in self._readers if self._feed(reader)]
        self._writers = deque(writer for writer in self._writers if not _is_cancelled(writer[0]))
        while self._writers and self._write_input(*self._writers[0]):
            self._writers.popleft()
        self._log.drop_before(min(self._log.end - keep, self._slowest()))

    def _slowest(self) -> int:
        offsets = (reader.offset for reader in self._readers if reader.offset is not None)
        return max(min(offsets, default=self._log.end), self._log.start)

    def _feed(self, reader: _Reader) -> bool:
        """Write what its stream has room for, and say whether to keep the reader."""
        stream, log = reader.stream, self._log
        if not stream:
            return time.monotonic() < reader.deadline
        if stream.reset:
            stream.close()
            reader.stream = None
            return stream.reset == streams.PAUSED and reader.offset is not None
        last = int(min(log.end, self._end_at_exit if reader.until == math.inf else reader.until))
        if reader.offset is not None:
            reader.offset = max(reader.offset, log.start)
            while reader.offset < last and stream.room > OUTPUT_RECORD.size:
                size = min(last - reader.offset, stream.room - OUTPUT_RECORD.size)
                channel, data = log.read(reader.offset, size)
                stream.write(OUTPUT_RECORD.pack(channel, reader.offset, len(data)) + data)
                reader.offset += len(data)
        is_behind = reader.offset is not None and reader.offset < last
        is_waiting = self.returncode is None and reader.until == math.inf
        if is_behind or is_waiting or stream.room < _EXIT_RECORD_SIZE:
            return True
        if self.returncode is not None:
            code = str(self.returncode).encode()
            stream.write(OUTPUT_RECORD.pack(EXIT, last, len(code)) + code)
        stream.write_eof()
        stream.close()
        return False

    def _write_input(self, stream: Stream, close: bool) -> bool:
        """Pass on what stdin has room for, and say whether the stream is done with."""
        try:
            while self._unwritten or stream.readable:
                self._unwritten = self._unwritten or stream.read(CHUNK)
                if self._stdin is None:
                    raise BrokenPipeError
                self._unwritten = self._unwritten[os.write(self._stdin, self._unwritten) :]
            if stream.at_eof and close:
                self._end_input()
        except BlockingIOError:
            return False
        except OSError:
            self._close_stdin()
            stream.close(Reset(errno.EPIPE, "it has ended, or its stdin is closed"))
            return True
        if stream.at_eof or stream.reset:
            stream.write_eof()
            stream.close()
            return True
        return False

    def _end_input(self) -> None:
        if not self._is_terminal:
            self._close_stdin()
        elif self._stdin is not None:
            with contextlib.suppress(BlockingIOError):
                os.write(self._stdin, _END_OF_INPUT)

    def _close_stdin(self) -> None:
        if self._stdin is not None:
            os.close(self._stdin)
        self._stdin, self._unwritten = None, b""


def _is_cancelled(stream: Stream) -> bool:
    """Close a writer that the host has given up on. What a pause cut short is still owed to the process."""
    if stream.reset in (None, streams.PAUSED):
        return False
    stream.close()
    return True
