"""/api/sessions: a name for a kernel. The paths are labels; nothing on the host is opened."""

import asyncio
import uuid
from collections.abc import Iterator

from warmcell import models
from warmcell.bundle.records import Session
from warmcell.errors import InvalidInput, LimitExceeded, NotFound
from warmcell.manager.managed import ManagedKernel
from warmcell.models import SessionFields, SessionModel
from warmcell.server.base import Handler
from warmcell.server.operations import Access, operation

MAX_SESSIONS = 64  # for one kernel


class _Sessions(Handler):
    def visible(self) -> Iterator[tuple[ManagedKernel, Session]]:
        for managed in [] if self.caller.kernel else self.gateway.kernels(self.caller):
            for session in managed.record.sessions:
                if self.caller.reaches(session.owner, managed.record.id):
                    yield managed, session

    def model(self, managed: ManagedKernel, session: Session) -> SessionModel:
        notebook = {"path": session.path, "name": session.name} if session.type == "notebook" else None
        return SessionModel(
            session.id, session.path, session.name, session.type, self.gateway.model(managed), notebook
        )

    async def kernel_for(self, choice: models.KernelChoice) -> ManagedKernel:
        if not choice.id:
            wanted = models.NewKernel(name=choice.name)
            return await self.unless_hung_up(self.gateway.create_kernel(self.caller, wanted))
        if len((managed := self.gateway.kernel(self.caller, choice.id)).record.sessions) >= MAX_SESSIONS:
            raise LimitExceeded(f"a kernel may have {MAX_SESSIONS} sessions; delete one first", "sessions")
        return managed


class Sessions(_Sessions):
    @operation("List sessions", Access.KERNEL, list[SessionModel])
    def get(self) -> None:
        self.reply([self.model(*found) for found in self.visible()])

    @operation(
        "Find or create the session for a path",
        Access.OWNER,
        SessionModel,
        status=201,
        action="open session",
        takes=SessionFields,
    )
    async def post(self) -> None:
        """As in Jupyter Server, a path has one session, even when it is asked for twice at once."""
        body = self.body(SessionFields)
        if body.path is None:
            raise InvalidInput("a session needs a `path`")
        key, opening = (self.caller.owner, body.path), self.gateway.opening
        while key in opening:
            await opening[key].wait()
        opening[key] = asyncio.Event()
        try:
            found = next((found for found in self.visible() if (found[1].owner, found[1].path) == key), None)
            self.managed, session = found or await self._create(body, body.path)
        finally:
            opening.pop(key).set()
        self.set_header("Location", f"{self.gateway.settings.base_path}/api/sessions/{session.id}")
        self.reply(self.model(self.managed, session))

    async def _create(self, body: SessionFields, path: str) -> tuple[ManagedKernel, Session]:
        managed = await self.kernel_for(body.kernel or models.KernelChoice())
        session = Session(
            str(uuid.uuid4()), self.caller.owner, path, body.name or "", body.type or "notebook"
        )
        managed.record.sessions.append(session)
        await managed.save()
        return managed, session


class OneSession(_Sessions):
    @operation("Describe a session", Access.KERNEL, SessionModel)
    def get(self, session: str) -> None:
        found = self._find(session)
        self.reply(self.model(self.managed, found))

    @operation(
        "Rename a session, or give it another kernel",
        Access.KERNEL,
        SessionModel,
        action="change session",
        takes=SessionFields,
    )
    async def patch(self, session: str) -> None:
        found, body = self._find(session), self.body(SessionFields)
        if body.kernel and (body.kernel.id or body.kernel.name):
            previous, self.managed = self.managed, await self.kernel_for(body.kernel)
            self.managed.record.sessions.append(found)
            await self._detach(found, previous)
        for field in ("path", "name", "type"):
            if (value := getattr(body, field)) is not None:
                setattr(found, field, value)
        await self.managed.save()
        self.reply(self.model(self.managed, found))

    @operation(
        "Delete a session, and its kernel if no other has it",
        Access.KERNEL,
        status=204,
        action="close session",
    )
    async def delete(self, session: str) -> None:
        found = self._find(session)
        await self._detach(found, self.managed)
        self.reply()

    def _find(self, id: str) -> Session:
        for managed, session in self.visible():
            if session.id == id:
                self.managed = managed
                return session
        raise NotFound(f"there is no session {id[:100]!r}; GET /api/sessions lists them")

    async def _detach(self, session: Session, managed: ManagedKernel) -> None:
        if session in managed.record.sessions:
            managed.record.sessions.remove(session)
        await (managed.save() if managed.record.sessions else self.gateway.manager.delete(managed))
