"""Jupyter's sessions in a cluster. They are rows of their own, so that they need no kernel's holder."""

import hashlib

import msgspec

from warmcell.bundle.records import Session
from warmcell.cluster import postgres
from warmcell.cluster.placements import ROW, Row
from warmcell.cluster.postgres import Postgres, ask
from warmcell.cluster.service import ClusterService
from warmcell.models import KernelChoice, NewKernel, SessionFields, SessionModel
from warmcell.service.base import KernelHandle
from warmcell.service.local import sessions
from warmcell.storage.schema import Run


class WithSessionRows(ClusterService):
    async def sessions(self) -> list[SessionModel]:
        owner = () if self.scope.is_admin else (self.scope.owner,)
        found = await self._select("sessions.owner = ?" if owner else "true", *owner)
        return [sessions.model(session, self.model_of(row)) for session, row in found]

    async def session(self, id: str) -> SessionModel:
        session, row = await self._session_row(id)
        return sessions.model(session, self.model_of(row))

    async def open_session(self, fields: SessionFields) -> SessionModel:
        def insert() -> bool:
            with self._database.transaction() as run:
                postgres.lock(run, f"sessions of {session.owner}")
                if is_first := not run(
                    f"SELECT 1 FROM sessions WHERE {same_path}", session.owner, _digest(session)
                ):
                    put(run, session, kernel.id)
                return is_first

        session = sessions.new(self.scope.owner, fields)
        same_path = "sessions.owner = ? AND path_digest = ?"
        for found, row in await self._select(same_path, session.owner, _digest(session)):
            return sessions.model(found, self.model_of(row))
        kernel = await self._kernel(fields.kernel or KernelChoice())
        if await ask(insert):
            return sessions.model(session, await kernel.describe())
        if kernel.is_new:  # another request for this path has been quicker
            await kernel.remove()
        return await self.open_session(fields)

    async def update_session(self, id: str, fields: SessionFields) -> SessionModel:
        def replace() -> None:
            with self._database.transaction() as run:
                put(run, session, kernel_id)

        session, row = await self._session_row(id)
        wants_another = fields.kernel and (fields.kernel.id or fields.kernel.name)
        kernel_id = (await self._kernel(fields.kernel)).id if fields.kernel and wants_another else row.kernel
        sessions.amend(session, fields)
        await ask(replace)
        if kernel_id != row.kernel:
            await self._remove_unless_named(row, but=id)
        return await self.session(id)

    async def close_session(self, id: str) -> None:
        _, row = await self._session_row(id)
        await self._remove_unless_named(row, but=id)
        await ask(self._database.run, "DELETE FROM sessions WHERE id = ?", id)

    @property
    def _database(self) -> Postgres:
        return self._host.cluster.database

    async def _select(self, condition: str, *values: object) -> list[tuple[Session, Row]]:
        select = f"""SELECT session, {ROW} FROM sessions JOIN placements USING (kernel)
            WHERE {condition} ORDER BY position"""
        rows = [] if self.scope.kernel else await ask(self._database.run, select, *values)
        found = [(msgspec.json.decode(session, type=Session), Row(*row)) for session, *row in rows]
        reaches = self.scope.reaches
        return [
            (one, row)
            for one, row in found
            if reaches(one.owner, row.kernel) and reaches(row.owner, row.kernel)
        ]

    async def _session_row(self, id: str) -> tuple[Session, Row]:
        for found in await self._select("id = ?", id):
            return found
        raise sessions.no_such_session(id)

    async def _kernel(self, choice: KernelChoice) -> KernelHandle:
        return await (self.get(choice.id) if choice.id else self.create(NewKernel(name=choice.name)))

    async def _remove_unless_named(self, row: Row, but: str) -> None:
        if not await ask(
            self._database.run, "SELECT 1 FROM sessions WHERE kernel = ? AND id <> ?", row.kernel, but
        ):
            await self.remove(row.kernel)


def put(run: Run, session: Session, kernel_id: str) -> None:
    [(others,)] = run("SELECT count(*) FROM sessions WHERE kernel = ? AND id <> ?", kernel_id, session.id)
    sessions.require_room(others)
    run("DELETE FROM sessions WHERE id = ?", session.id)
    row = session.id, kernel_id, session.owner, _digest(session), msgspec.json.encode(session).decode()
    run("INSERT INTO sessions VALUES (?, ?, ?, ?, ?)", *row)


async def kernel_of(database: Postgres, id: str) -> str | None:
    return next(
        (kernel for (kernel,) in await ask(database.run, "SELECT kernel FROM sessions WHERE id = ?", id)),
        None,
    )


def _digest(session: Session) -> str:
    """A path may be too long for an index."""
    return hashlib.sha256(session.path.encode()).hexdigest()
