"""Owners' limits, which hold over the whole cluster. The other limits on VMs and disk are each worker's.

Whatever would add to an owner's use first takes a lock in the database, and then checks and records it in one
transaction. So racing workers cannot together go past a limit.
"""

import contextlib
import dataclasses
import functools
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Collection

from warmcell._util.units import MIB
from warmcell.catalog.catalog import Catalog
from warmcell.cluster import postgres
from warmcell.cluster.postgres import Postgres, ask
from warmcell.errors import LimitExceeded, WarmcellError
from warmcell.manager.admission import Admission, Reservation, check_counts, refusal
from warmcell.manager.managed import ManagedKernel
from warmcell.protocol.callers import Use
from warmcell.settings import Settings
from warmcell.storage.schema import Run

_FIELDS = Reservation._fields[1:]

# One statement, so that what moves from one table to another meanwhile is counted exactly once.
_VMS = """SELECT count(*), coalesce(sum(vm_memory_mib), 0)::bigint, coalesce(sum(vm_stored_mib), 0), {at_rest}
FROM placements, asked WHERE owner = who AND vm_memory_mib > 0 AND holder IS NOT NULL AND kernel <> but"""
_AT_REST = """(SELECT coalesce(sum(stored_mib), 0) FROM (
    SELECT stored_mib FROM placements, asked WHERE owner = who
    UNION ALL SELECT stored_mib FROM reservations, asked WHERE owner = who AND id <> but
    UNION ALL SELECT stored_mib FROM trees, asked
        WHERE owner = who AND EXISTS (SELECT FROM needs WHERE tree = id)
) AS parts)"""
_BY_OWNER = """SELECT owner, sum(kernels)::bigint, count(*) FILTER (WHERE memory > 0),
    sum(memory)::bigint, sum(stored)
FROM (
    SELECT owner, 1, vm_memory_mib * held, stored_mib + vm_stored_mib * held
        FROM placements, LATERAL (SELECT (holder IS NOT NULL)::int AS held) AS _
    UNION ALL SELECT owner, 0, 0, stored_mib FROM reservations
    UNION ALL SELECT owner, 0, 0, stored_mib FROM trees WHERE EXISTS (SELECT FROM needs WHERE tree = id)
) AS parts (owner, kernels, memory, stored) WHERE owner <> '' GROUP BY owner"""


class Crowded(LimitExceeded):
    """There would be room, if more of the owner's kernels were suspended."""


class Quotas(Admission):
    def __init__(
        self,
        settings: Settings,
        kernels: Collection[ManagedKernel],
        catalog: Catalog,
        database: Postgres,
        worker: str,
    ) -> None:
        self._owner_limits = {field: getattr(settings, f"owner_max_{field}") for field in _FIELDS}
        of_this_worker = dataclasses.replace(
            settings, owner_max_running=0, owner_max_memory_mib=0, owner_max_stored_mib=0
        )
        super().__init__(of_this_worker, kernels, catalog)
        self.evict_anywhere: Callable[[str], Awaitable[bool]]  # suspends one of an owner's idle kernels
        self._all_settings = settings
        self._database = database
        self._worker = worker
        self._stores: set[str] = set()  # the ids of our rows in `reservations`

    async def is_at_limit(self, reservation: Reservation) -> bool:
        def check() -> bool:
            run = self._database.run
            counts = dict(run("SELECT owner, kernels FROM counts WHERE owner IN ('', ?)", reservation.owner))
            check_counts(self._all_settings, counts.get(reservation.owner, 0), counts.get("", 0))
            with contextlib.suppress(LimitExceeded):
                self.check(run, reservation, "")
                return False
            return True

        return await ask(check)

    def check(self, run: Run, wanted: Reservation, but: str) -> None:
        """Refuse what its owner has no room for, beside all `but` that VM or reservation. Blocking."""
        limits = {
            field: most for field, most in self._owner_limits.items() if most and getattr(wanted, field)
        }
        if not limits:
            return
        postgres.lock(run, f"quota of {wanted.owner}")
        select = _VMS.format(at_rest=_AT_REST if "stored_mib" in limits else "0")
        [(*of_vms, at_rest)] = run(
            f"WITH asked (who, but) AS NOT MATERIALIZED (VALUES (?, ?)) {select}", wanted.owner, but
        )
        at_best = wanted._replace(stored_mib=wanted.stored_mib + at_rest)
        for kind, beside in ((LimitExceeded, (0, 0, 0)), (Crowded, of_vms)):
            for field, more in zip(_FIELDS, beside, strict=True):
                if field in limits and getattr(at_best, field) + more > limits[field]:
                    error = refusal(self._all_settings, f"owner_max_{field}")
                    raise kind(str(error), error.limit)

    async def making_room(self, owner: str, attempt: Callable[[], Awaitable[None]]) -> None:
        """Suspend the owner's idle kernels, wherever they are, until `attempt` is no longer Crowded."""
        while True:
            try:
                return await attempt()
            except Crowded:
                if not await self.evict_anywhere(owner):
                    return await attempt()  # one may have been on its way out

    @contextlib.asynccontextmanager
    async def storing(self, owner: str) -> AsyncIterator[Callable[[int], Awaitable[None]]]:
        id = secrets.token_hex(16)

        def record(stored_mib: float) -> None:
            with self._database.transaction() as run:
                self.check(run, Reservation(owner, stored_mib=stored_mib), id)
                run(
                    """INSERT INTO reservations VALUES (?, ?, ?, ?) ON CONFLICT (id)
                    DO UPDATE SET stored_mib = greatest(reservations.stored_mib, excluded.stored_mib)""",
                    *(id, self._worker, owner, stored_mib),
                )

        async def reserve(total_bytes: int) -> None:
            await reserve_here(total_bytes)
            if self._owner_limits["stored_mib"]:
                self._stores.add(id)
                await self.making_room(owner, functools.partial(ask, record, total_bytes / MIB))

        try:
            async with super().storing(owner) as reserve_here:
                yield reserve
        finally:
            if id in self._stores:
                self._stores.remove(id)
                with contextlib.suppress(WarmcellError):  # then `tidy` will
                    await ask(self._database.run, "DELETE FROM reservations WHERE id = ?", id)

    async def use_by_owner(self) -> dict[str, Use]:
        return {owner: Use(*amounts) for owner, *amounts in await ask(self._database.run, _BY_OWNER)}

    async def tidy(self) -> None:
        """Drop the reservations that an outage or a crash has left in this worker's name."""
        found = await ask(self._database.run, "SELECT id FROM reservations WHERE worker = ?", self._worker)
        for id in {id for (id,) in found} - self._stores:
            await ask(self._database.run, "DELETE FROM reservations WHERE id = ?", id)
