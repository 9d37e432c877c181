"""Routes that run a cell or a command to its end. A caller that hangs up cancels it."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec

from warmcell.execution import CommandResult, Event, Execution, Listener
from warmcell.models import NDJSON, Cell
from warmcell.protocol.processes import Command
from warmcell.server.operations import Access, operation
from warmcell.server.streaming import Sending

T = TypeVar("T")


class _Running(Sending):
    async def answer(
        self, run: Callable[[T, Listener | None], Awaitable[msgspec.Struct]], request: T, last_event: str
    ) -> None:
        async def with_events(listener: Listener) -> Event:
            return {"type": last_event, **msgspec.structs.asdict(await run(request, listener))}

        if self.wants_events:
            await self.send_events(with_events)
        else:
            self.reply(await run(request, None))


class Execute(_Running):
    @operation("Run a cell", Access.KERNEL, Execution, NDJSON, action="execute", takes=Cell)
    async def post(self, id: str) -> None:
        await self.unless_hung_up(self.answer(self.kernel.execute, self.body(Cell), "execution"))


class Commands(_Running):
    @operation("Run a shell command", Access.KERNEL, CommandResult, NDJSON, action="command", takes=Command)
    async def post(self, id: str) -> None:
        await self.unless_hung_up(self.answer(self.kernel.shell, self.body(Command), "command"))
