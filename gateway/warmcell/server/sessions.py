"""/api/sessions: Jupyter's names for kernels."""

from typing import Any

from tornado.httputil import HTTPServerRequest

from warmcell.models import SessionFields, SessionModel
from warmcell.server.base import Handler
from warmcell.server.gateway import Gateway
from warmcell.server.operations import Access, Place, operation


class Sessions(Handler):
    @operation("List sessions", Access.KERNEL, list[SessionModel])
    async def get(self) -> None:
        self.reply(await self.service.sessions())

    @operation(
        "Find or create the session for a path",
        Access.OWNER,
        SessionModel,
        status=201,
        action="open session",
        place=Place.ROOM,
        takes=SessionFields,
    )
    async def post(self) -> None:
        session = await self.unless_hung_up(self.service.open_session(self.body(SessionFields)))
        self.kernel_id = session.kernel.id
        self.set_header("Location", f"{self.gateway.settings.base_path}/api/sessions/{session.id}")
        self.reply(session)


class OneSession(Handler):
    @classmethod
    async def kernel_in(
        cls, request: HTTPServerRequest, names: dict[str, str], gateway: Gateway, **_: Any
    ) -> str | None:
        return await gateway.kernel_of_session(names["session"])

    @operation("Describe a session", Access.KERNEL, SessionModel, place=Place.ANYWHERE)
    async def get(self, session: str) -> None:
        self.reply(await self.service.session(session))

    @operation(
        "Rename a session, or give it another kernel",
        Access.KERNEL,
        SessionModel,
        action="change session",
        place=Place.HOLDER_IF_ANY,
        takes=SessionFields,
    )
    async def patch(self, session: str) -> None:
        changed = await self.service.update_session(session, self.body(SessionFields))
        self.kernel_id = changed.kernel.id
        self.reply(changed)

    @operation(
        "Delete a session, and its kernel if no other has it",
        Access.KERNEL,
        status=204,
        action="close session",
        place=Place.HOLDER_IF_ANY,
    )
    async def delete(self, session: str) -> None:
        self.kernel_id = (await self.service.session(session)).kernel.id
        await self.service.close_session(session)
        self.reply()
