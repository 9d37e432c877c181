"""/api/kernels: Jupyter's routes, and suspend, resume and execute."""

import asyncio
import contextlib
from typing import Annotated

import msgspec
from tornado.iostream import StreamClosedError

from warmcell.errors import InvalidInput
from warmcell.kernel.execute import execute
from warmcell.kernel.execution import Event
from warmcell.server.base import Handler

NDJSON = "application/x-ndjson"
MAX_ENV = 128 * 1024

_VariableName = Annotated[str, msgspec.Meta(pattern=r"\A[^=\x00]+\Z")]
_VariableValue = Annotated[str, msgspec.Meta(pattern=r"\A[^\x00]*\Z")]


class _Create(msgspec.Struct):
    name: str | None = None
    env: dict[_VariableName, _VariableValue] | None = None


class _Execute(msgspec.Struct, forbid_unknown_fields=True):
    code: str
    timeout: Annotated[float, msgspec.Meta(gt=0, lt=1e9)] | None = None


class Kernels(Handler):
    def get(self) -> None:
        self.reply([hosted.model() for hosted in self.gateway.kernels.values()])

    async def post(self) -> None:
        body = self.body(_Create)
        if len(msgspec.json.encode(body.env)) > MAX_ENV:
            raise InvalidInput(f"`env` may hold {MAX_ENV // 1024} KiB; put larger values in a file")
        hosted = await self.gateway.create_kernel(body.name, body.env or {})
        self.set_header("Location", f"/api/kernels/{hosted.kernel.id}")
        self.reply(hosted.model(), 201)


class OneKernel(Handler):
    def get(self, id: str) -> None:
        self.reply(self.gateway.kernel(id).model())

    async def delete(self, id: str) -> None:
        await self.gateway.delete_kernel(self.gateway.kernel(id))
        self.set_status(204)


class Interrupt(Handler):
    async def post(self, id: str) -> None:
        await self.gateway.kernel(id).kernel.signal()
        self.set_status(204)


class Transition(Handler):
    async def post(self, id: str, name: str) -> None:
        hosted = self.gateway.kernel(id)
        kernel = hosted.kernel
        await {"restart": kernel.restart, "suspend": kernel.suspend, "resume": kernel.resume}[name]()
        self.reply(hosted.model())


class Execute(Handler):
    """A caller that hangs up cancels its cell."""

    _task: asyncio.Task[None] | None = None

    async def post(self, id: str) -> None:
        self._task = asyncio.create_task(self._run(id))
        with contextlib.suppress(asyncio.CancelledError):
            await self._task

    def on_connection_close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _run(self, id: str) -> None:
        kernel, body = self.gateway.kernel(id).kernel, self.body(_Execute)
        if NDJSON not in self.request.headers.get("Accept", ""):
            self.reply(await execute(kernel, body.code, timeout=body.timeout))
            return
        self.set_header("Content-Type", NDJSON)
        execution = await execute(kernel, body.code, timeout=body.timeout, listener=self._emit)
        await self._emit({"type": "execution", **msgspec.structs.asdict(execution)})

    async def _emit(self, event: Event) -> None:
        self.write(msgspec.json.encode(event) + b"\n")
        with contextlib.suppress(StreamClosedError):
            await self.flush()
