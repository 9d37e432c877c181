"""/api/sessions: a name for a kernel. The paths are labels; nothing on the host is opened."""

from typing import Annotated

import msgspec

from warmcell.errors import InvalidInput
from warmcell.server.base import Handler

_Label = Annotated[str, msgspec.Meta(max_length=4096)]


class _KernelChoice(msgspec.Struct):
    id: str | None = None
    name: str | None = None


class _Fields(msgspec.Struct):
    path: _Label | None = None
    name: _Label | None = None
    type: _Label | None = None
    kernel: _KernelChoice | None = None


class Sessions(Handler):
    def get(self) -> None:
        self.reply([session.model() for session in self.gateway.sessions.values()])

    async def post(self) -> None:
        body = self.body(_Fields)
        if body.path is None:
            raise InvalidInput("a session needs a `path`")
        kernel = body.kernel or _KernelChoice()
        labels = (body.path, body.name or "", body.type or "notebook")
        session = await self.gateway.open_session(*labels, kernel.id, kernel.name)
        self.set_header("Location", f"/api/sessions/{session.id}")
        self.reply(session.model(), 201)


class OneSession(Handler):
    def get(self, id: str) -> None:
        self.reply(self.gateway.session(id).model())

    async def patch(self, id: str) -> None:
        session, body = self.gateway.session(id), self.body(_Fields)
        if body.kernel and (body.kernel.id or body.kernel.name):
            chosen = await self.gateway.find_or_create_kernel(body.kernel.id, body.kernel.name)
            previous, session.hosted = session.hosted, chosen
            await self.gateway.release(previous)
        for field in ("path", "name", "type"):
            if (value := getattr(body, field)) is not None:
                setattr(session, field, value)
        self.reply(session.model())

    async def delete(self, id: str) -> None:
        session = self.gateway.session(id)
        del self.gateway.sessions[id]
        await self.gateway.release(session.hosted)
        self.set_status(204)
