"""Jupyter's sessions, which are kept in their kernels' records. A path is a label; nothing opens it."""

import asyncio
import uuid
import weakref
from collections.abc import Iterator

from warmcell.bundle.records import Session
from warmcell.errors import InvalidInput, LimitExceeded, NotFound
from warmcell.manager import view
from warmcell.manager.managed import ManagedKernel
from warmcell.models import KernelChoice, KernelModel, NewKernel, SessionFields, SessionModel
from warmcell.service.local.scope import ScopedService

MAX_SESSIONS = 64  # for one kernel

_opening: weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock] = weakref.WeakValueDictionary()


class WithSessions(ScopedService):
    async def sessions(self) -> list[SessionModel]:
        return [_model(*found) for found in self._visible()]

    async def session(self, id: str) -> SessionModel:
        return _model(*self._session(id))

    async def open_session(self, fields: SessionFields) -> SessionModel:
        wanted = new(self.scope.owner, fields)
        key = wanted.owner, wanted.path
        async with _opening.setdefault(key, asyncio.Lock()):  # a path may be asked for twice at once
            for managed, session in self._visible():
                if (session.owner, session.path) == key:
                    return _model(managed, session)
            managed = await self._kernel_for(fields.kernel or KernelChoice())
            managed.record.sessions.append(wanted)
            await managed.save()
        return _model(managed, wanted)

    async def update_session(self, id: str, fields: SessionFields) -> SessionModel:
        managed, session = self._session(id)
        if fields.kernel and (fields.kernel.id or fields.kernel.name):
            previous, managed = managed, await self._kernel_for(fields.kernel)
            managed.record.sessions.append(session)
            await self._detach(previous, session)
        amend(session, fields)
        await managed.save()
        return _model(managed, session)

    async def close_session(self, id: str) -> None:
        await self._detach(*self._session(id))

    def _visible(self) -> Iterator[tuple[ManagedKernel, Session]]:
        for managed in [] if self.scope.kernel else self.reachable():
            for session in managed.record.sessions:
                if self.scope.reaches(session.owner, managed.record.id):
                    yield managed, session

    def _session(self, id: str) -> tuple[ManagedKernel, Session]:
        for managed, session in self._visible():
            if session.id == id:
                return managed, session
        raise no_such_session(id)

    async def _kernel_for(self, choice: KernelChoice) -> ManagedKernel:
        _, managed = self.find(choice.id or (await self.create(NewKernel(name=choice.name))).id)
        require_room(len(managed.record.sessions))
        return managed

    async def _detach(self, managed: ManagedKernel, session: Session) -> None:
        if session in managed.record.sessions:
            managed.record.sessions.remove(session)
        if managed.record.sessions:
            await managed.save()
        elif self.scope.reaches(managed.record.owner, managed.record.id):
            await self.remove(managed.record.id)


def new(owner: str, fields: SessionFields) -> Session:
    if fields.path is None:
        raise InvalidInput("a session needs a `path`")
    return Session(str(uuid.uuid4()), owner, fields.path, fields.name or "", fields.type or "notebook")


def amend(session: Session, fields: SessionFields) -> None:
    for field in ("path", "name", "type"):
        if getattr(fields, field) is not None:
            setattr(session, field, getattr(fields, field))


def require_room(sessions: int) -> None:
    if sessions >= MAX_SESSIONS:
        raise LimitExceeded(f"a kernel may have {MAX_SESSIONS} sessions; delete one first", "sessions")


def no_such_session(id: str) -> NotFound:
    return NotFound(f"there is no session {id[:100]!r}; GET /api/sessions lists them")


def model(session: Session, kernel: KernelModel) -> SessionModel:
    notebook = {"path": session.path, "name": session.name} if session.type == "notebook" else None
    return SessionModel(session.id, session.path, session.name, session.type, kernel, notebook)


def _model(managed: ManagedKernel, session: Session) -> SessionModel:
    return model(session, view.kernel_model(managed))
