"""The user's processes in a kernel's VM, beside ipykernel. The agent keeps them and their output."""

import contextlib
import errno
import posixpath
import secrets
from collections.abc import AsyncIterable, Iterator
from typing import Literal

from warmcell._util.units import MIB
from warmcell.errors import GuestError, InvalidInput, KernelDead, LimitExceeded, NotFound
from warmcell.kernel.kernel import Kernel
from warmcell.kernel.kernel_process import KernelProcess
from warmcell.kernel.lifecycle import State
from warmcell.link.stream import Stream, StreamReset
from warmcell.protocol.message import guest_timestamp
from warmcell.protocol.processes import (
    MAX_COMMAND,
    NewProcess,
    Output,
    OutputSink,
    ProcessModel,
    TerminalSize,
)
from warmcell_guest.shared import calls, streams
from warmcell_guest.shared.calls import OUTPUT_RECORD
from warmcell_guest.shared.paths import WORKSPACE
from warmcell_guest.shared.requests import StreamRequest
from warmcell_guest.shared.wire import Capability

_MAX_KEPT = 8 * MIB  # more than an agent keeps of one process's output
_CHANNELS: dict[int, Literal["stdout", "stderr"]] = {calls.STDOUT: "stdout", calls.STDERR: "stderr"}


def new_id() -> str:
    return secrets.token_hex(8)


async def start(kernel: Kernel, wanted: NewProcess, *, id: str | None = None) -> ProcessModel:
    request = calls.StartProcess(
        id=id or new_id(),
        command=wanted.command,
        cwd=posixpath.join(WORKSPACE, wanted.cwd or ""),
        env=wanted.env,
        stdin=wanted.stdin,
        terminal=[wanted.size.columns, wanted.size.rows] if wanted.pty else None,
        followed=wanted.followed,
        timeout=wanted.timeout,
    )
    await kernel.recovered()
    try:
        async with kernel.awake() as link:
            link.require(Capability.E2B if wanted.timeout else None)
            return _model(await link.call(request))
    except GuestError as error:
        if error.errno in (errno.EAGAIN, errno.EMFILE, errno.ENOMEM):
            raise LimitExceeded(f"{error}; end a process first", "processes") from None
        raise InvalidInput(f"{error}; check `command`, `cwd` and `env`") from None


async def describe_all(kernel: Kernel) -> list[ProcessModel]:
    await kernel.recovered()
    return [_model(info) for info in await kernel.call(calls.ListProcesses())]


async def describe(kernel: Kernel, id: str) -> ProcessModel:
    with _about(id):
        return _model(await kernel.call(calls.GetProcess(id=id)))


async def send_signal(kernel: Kernel, id: str, number: int) -> None:
    with _about(id):
        await kernel.call(calls.SignalProcess(id=id, number=number))


async def resize(kernel: Kernel, id: str, size: TerminalSize) -> None:
    with _about(id):
        await kernel.call(calls.ResizeTerminal(id=id, columns=size.columns, rows=size.rows))


async def remove(kernel: Kernel, id: str) -> None:
    with _about(id):
        await kernel.call(calls.RemoveProcess(id=id))


async def read_output(
    kernel: Kernel, id: str, sink: OutputSink | None, *, offset: int = 0, follow: bool = False
) -> int | None:
    """Give `sink` the output from `offset` on, and return the exit code if the process has ended.

    With `follow`, wait for that. If the kernel is suspended meanwhile, go on once it has been resumed.
    """
    process, given = None, 0
    with _about(id):
        while True:
            request = calls.ReadOutput(id=id, offset=offset if sink else None, follow=follow)
            stream = await _open(kernel, request, process)
            process = kernel.process
            with stream, _unless_paused(kernel, process):
                while record := await _next_record(stream):
                    channel, offset, data = record
                    if channel == calls.EXIT:
                        return _exit_code(_return_code(data))
                    given += len(data)
                    if given > _MAX_KEPT and not follow:
                        raise GuestError("the agent sent more output than it keeps")
                    if sink:
                        await sink(Output(_CHANNELS[channel], offset, data))
                    offset += len(data)
                return None


async def write_input(kernel: Kernel, id: str, chunks: AsyncIterable[bytes], *, close: bool) -> None:
    """Write to a process's stdin, and wait until it has all gone in. A suspend loses none of it."""
    source, process = aiter(chunks), None
    data: bytes | None = b""
    with _about(id):
        while True:
            stream = await _open(kernel, calls.WriteInput(id=id, close=close), process)
            process = kernel.process
            with stream, _unless_paused(kernel, process):
                while data is not None:
                    data = data[await stream.write(data) :] if data else await anext(source, None)
                stream.write_eof()
                await stream.read()
                return


async def _open(kernel: Kernel, request: StreamRequest, earlier: KernelProcess | None) -> Stream:
    """Open a stream. One that follows an `earlier` stream waits for a resume, and does not cause it."""
    if earlier:
        async with kernel.held():  # until the step that paused the Link is over
            pass
        await kernel.changes.until(
            lambda: kernel.state is not State.SUSPENDED or kernel.process is not earlier
        )
        if kernel.process is not earlier:
            raise KernelDead("the process has ended: its kernel was restarted or rolled back")
    async with kernel.awake() as link:
        return link.open_stream(request)


@contextlib.contextmanager
def _unless_paused(kernel: Kernel, process: KernelProcess) -> Iterator[None]:
    """Leave the block quietly if its stream is cut for a snapshot."""
    try:
        yield
    except StreamReset as reset:
        if not reset.was_paused:
            if process.over:
                raise KernelDead(f"the kernel has ended: {process.over}") from None
            raise
    finally:
        kernel.touch()


async def _next_record(stream: Stream) -> tuple[int, int, bytes] | None:
    header = await stream.read_exactly(OUTPUT_RECORD.size)
    if not header:
        return None
    channel, offset, length = OUTPUT_RECORD.unpack(header)
    if channel not in (calls.EXIT, *_CHANNELS) or not 0 < length <= streams.WINDOW:
        raise GuestError("the agent sent a malformed record of output")
    return channel, offset, await stream.read_exactly(length)


def _return_code(data: bytes) -> int:
    if len(data) > 4 or not data.removeprefix(b"-").isdigit():
        raise GuestError("the agent sent a malformed exit code")
    return int(data)


def _exit_code(return_code: int) -> int:
    """As a shell gives it: 128 and the number of a signal."""
    return return_code if return_code >= 0 else 128 - return_code


def _model(info: calls.ProcessInfo) -> ProcessModel:
    code, started = info["returncode"], guest_timestamp(info["started"])
    exit_code = None if code is None else _exit_code(code)
    return ProcessModel(
        info["id"],
        info["pid"],
        info["command"][:MAX_COMMAND],
        info["pty"],
        started,
        exit_code,
        info["output_bytes"],
    )


@contextlib.contextmanager
def _about(id: str) -> Iterator[None]:
    """Turn the agent's refusals into our errors."""
    missing = NotFound(f"there is no process {id[:64]!r}; it was removed, or its kernel was restarted")
    if not (id.isascii() and id.isalnum() and len(id) <= 64):
        raise missing
    try:
        yield
    except GuestError as error:
        match error.errno:
            case errno.ESRCH | errno.ENOENT:
                raise missing from None
            case errno.EAGAIN:
                raise LimitExceeded(f"process {id}: {error}", "writes") from None
            case errno.EPIPE | errno.ENOTTY | errno.EINVAL:
                raise InvalidInput(f"process {id}: {error}") from None
        raise
