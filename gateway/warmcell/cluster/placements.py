"""Each kernel's row: who holds it, what was last uploaded, and how it looks. The methods here block.

A claim raises the row's epoch, and every write names the holder and the epoch. So a worker that has lost a
kernel can change nothing. A write that was given up on may still arrive, and its revision then keeps it out.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from warmcell.bundle import folders
from warmcell.bundle.records import Record
from warmcell.cluster import batches, trees
from warmcell.cluster.bundles import user_of
from warmcell.cluster.packs import Listing
from warmcell.cluster.postgres import NOW, Postgres
from warmcell.errors import Conflict, Unavailable
from warmcell.models import KernelModel, KernelQuery
from warmcell.protocol.message import timestamp
from warmcell.protocol.workers import moving
from warmcell.service.local.scope import Scope, no_such_kernel
from warmcell.storage.schema import Run


class Row(NamedTuple):
    kernel: str
    owner: str
    holder: str | None
    last_holder: str
    epoch: int
    platform: str
    model: str | None  # none while the kernel is being made
    data_key: str
    listing: str | None
    files_from: float
    expires: float | None  # none while it is awake

    def describe(self) -> KernelModel:
        assert self.model is not None
        model = msgspec.json.decode(self.model, type=KernelModel)
        details = model.warmcell
        details.worker = self.holder
        if not self.holder:
            if details.state != "suspended":  # it was dead, or its worker was lost
                details.memory_lost, details.suspended_bytes = True, 0
            if details.state in ("starting", "running"):
                details.files_from = timestamp(self.files_from)
            show_asleep(model)
            model.connections = 0
        return model


class Columns(msgspec.Struct):
    """Those of a row that its holder writes."""

    alias: str | None
    platform: str
    model: str | None
    listing: str | None
    files_from: float
    expires: float | None
    due: float  # when to look at it, if nobody holds it by then
    stored_mib: float
    vm_memory_mib: int
    vm_stored_mib: float  # what its VM may add to `stored_mib`


@dataclasses.dataclass
class Contents:
    """All that the database has of one kernel. What is None stays as it is."""

    columns: Columns
    record: Record | None
    labels: dict[str, str] | None
    needs: frozenset[str] | None
    listing: Listing | None


class Claim(NamedTuple):
    kernel: str
    worker: str | None  # an import has none
    epoch: int
    revision: int


ROW = ", ".join(f"placements.{name}" for name in Row._fields)


class Placements:
    def __init__(self, database: Postgres) -> None:
        self._database = database

    def get(self, id: str) -> Row | None:
        return next(iter(self.select("kernel = ?", id)), None) if folders.KERNEL_ID.fullmatch(id) else None

    def named(self, owner: str, alias: str) -> Row | None:
        return next(iter(self.select("owner = ? AND alias = ?", owner, alias)), None)

    def select(self, condition: str, *values: object) -> list[Row]:
        return list(
            map(Row._make, self._database.run(f"SELECT {ROW} FROM placements WHERE {condition}", *values))
        )

    def page(self, scope: Scope, query: KernelQuery) -> list[Row]:
        owner = None if scope.is_admin or scope.kernel else scope.owner
        beyond, order = ("<", "DESC") if query.newest_first else (">", "ASC")
        given = {
            "kernel = ?": scope.kernel,
            "owner = ?": owner,
            "alias = ?": query.alias,
            f"position {beyond} ?": query.after or None,
        }
        conditions = [
            "model IS NOT NULL",
            *(condition for condition, value in given.items() if value is not None),
        ]
        values = [value for value in given.values() if value is not None]
        for name, equals, value in (label.partition("=") for label in query.label):
            conditions.append(
                f"kernel IN (SELECT kernel FROM labels WHERE name = ?{' AND value = ?' * bool(equals)})"
            )
            values += [name, value] if equals else [name]
        return self.select(
            f"{' AND '.join(conditions)} ORDER BY position {order} LIMIT {query.limit or 'ALL'}", *values
        )

    def with_record(self, id: str) -> tuple[Row, Record]:
        select = f"""SELECT record, {ROW} FROM placements JOIN kernels ON id = kernel
            WHERE id = ? AND model IS NOT NULL"""
        for record, *row in self._database.run(select, id):
            return Row(*row), msgspec.json.decode(record, type=Record)
        raise no_such_kernel(id)

    def claim(self, row: Row, worker: str) -> Claim:
        """Take a kernel that nobody else holds, or has held since `row` was read."""
        if not self._database.run(
            """UPDATE placements SET holder = ?, last_holder = ?, epoch = epoch + 1, revision = 0,
            vm_memory_mib = 0 WHERE kernel = ? AND epoch = ? AND coalesce(holder, ?) = ? RETURNING 1""",
            *(worker, worker, row.kernel, row.epoch, worker, worker),
        ):
            raise moving()
        return Claim(row.kernel, worker, row.epoch + 1, 0)

    def write(
        self,
        claim: Claim,
        contents: Contents,
        first: Callable[[Run], None] | None = None,
        *,
        let_go: bool = False,
    ) -> None:
        """`first` is done in the same transaction, and may refuse it."""
        id, user, columns = claim.kernel, user_of(claim.kernel), contents.columns
        try:
            with self._database.transaction() as run:
                if first:
                    first(run)
                if not run(
                    f"""UPDATE placements SET {"".join(f"{name} = ?, " for name in Columns.__struct_fields__)}
                    holder = ?, revision = ? WHERE kernel = ? AND holder IS NOT DISTINCT FROM ? AND epoch = ?
                    AND revision < ? RETURNING 1""",
                    *msgspec.structs.astuple(columns),
                    *(None if let_go else claim.worker, claim.revision, *claim),
                ):
                    raise Unavailable("this worker no longer holds the kernel; try again")
                if contents.record:
                    run(
                        "UPDATE kernels SET record = ? WHERE id = ?",
                        msgspec.json.encode(contents.record).decode(),
                        id,
                    )
                if (labels := contents.labels) is not None:
                    run("DELETE FROM labels WHERE kernel = ?", id)
                    insert = "INSERT INTO labels SELECT ?, unnest(?::text[]), unnest(?::text[])"
                    run(insert, id, list(labels), list(labels.values()))
                if contents.needs is not None:
                    trees.set_needs(run, user, contents.needs)
                if contents.listing:
                    batches.keep(run, user, contents.listing)
        except Conflict:
            raise Conflict(
                f"another kernel is already named {columns.alias!r}; rename or stop it first"
            ) from None

    def delete(self, id: str, holder: str | None, epoch: int) -> bool:
        """Delete it if it is as the caller has seen it, and say whether it is now gone."""
        with self._database.transaction() as run:
            for (owner,) in run(
                """DELETE FROM placements WHERE kernel = ? AND holder IS NOT DISTINCT FROM ? AND epoch = ?
                RETURNING owner""",
                *(id, holder, epoch),
            ):
                run("DELETE FROM kernels WHERE id = ?", id)
                trees.set_needs(run, user_of(id), ())
                batches.keep(run, user_of(id), Listing())
                count(run, owner, -1)
            return not run("SELECT 1 FROM placements WHERE kernel = ?", id)

    def take_due(self, retry: float, most: int) -> list[Row]:
        """Kernels that nobody holds, and that need a look. Others leave them to us for `retry` seconds."""
        rows = self._database.run(
            f"""UPDATE placements SET due = {NOW} + ? WHERE kernel IN (
                SELECT kernel FROM placements WHERE holder IS NULL AND due <= (SELECT {NOW})
                ORDER BY due LIMIT {most} FOR UPDATE SKIP LOCKED
            ) RETURNING {ROW}""",
            retry,
        )
        return list(map(Row._make, rows))

    def postpone(self, row: Row, expires: float, due: float) -> None:
        update = (
            "UPDATE placements SET expires = ?, due = ?, vm_memory_mib = 0 WHERE kernel = ? AND epoch = ?"
        )
        self._database.run(update, expires, due, row.kernel, row.epoch)


def insert(run: Run, claim: Claim, owner: str, position: str, data_key: str) -> None:
    """A new kernel's row, for a `write` in the same transaction to fill in."""
    run("INSERT INTO kernels VALUES (?, '')", claim.kernel)
    run(
        """INSERT INTO placements (kernel, owner, position, data_key, holder, last_holder, epoch, platform)
        VALUES (?, ?, ?, ?, ?, ?, ?, '')""",
        *(claim.kernel, owner, position, data_key, claim.worker, claim.worker or "", claim.epoch),
    )


def count(run: Run, owner: str, change: int) -> tuple[int, int]:
    """Add to the owner's count of kernels and to everyone's, and give them as they were."""
    found = dict(
        run(
            """INSERT INTO counts VALUES ('', ?), (?, ?) ON CONFLICT (owner)
            DO UPDATE SET kernels = counts.kernels + excluded.kernels RETURNING owner, kernels""",
            *(change, owner, change),
        )
    )
    return found[owner] - change, found[""] - change


def show_asleep(model: KernelModel) -> None:
    details = model.warmcell
    details.state, details.suspends_at, details.waiting_for = "suspended", None, None
    model.execution_state, details.usage.memory_bytes = "idle", 0
