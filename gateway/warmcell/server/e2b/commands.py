"""envd's Process service: commands and terminals, which its clients know by their pids."""

import contextlib
import shlex
import signal
from collections.abc import AsyncIterator
from typing import Annotated, Literal

import msgspec

from warmcell.errors import InvalidInput, NotFound, Unsupported
from warmcell.models import validating
from warmcell.protocol.fields import Env, PathText, Script
from warmcell.protocol.processes import NewProcess, Output, ProcessModel, TerminalSize
from warmcell.server.e2b import helpers, paths, rpc
from warmcell.server.e2b.shapes import Shape
from warmcell.server.operations import Access, operation
from warmcell.server.streaming import BYTES, Receiving

_EXEC = "exec "

Cells = Annotated[int, msgspec.Meta(ge=0, le=10_000)]


class Size(Shape):
    cols: Cells = 0
    rows: Cells = 0


class Pty(Shape):
    size: Size = msgspec.field(default_factory=Size)

    def terminal_size(self) -> TerminalSize:
        usual = TerminalSize()
        return TerminalSize(self.size.cols or usual.columns, self.size.rows or usual.rows)


class Config(Shape):
    cmd: Script
    args: tuple[Script, ...] = ()
    envs: Env = msgspec.field(default_factory=dict)
    cwd: PathText | None = None


class NewCommand(Shape):
    process: Config
    pty: Pty | None = None
    tag: str | None = None
    stdin: bool = True


class Selector(Shape):
    pid: int = 0


class OfProcess(Shape):
    process: Selector


class Resizing(OfProcess):
    pty: Pty


class Signalling(OfProcess):
    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL"]


class Input(Shape):
    stdin: bytes = b""
    pty: bytes = b""


class Writing(OfProcess):
    input: Input


class MoreInput(Shape):
    input: Input


class InputEvent(Shape):
    """A message in a stream of input. One with neither field is a keepalive."""

    start: OfProcess | None = None
    data: MoreInput | None = None


class _OfProcesses(rpc.Unary):
    async def running(self) -> list[ProcessModel]:
        processes = await self.kernel.processes()
        return [one for one in processes if one.exit_code is None and not helpers.is_helper(one)]

    async def selected(self, request: OfProcess) -> ProcessModel:
        for process in await self.running():
            if process.pid == request.process.pid:
                self.details["process"] = process.id
                return process
        raise NotFound(f"no command is running with the pid {request.process.pid}")


class _Following(_OfProcesses, rpc.Streaming):
    keepalive: object = {"event": {"keepalive": {}}}

    async def follow(self, process: ProcessModel, offset: int) -> None:
        """Stream a process's output and its end. Once that has been told, the guest forgets it."""

        async def hear(output: Output) -> None:
            await self.say({"event": {"data": {"pty" if process.pty else output.type: output.data}}})

        followers, name = self.sandboxes.followers, f"{self.kernel.id}/{process.id}"
        followers[name] += 1
        try:
            await self.say({"event": {"start": {"pid": process.pid}}})
            await self.kernel.read_output(process.id, hear, offset=offset, follow=True)
            code = (await self.kernel.process(process.id)).exit_code
        finally:
            followers[name] -= 1
            if not followers[name]:
                del followers[name]
        if name not in followers:
            helpers.discard(self.kernel, process)
        await self.save_files()
        status = f"exit status {code}"
        end = {"exitCode": code, "exited": True, "status": status, **({"error": status} if code else {})}
        await self.say({"event": {"end": end}})


class Start(_Following):
    @operation("Start a command, and follow it", Access.KERNEL, action="start process", takes=NewCommand)
    async def post(self) -> None:
        wanted = await self.message(NewCommand)
        if wanted.tag:
            raise Unsupported("warmcell knows a command only by its pid; leave `tag` out")
        with validating():
            new = NewProcess(
                _EXEC + shlex.join([wanted.process.cmd, *wanted.process.args]),
                paths.absolute(wanted.process.cwd or ""),
                wanted.process.envs,
                pty=wanted.pty is not None,
                size=(wanted.pty or Pty()).terminal_size(),
                stdin=wanted.stdin,
                timeout=self.timeout,
                followed=True,
            )
        process = await self.kernel.start_process(new)
        self.details["process"] = process.id
        await self.answer(self.follow(process, 0))


class Connect(_Following):
    @operation("Follow a command from now on", Access.KERNEL, action="read process", takes=OfProcess)
    async def post(self) -> None:
        process = await self.selected(await self.message(OfProcess))
        await self.answer(self.follow(process, process.output_bytes))


class List(_OfProcesses):
    @operation("List the commands that are running", Access.KERNEL)
    async def post(self) -> None:
        self.reply({"processes": [{"pid": one.pid, "config": _config(one)} for one in await self.running()]})


class Update(_OfProcesses):
    @operation("Resize a terminal", Access.KERNEL, takes=Resizing)
    async def post(self) -> None:
        wanted = self.body(Resizing)
        await self.kernel.resize_terminal((await self.selected(wanted)).id, wanted.pty.terminal_size())
        self.reply({})


class SendSignal(_OfProcesses):
    @operation("Signal a command", Access.KERNEL, action="signal process", takes=Signalling)
    async def post(self) -> None:
        wanted = self.body(Signalling)
        number = signal.Signals[wanted.signal.removeprefix("SIGNAL_")].value
        await self.kernel.signal_process((await self.selected(wanted)).id, number)
        self.reply({})


class SendInput(_OfProcesses):
    @operation("Write to a command", Access.KERNEL, action="write to process", takes=Writing)
    async def post(self) -> None:
        wanted = self.body(Writing)
        process, data = await self.selected(wanted), wanted.input.stdin or wanted.input.pty
        await self.unless_hung_up(self.kernel.write_input(process.id, rpc.once(data)))
        self.reply({})


class CloseStdin(_OfProcesses):
    @operation("Close a command's stdin", Access.KERNEL, action="write to process", takes=OfProcess)
    async def post(self) -> None:
        process = await self.selected(self.body(OfProcess))
        await self.unless_hung_up(self.kernel.write_input(process.id, rpc.once(b""), close=True))
        self.reply({})


class StreamInput(_OfProcesses, rpc.Streaming, Receiving):
    @operation("Write a stream to a command", Access.KERNEL, action="write to process", takes=BYTES)
    async def post(self) -> None:
        await self.answer(self._finish_writing())

    async def consume(self, chunks: AsyncIterator[bytes]) -> None:
        events = rpc.messages(chunks, InputEvent)
        if not ((first := await anext(events, None)) and first.start):
            raise InvalidInput("a stream of input must begin by naming its command")
        data = (event.data.input.stdin or event.data.input.pty async for event in events if event.data)
        await self.kernel.write_input((await self.selected(first.start)).id, data)

    async def _finish_writing(self) -> None:
        await self.consumed()
        await self.say({})


def _config(process: ProcessModel) -> dict[str, object]:
    with contextlib.suppress(ValueError):  # a long command has been cut short
        if process.command.startswith(_EXEC):
            program, *arguments = shlex.split(process.command.removeprefix(_EXEC))
            return {"cmd": program, "args": arguments}
    return {"cmd": "/bin/bash", "args": ["-c", process.command]}
