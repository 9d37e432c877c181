"""Chooses the worker for a request: the kernel's holder, or else one that has room for it."""

import time

from warmcell.cluster.host import ClusterHost
from warmcell.cluster.peers import Peers
from warmcell.cluster.placements import Row
from warmcell.cluster.postgres import ask
from warmcell.errors import Unavailable
from warmcell.protocol.workers import WorkerModel, moving

MEMORY = 1.5  # seconds that a holder is remembered after a request, which is less than it lingers


class Router:
    """Each choice is a worker, or None for this one."""

    def __init__(self, host: ClusterHost, peers: Peers) -> None:
        self._host = host
        self._lease = host.lease
        self._peers = peers
        self._holders: dict[
            str, tuple[str, float]
        ] = {}  # by kernel: who last took a request for it, and when

    async def for_kernel(self, id: str, *, only_if_held: bool = False) -> WorkerModel | None:
        await self._host.settled(id)
        if id in self._host.kernels:
            return None
        worker, seen_at = self._holders.get(id, ("", 0))
        if worker in self._lease.workers and time.monotonic() - seen_at < MEMORY:
            return self._lease.workers[worker]
        row = await ask(self._host.placements.get, id)
        if not row or not row.model or row.holder == self._lease.id or (only_if_held and not row.holder):
            return None
        if not row.holder:
            return self.for_sleeper(row)
        if row.holder not in self._lease.workers:  # it may have only just begun
            await self._lease.renew()
        if row.holder not in self._lease.workers:
            raise moving(f"the kernel's worker, {row.holder}, has been lost, and another is about to take it")
        return self._lease.workers[row.holder]

    def for_sleeper(self, row: Row) -> WorkerModel | None:
        """The worker that had it last has its files. Only if none is compatible, any may restart it."""
        workers = self._workers()
        compatible = [one for one in workers if one.platform == row.platform] or workers
        return self._choose(compatible, row.describe().warmcell.size["memory_mib"], row.last_holder)

    def for_new_kernel(self) -> WorkerModel | None:
        return self._choose(self._workers(), self._host.settings.memory_mib)

    def note_holder(self, id: str, worker: str | None) -> None:
        if worker:
            self._holders[id] = worker, time.monotonic()
        else:
            self._holders.pop(id, None)

    def tidy(self) -> None:
        self._holders = {
            id: seen for id, seen in self._holders.items() if time.monotonic() - seen[1] < MEMORY
        }

    async def evict_anywhere(self, owner: str) -> bool:
        """Suspend the owner's kernel that has been idle the longest, and say whether there was one."""
        condition = "owner = ? AND vm_memory_mib > 0 AND holder IS NOT NULL AND model IS NOT NULL"
        models = map(Row.describe, await ask(self._host.placements.select, condition, owner))
        for model in sorted(models, key=lambda model: model.last_activity):
            worker = self._lease.workers.get(model.warmcell.worker or "")
            if model.id in self._host.kernels:
                if await self.evict(model.id):
                    return True
            elif worker and await self._peers.evict(worker, model.id):
                return True
        return False

    async def evict(self, id: str) -> bool:
        managed = self._host.get(id)
        return bool(managed and managed.publisher.vm and await self._host.admission.evict_one([managed]))

    def _workers(self) -> list[WorkerModel]:
        return list((self._lease.workers | {self._lease.id: self._lease.describe()}).values())

    def _choose(self, workers: list[WorkerModel], memory_mib: int, last: str = "") -> WorkerModel | None:
        """Among those with room, the fullest comes first, so that others can empty and be scaled away."""

        def rank(worker: WorkerModel) -> tuple[object, ...]:
            return worker.has_room(memory_mib), worker.id == last, worker.id == self._lease.id, worker.load

        willing = (worker for worker in workers if not (worker.draining or self._peers.seems_lost(worker.id)))
        best = max(willing, key=rank, default=None)
        if not best:
            raise Unavailable(
                "every worker that could take this is stopping or out of reach; try again", "worker"
            )
        return None if best.id == self._lease.id else best
