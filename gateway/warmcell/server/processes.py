"""/api/kernels/{id}/processes: programs that run beside a kernel's cells."""

import functools
from collections.abc import AsyncIterator

import msgspec

from warmcell import models
from warmcell.execution import Event, Listener
from warmcell.models import NDJSON
from warmcell.protocol.processes import InputQuery, NewProcess, OutputQuery, ProcessModel, TerminalSize
from warmcell.server.base import Handler
from warmcell.server.operations import Access, operation
from warmcell.server.streaming import BYTES, ByteSink, Receiving, Sending


class Processes(Handler):
    @operation("List a kernel's processes", Access.KERNEL, list[ProcessModel])
    async def get(self, id: str) -> None:
        self.reply(await self.kernel.processes())

    @operation(
        "Start a process",
        Access.KERNEL,
        ProcessModel,
        status=201,
        action="start process",
        takes=NewProcess,
    )
    async def post(self, id: str) -> None:
        started = await self.kernel.start_process(self.body(NewProcess))
        self.details["process"] = started.id
        self.set_header(
            "Location", f"{self.gateway.settings.base_path}/api/kernels/{id}/processes/{started.id}"
        )
        self.reply(started)


class OneProcess(Handler):
    @operation("Describe a process", Access.KERNEL, ProcessModel)
    async def get(self, id: str, process: str) -> None:
        self.reply(await self.kernel.process(process))

    @operation("Kill a process, and forget its output", Access.KERNEL, status=204, action="remove process")
    async def delete(self, id: str, process: str) -> None:
        await self.kernel.remove_process(process)
        self.reply()


class Wait(Handler):
    @operation("Wait for a process to end", Access.KERNEL, ProcessModel)
    async def post(self, id: str, process: str) -> None:
        self.reply(await self.unless_hung_up(self.kernel.wait_for_process(process)))


class Signal(Handler):
    @operation(
        "Signal a process's group", Access.KERNEL, status=204, action="signal process", takes=models.Signal
    )
    async def post(self, id: str, process: str) -> None:
        await self.kernel.signal_process(process, self.body(models.Signal).number)
        self.reply()


class Resize(Handler):
    @operation("Resize a process's terminal", Access.KERNEL, status=204, takes=TerminalSize)
    async def post(self, id: str, process: str) -> None:
        await self.kernel.resize_terminal(process, self.body(TerminalSize))
        self.reply()


class Input(Receiving):
    @operation(
        "Write to a process's stdin",
        Access.KERNEL,
        status=204,
        action="write to process",
        takes=BYTES,
        query=InputQuery,
    )
    async def post(self, id: str, process: str) -> None:
        await self.unless_hung_up(self.consumed())
        self.reply()

    async def consume(self, chunks: AsyncIterator[bytes]) -> None:
        await self.kernel.write_input(self.path_kwargs["process"], chunks, close=self.query(InputQuery).close)


class Output(Sending):
    @operation(
        "Read a process's output", Access.KERNEL, BYTES, NDJSON, action="read process", query=OutputQuery
    )
    async def get(self, id: str, process: str) -> None:
        query = self.query(OutputQuery)
        read = functools.partial(self.kernel.read_output, process, offset=query.offset, follow=query.follow)

        async def as_events(listener: Listener) -> Event:
            await read(lambda output: listener(msgspec.structs.asdict(output)))
            return {"type": "end"}

        async def as_bytes(sink: ByteSink) -> None:
            await read(lambda output: sink(output.data))

        await self.unless_hung_up(
            self.send_events(as_events) if self.wants_events else self.send_bytes(as_bytes)
        )
