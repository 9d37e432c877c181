"""A context: one more place for cells, beside the kernel. `shared.helpers` has the protocol.

Run as: python -m warmcell_guest.python.e2b.context LANGUAGE
"""

import codecs
import contextlib
import os
import queue
import select
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from warmcell_guest.shared.helpers import CANCEL, END, Host

INTERRUPTS = 10  # a second apart, before the context ends itself to stop a cell

_MAX_READS = 64  # of one pipe in a row, or a busy writer could hold an event up for ever

Emit = Callable[[dict[str, Any]], None]


class Interpreter(Protocol):
    def run(self, code: str, env: dict[str, str]) -> None:
        """Run a cell. It prints to descriptors 1 and 2, and emits its results and its error."""


class Output:
    """Sends what anything prints, and the cell's events, in order.

    One thread does all the writing, so that an interrupt cannot cut a line short.
    """

    def __init__(self, host: Host) -> None:
        self.call: str | None = None  # between cells, what is printed is dropped
        self._host = host
        self._pid = os.getpid()
        self._writer = ThreadPoolExecutor(1)
        self._pipes: dict[int, tuple[str, codecs.IncrementalDecoder]] = {}
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            ours, theirs = os.pipe()
            os.set_blocking(ours, False)
            os.dup2(theirs, descriptor)
            os.close(theirs)
            self._pipes[ours] = name, codecs.getincrementaldecoder("utf-8")("replace")
        threading.Thread(target=self._follow, daemon=True).start()

    def emit(self, event: dict[str, Any]) -> None:
        if os.getpid() == self._pid:  # a cell's fork has no thread to write
            for stream in (sys.__stdout__, sys.__stderr__):
                with contextlib.suppress(AttributeError, ValueError):  # a cell has closed it
                    stream.flush()  # type: ignore[union-attr]
            self._writer.submit(self._write, event).result()

    def _follow(self) -> None:
        while select.select(list(self._pipes), [], []):
            self._writer.submit(self._write).result()

    def _write(self, event: dict[str, Any] | None = None) -> None:
        for pipe, (name, decoder) in list(self._pipes.items()):
            with contextlib.suppress(BlockingIOError):
                for _ in range(_MAX_READS):
                    if not (data := os.read(pipe, 1 << 16)):
                        del self._pipes[pipe]
                        break
                    if (text := decoder.decode(data)) and self.call:
                        self._host.send(self.call, {"type": name, "text": text})
        if event and self.call:
            self._host.send(self.call, event)
            if event["type"] == END:
                self.call = None


class Context:
    """Runs one cell at a time, in the main thread. Another thread takes requests."""

    def __init__(self, language: str) -> None:
        self._host = Host()
        self._interpreter_class = _interpreter_for(language)  # first, so that the host sees why it fails
        self._output = Output(self._host)
        self._waiting: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._endings: dict[str, threading.Event] = {}  # of each call that is waiting or running
        self._running: str | None = None
        self._lock = threading.Lock()  # for these two
        self._is_in_cell = False

    def serve(self) -> None:
        signal.signal(signal.SIGINT, self._on_interrupt)
        interpreter, count = self._interpreter_class(self._output.emit), 0
        threading.Thread(target=self._take_requests, daemon=True).start()
        while request := self._waiting.get():
            with self._lock:
                if request["call"] not in self._endings:
                    continue
                self._running = self._output.call = request["call"]
            if "code" in request:  # or else the host only asks if we are ready
                count += 1
                self._run(interpreter, request)
            self._output.emit({"type": END, "execution_count": count})
            with self._lock:
                self._endings.pop(request["call"]).set()
                self._running = None

    def _run(self, interpreter: Interpreter, request: dict[str, Any]) -> None:
        try:
            self._is_in_cell = True
            try:
                interpreter.run(request["code"], request["env"])
            finally:
                self._is_in_cell = False
        except KeyboardInterrupt:  # just before or after the cell's own code
            self._output.emit({"type": "error", "name": "KeyboardInterrupt", "value": ""})

    def _on_interrupt(self, *_: object) -> None:
        if self._is_in_cell:
            raise KeyboardInterrupt

    def _take_requests(self) -> None:
        while True:
            for request in self._host.read():
                call = request["call"]
                with self._lock:
                    if request.get("type") != CANCEL:
                        self._endings[call] = threading.Event()
                        self._waiting.put(request)
                    elif call == self._running:
                        threading.Thread(target=_stop, args=[self._endings[call]], daemon=True).start()
                    else:
                        self._endings.pop(call, None)


def _stop(ending: threading.Event) -> None:
    for _ in range(INTERRUPTS):
        os.killpg(0, signal.SIGINT)
        if ending.wait(1):
            return
    os.killpg(0, signal.SIGKILL)


def _interpreter_for(language: str) -> Callable[[Emit], Interpreter]:
    if language == "bash":
        from warmcell_guest.python.e2b.bash import Bash

        return Bash
    from warmcell_guest.python.e2b.ipython import IPython

    return IPython


if __name__ == "__main__":
    from warmcell_guest.python.e2b import context  # under its own name: IPython takes over `__main__`

    context.Context(sys.argv[1]).serve()
