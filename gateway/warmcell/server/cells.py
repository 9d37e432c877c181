"""/api/kernels/{id}/execute"""

import asyncio
import contextlib
import functools

import msgspec
from tornado.iostream import StreamClosedError

from warmcell import models
from warmcell.errors import WarmcellError
from warmcell.execution import Event, Execution
from warmcell.kernel.execute import execute
from warmcell.models import NDJSON
from warmcell.server.base import Handler
from warmcell.server.operations import Access, operation


class Execute(Handler):
    """A caller that hangs up cancels its cell."""

    _streaming = False

    @operation("Run a cell", Access.KERNEL, Execution, NDJSON, action="execute", takes=models.Cell)
    async def post(self, id: str) -> None:
        await self.unless_hung_up(self._run(self.body(models.Cell)))

    async def _run(self, cell: models.Cell) -> None:
        run = functools.partial(execute, self.managed.kernel, **msgspec.structs.asdict(cell))
        if NDJSON not in self.request.headers.get("Accept", ""):
            self.reply(await run())
            return
        self.set_header("Content-Type", NDJSON)
        self.set_header("X-Accel-Buffering", "no")  # or nginx would hold the events back
        try:
            execution = await run(listener=self._emit)
        except WarmcellError as error:
            if not self._streaming:
                raise
            await self._emit({"type": "problem", "status": error.status, "message": str(error)})
        else:
            await self._emit({"type": "execution", **msgspec.structs.asdict(execution)})

    async def _emit(self, event: Event) -> None:
        self._streaming = True
        self.write(msgspec.json.encode(event) + b"\n")
        with contextlib.suppress(StreamClosedError):
            await asyncio.shield(self.flush())  # Tornado's futures must not be cancelled
