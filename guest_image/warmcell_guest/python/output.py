"""ipykernel's output, sent through the output socket, and no faster than it is read."""

import codecs
import contextlib
import os
import select
import threading
from collections import deque
from typing import Any

from ipykernel import iostream

from warmcell_guest.common import output_socket
from warmcell_guest.shared.wire import CHUNK, KIB

_is_fork = False  # a cell's forks send their output to their parent, in ipykernel's own way


def _note_fork() -> None:
    global _is_fork
    _is_fork = True


os.register_at_fork(after_in_child=_note_fork)


class Publisher(iostream.IOPubThread):
    """As in ipykernel, publishing never waits. But the thread is used only for what would have to."""

    def __init__(self, writer: output_socket.Writer, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.backlog: deque[bytes] = deque()
        self._writer = writer
        self._order = threading.RLock()

    def send_multipart(self, parts: list[Any], *arguments: Any, **options: Any) -> None:
        if _is_fork:
            super().send_multipart(parts, *arguments, **options)
            return
        message = output_socket.pack(parts)
        with self._order:
            if not self.backlog and self._writer.offer(message):
                return
            self.backlog.append(message)
        if threading.current_thread() is self.thread:
            self._catch_up()
        else:
            self.schedule(self._catch_up)

    def _catch_up(self) -> None:
        while self.backlog:
            self._writer.send(self.backlog[0])
            self.backlog.popleft()


class Stream(iostream.OutStream):
    """Makes a cell wait while its output is not being read, as a program writing to a pipe does."""

    flush_timeout = 365 * 86_400

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._unflushed = 0
        self._flushing, self._reading = threading.RLock(), threading.RLock()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._pipe_has_ended = False
        self._constructed = threading.Event()
        super().__init__(*arguments, **options)
        self._pipe = select.poll()
        if self._should_watch:
            self._pipe_end: int = self._fid  # type: ignore[assignment]
            self._pipe.register(self._pipe_end, select.POLLIN)
        self._constructed.set()

    def write(self, string: str) -> int | None:  # type: ignore[override]
        written = super().write(string)
        self._unflushed += len(string)
        self._flush_if_full()
        return written

    def flush(self) -> None:
        """ipykernel calls this six times for a cell. With nothing to send, it wakes no thread."""
        if not _is_fork and self.pub_thread and threading.current_thread() is not self.pub_thread.thread:
            self._read_pipe()
            with self._flushing:
                if not self._buffers and not self.pub_thread.backlog:
                    return
        super().flush()

    def _flush(self) -> None:
        with contextlib.nullcontext() if _is_fork else self._flushing:
            super()._flush()

    def _watch_pipe_fd(self) -> None:
        """What is written to descriptor 1 or 2, by a subprocess or by C code."""
        self._constructed.wait()
        while self._should_watch and not self._pipe_has_ended:
            select.select([self._pipe_end], [], [])
            self._read_pipe()
            self._flush_if_full()

    def _read_pipe(self) -> None:
        """One read empties a pipe, so what was written before a flush is not left for a later cell."""
        with self._reading:
            if self._pipe.poll(0):
                data = os.read(self._pipe_end, CHUNK)
                self._pipe_has_ended = not data
                text = self._decoder.decode(data)
                if text and self._should_watch:
                    self._unflushed += super().write(text) or 0

    def _flush_if_full(self) -> None:
        if self._unflushed > 256 * KIB:
            self._unflushed = 0
            self.flush()
