"""Starts the guest's helpers and calls them. `warmcell_guest.shared.helpers` has the protocol."""

import asyncio
import contextlib
import re
import secrets
import shlex
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

import msgspec

from warmcell._util import aio, text
from warmcell.errors import GuestError, InvalidInput, WarmcellError
from warmcell.protocol.message import decode
from warmcell.protocol.processes import MAX_COMMAND, NewProcess, Output, ProcessModel
from warmcell.server.e2b.rpc import once
from warmcell.server.inflight import Transit
from warmcell.service import KernelHandle
from warmcell_guest.shared.helpers import CANCEL, CONTEXT, END, MAX_LINE, WATCH
from warmcell_guest.shared.paths import CODE

# A cell may have changed PATH and PYTHONPATH.
_PYTHON = f"PYTHONPATH={CODE}${{PYTHONPATH:+:$PYTHONPATH}} exec /usr/bin/python3 -P -m "
_MAX_COMPLAINT = 2000


class Event(msgspec.Struct):
    """One piece of a helper's answer, or of the output of a cell in the kernel."""

    type: str
    text: str = ""
    data: dict[str, Any] = {}
    main: bool = False
    name: str = ""
    value: str = ""
    traceback: list[str] = []
    execution_count: int | None = None


Listener = Callable[[Event], Awaitable[None]]


class Ended(GuestError):
    """A helper has ended before it answered."""


def arguments_of(process: ProcessModel, module: str) -> list[str]:
    """The arguments of a process that is such a helper. Any other has none."""
    with contextlib.suppress(ValueError):
        if process.command.startswith(f"{_PYTHON}{module} "):
            return shlex.split(process.command.removeprefix(f"{_PYTHON}{module} "))
    return []


def is_helper(process: ProcessModel) -> bool:
    return any(arguments_of(process, module) for module in (CONTEXT, WATCH))


async def start(
    kernel: KernelHandle,
    transit: Transit,
    module: str,
    *arguments: str,
    cwd: str = "/",
    timeout: float | None = None,
) -> ProcessModel:
    """Start a helper, and wait until it is ready."""
    command = _PYTHON + shlex.join([module, *arguments])
    if len(command) >= MAX_COMMAND:  # the command is all that we know a helper by
        raise InvalidInput("the folder's path is too long; give one of up to 700 characters")
    process = await kernel.start_process(NewProcess(command, cwd, timeout=timeout, followed=True))
    try:
        await ask(kernel, transit, process, {})
    except BaseException:
        discard(kernel, process)
        raise
    return process


def discard(kernel: KernelHandle, process: ProcessModel) -> None:
    """Remove a process, without waiting."""
    aio.spawn(kernel.remove_process(process.id), logged=False)


async def ask(
    kernel: KernelHandle,
    transit: Transit,
    helper: ProcessModel,
    request: Mapping[str, object],
    listener: Listener | None = None,
) -> Event:
    """Give `listener` each event of the answer, and return the last. Cancelling this cancels the call."""
    call = secrets.token_hex(8)

    async def send(message: Mapping[str, object]) -> None:
        # The newline ahead ends whatever a caller that left has half written.
        await kernel.write_input(helper.id, once(b"\n%s\n" % msgspec.json.encode({"call": call, **message})))

    reading = aio.spawn(_read(kernel, helper, Lines(f"{call} ".encode(), transit), listener), logged=False)
    writing = aio.spawn(send(request), logged=False)
    try:
        await asyncio.wait([reading, writing], return_when=asyncio.FIRST_COMPLETED)
        if not reading.done():
            with contextlib.suppress(InvalidInput):  # its stdin has closed, and the reader will say why
                writing.result()
        return await reading
    except (asyncio.CancelledError, WarmcellError):
        aio.spawn(send({"type": CANCEL}), logged=False)
        raise
    finally:
        reading.cancel()
        writing.cancel()


class Lines:
    """Picks out the lines that begin with a prefix, and holds no others."""

    def __init__(self, prefix: bytes, transit: Transit) -> None:
        self._prefix = prefix
        self._whole_lines = re.compile(b"^%s(.*)\n" % re.escape(prefix), re.MULTILINE)
        self._transit = transit
        self._line: bytearray | None = bytearray()  # None in the rest of another's

    def feed(self, data: bytes) -> Iterator[bytes]:
        """What follows the prefix, in each line that `data` completes."""
        first, newline, rest = data.partition(b"\n")
        self._add(first)
        if newline:
            line, self._line = self._take(), bytearray()
            if line and line.startswith(self._prefix):
                yield bytes(line[len(self._prefix) :])
            yield from self._whole_lines.findall(rest)
            self._add(rest.rpartition(b"\n")[2])

    def close(self) -> None:
        self._take()

    def _add(self, data: bytes) -> None:
        if self._line is not None:
            self._transit.admit(len(data))
            self._line += data
            if not self._prefix.startswith(self._line[: len(self._prefix)]):
                self._take()
            elif len(self._line) > MAX_LINE:
                raise GuestError("a helper in the sandbox has sent a line that is too long")

    def _take(self) -> bytearray | None:
        line, self._line = self._line, None
        self._transit.add(-len(line or b""))
        return line


class _Answered(Exception):
    def __init__(self, last: Event) -> None:
        self.last = last


async def _read(kernel: KernelHandle, helper: ProcessModel, lines: Lines, listener: Listener | None) -> Event:
    complaint = bytearray()

    async def hear(output: Output) -> None:
        if output.type == "stderr":
            complaint[:] = (complaint + output.data)[-_MAX_COMPLAINT:]
            return
        for line in lines.feed(output.data):
            event = decode(line, Event, "what a helper in the sandbox has sent")
            if event.type == END:
                raise _Answered(event)
            if listener:
                await listener(event)

    try:
        with contextlib.closing(lines):
            await kernel.read_output(helper.id, hear, offset=helper.output_bytes, follow=True)
    except _Answered as answered:
        return answered.last
    last_words = complaint.decode(errors="replace").strip().rpartition("\n")[2]
    exit_code = (await kernel.process(helper.id)).exit_code
    raise Ended(text.one_line(last_words) or f"its process has ended with the exit code {exit_code}")
