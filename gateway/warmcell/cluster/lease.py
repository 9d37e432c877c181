"""A worker's lease: its row in `workers`, which lets it hold kernels.

From its last renewal, a worker that cannot renew
    at 1/2 of the lease   takes it as lost, and suspends its kernels to its own disk
    at 9/10               has its VMs killed by another process, in case it is frozen
    at the end            may have its row deleted, which frees its kernels for the others.

A lease ends only by that delete, so a renewal and its end cannot both succeed.
"""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec

from warmcell._util import aio, scratch
from warmcell.cluster.postgres import NOW, Postgres, ask
from warmcell.errors import Unavailable
from warmcell.protocol.workers import WorkerModel

T = TypeVar("T")

_LOST_AT, _KILLED_AT = 0.5, 0.9
_LONGEST_INTERVAL = 1.0


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # unlike the loop's, it runs while the host sleeps


class Lease:
    def __init__(
        self, url: str, id: str, boot: str, period: float, describe: Callable[[], WorkerModel]
    ) -> None:
        """`id` is that of a state folder, and `boot` tells it from a copy on another host."""
        self.id = id
        self.workers: dict[str, WorkerModel] = {}  # those with a lease, as of the last renewal
        self.changes = aio.Notifier()
        # Its own, so that no other work can hold a renewal up.
        self._database, self._thread = Postgres(url, connections=1), ThreadPoolExecutor(1, "lease")
        self._boot = boot
        self._period = period
        self._interval = min(period / 10, _LONGEST_INTERVAL)
        self.describe = describe
        self._is_lost = True
        self._renewed_at = self._steady_since = -math.inf
        self._renewer: asyncio.Task[None] | None = None

    @property
    def is_held(self) -> bool:
        """Once it is not, it stays so until `take`."""
        self._is_lost |= self._time_left <= 0
        return not self._is_lost

    def require(self) -> None:
        if not self.is_held:
            raise Unavailable("this worker has lost touch with the cluster's database; try again", "database")

    async def take(self) -> None:
        """Begin a lease, or go on with the one that this state folder had."""
        asked_at = _now()
        if not await self._run(
            f"""INSERT INTO workers VALUES (?, ?, {NOW} + ?, ?) ON CONFLICT (id) DO UPDATE
            SET boot = excluded.boot, expires = excluded.expires, model = excluded.model
            WHERE workers.boot = excluded.boot OR workers.expires < {NOW} RETURNING 1""",
            *(self.id, self._boot, self._period, self._model()),
        ):
            raise Unavailable("a worker with a copy of this state folder has a lease; give each its own")
        self._note_renewal(asked_at)
        self._is_lost = False
        await self.renew()
        self._renewer = self._renewer or aio.repeat(self._keep, "renew the lease", max_delay=self._interval)

    async def renew(self) -> None:
        """This also tells the others how this worker stands, and learns how they do."""
        asked_at = _now()
        rows = await self._run(
            f"""WITH renewed AS (
                UPDATE workers SET expires = {NOW} + ?, model = ? WHERE id = ? AND boot = ? RETURNING id
            ) SELECT model, id IN (TABLE renewed), expires < {NOW} FROM workers""",
            *(self._period, self._model(), self.id, self._boot),
        )
        live = (model for model, is_renewed, has_lapsed in rows if is_renewed or not has_lapsed)
        self.workers = {
            one.id: one for one in (msgspec.json.decode(model, type=WorkerModel) for model in live)
        }
        if any(is_renewed for _, is_renewed, _ in rows):
            self._note_renewal(asked_at)
        else:
            self._is_lost = True
        self.changes.notify()
        # After an outage all leases have lapsed. Their workers have the newest copies, so they get time.
        if len(self.workers) < len(rows) and self.is_held and asked_at - self._steady_since > self._period:
            await self._run(f"DELETE FROM workers WHERE expires < {NOW}")

    async def lost(self) -> None:
        while self.is_held:
            await self.changes.until(lambda: not self.is_held, self._time_left)

    async def unless_lost(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Do `work`, and give up on it if the lease is lost: then nothing may hold a suspend up."""
        self.require()
        task, watcher = asyncio.create_task(work()), asyncio.create_task(self.lost())
        try:
            await asyncio.wait([task, watcher], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                self.require()
            return await task
        finally:
            task.cancel()
            watcher.cancel()

    async def give_up(self) -> None:
        """No kernel of this worker's may be running."""
        self.stop_renewing()
        await self._run("DELETE FROM workers WHERE id = ? AND boot = ?", self.id, self._boot)

    def stop_renewing(self) -> None:
        if self._renewer:
            self._renewer.cancel()

    def close(self) -> None:
        self.stop_renewing()
        self._database.close()
        scratch.kill_groups_at(math.inf)

    @property
    def _time_left(self) -> float:
        return self._renewed_at + _LOST_AT * self._period - _now()

    async def _keep(self) -> None:
        await asyncio.sleep(self._interval)
        await self.renew()

    def _note_renewal(self, asked_at: float) -> None:
        if not self.is_held or _now() - self._renewed_at > self._period / 4:
            self._steady_since = _now()
        self._renewed_at = max(self._renewed_at, asked_at)
        scratch.kill_groups_at(self._renewed_at + _KILLED_AT * self._period)

    async def _run(self, statement: str, *values: object) -> list[Any]:
        return await ask(self._database.run, statement, *values, on=self._thread)

    def _model(self) -> str:
        return msgspec.json.encode(self.describe()).decode()
