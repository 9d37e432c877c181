"""A worker's life: it joins, does its share of the cluster's chores, fences itself if it must, and drains."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec

from warmcell._util import aio
from warmcell.cluster import batches, threads
from warmcell.cluster.host import ClusterHost
from warmcell.cluster.lease import Lease
from warmcell.cluster.peers import Peers
from warmcell.cluster.placements import Row
from warmcell.cluster.postgres import ask
from warmcell.cluster.publisher import platform_of
from warmcell.cluster.router import Router
from warmcell.cluster.shared import Cluster
from warmcell.cluster.store import WorkerStore
from warmcell.errors import HostError, NotFound, WarmcellError
from warmcell.image.prepare import prepare
from warmcell.manager.observer import Observer
from warmcell.models import KernelModel
from warmcell.protocol.workers import MOVING, WorkerModel, moving
from warmcell.settings import Settings

log = logging.getLogger(__name__)

DUE_INTERVAL = 0.5  # seconds between looks for kernels that have expired, or were frozen in a cell
DUE_RETRY = 2.0
TIDY_INTERVAL = 5.0
SWEEP_INTERVAL = 60.0
HANDOVER_TIMEOUT = 600.0  # seconds that a stopping worker waits for an outage to end

_DUE_AT_ONCE = 32


class Worker:
    host: ClusterHost
    router: Router

    def __init__(self, settings: Settings, store: WorkerStore, platform: str) -> None:
        id, boot = store.identity()
        self.lease = Lease(settings.database_url or "", id, boot, settings.lease, self.describe)
        self.peers = Peers(settings, id)
        self.calls = 0  # that no kernel of ours counts: those that are being routed or passed on, or make one
        self._settings = settings
        self._store = store
        self._model = functools.partial(WorkerModel, id, settings.advertise_url or "", platform)
        self._on_due: Callable[[KernelModel], None] = lambda _: None
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def is_ready(self) -> bool:
        return self.lease.is_held and not self.host.is_draining

    def describe(self) -> WorkerModel:
        if not hasattr(self, "host"):
            return self._model(draining=True)
        return self._model(not self.is_ready, **msgspec.structs.asdict(self.host.admission.occupancy))

    async def colleagues(self) -> list[WorkerModel]:
        """All that have a lease now, this one included."""
        await self.lease.renew()
        return sorted(
            (self.lease.workers | {self.lease.id: self.describe()}).values(), key=lambda one: one.url
        )

    def watch(self, due: Callable[[KernelModel], float], look: Callable[[KernelModel], None]) -> None:
        """Have `look` called on a worker when it takes a kernel, and on some worker when one is `due`."""
        self.host.shared.due, self.host.on_arrival, self._on_due = due, look, look

    async def hold(self, id: str | None) -> contextlib.ExitStack:
        """Keep that kernel here, or with None a place for a new one, until what is returned is closed."""
        if id:
            return (await self.host.hold(id)).pin()
        if not self.is_ready:
            raise moving("this worker is stopping, or has lost touch with the cluster's database")
        return self.calling()

    def calling(self) -> contextlib.ExitStack:
        """A drain waits for this to be closed."""

        def end() -> None:
            self.calls -= 1
            if self.host.is_draining:
                self.host.admission.changes.notify()

        self.calls += 1
        (call := contextlib.ExitStack()).callback(end)
        return call

    async def start(self, cluster: Cluster, observer: Observer) -> None:
        await aio.in_thread(self._store.load)  # for its tidying; the rows say which of them are ours
        await self.lease.take()
        self.host = ClusterHost(self._settings, self._store, observer, cluster, self.lease)
        self.router = Router(self.host, self.peers)
        self.host.admission.evict_anywhere = self.router.evict_anywhere
        self._observer = observer
        self._tasks.append(aio.repeat(self._fence, "join the cluster again", max_delay=1))

    async def begin_work(self) -> None:
        """Once whoever wants to `watch` has said so."""

        async def every(interval: float, chore: Callable[[], Awaitable[object]]) -> None:
            await asyncio.sleep(interval * random.uniform(0.5, 1.5))  # or one worker would always be first
            if self.is_ready:
                await chore()

        await self.host.reclaim()
        await self.lease.renew()
        chores = {
            "look for kernels that are due": (DUE_INTERVAL, self._attend_to_due),
            "tidy this worker": (TIDY_INTERVAL, self._tidy),
            "sweep the bucket": (SWEEP_INTERVAL, self._sweep),
        }
        self._tasks += [aio.repeat(functools.partial(every, *chore), what) for what, chore in chores.items()]
        self._tasks.append(aio.repeat(self._follow_workers, "follow the other workers"))

    async def drain(self) -> None:
        """Hand every kernel over. A call gets `drain_grace` to end, and then its cell is frozen."""
        host, deadline = self.host, time.monotonic() + self._settings.drain_grace
        host.is_draining = True
        with contextlib.suppress(WarmcellError):
            await self.lease.renew()
        await host.pool.close()
        while True:
            await asyncio.gather(*(host.give_up_when_free(managed, deadline) for managed in host.held))
            await host.admission.changes.until(lambda: not self.calls, deadline - time.monotonic())
            if await self._has_nothing_left():
                return
            if time.monotonic() > deadline + HANDOVER_TIMEOUT:
                raise HostError(
                    f"some kernels could not be uploaded, and are only in {self._store.folder}; "
                    "start a worker with that folder again"
                )
            await asyncio.sleep(aio.RETRY_DELAY)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        try:
            if hasattr(self, "host"):
                await self.host.give_up_all(self.host.held)
                await self.host.close()
                if not await aio.in_thread(self._store.not_uploaded):
                    with contextlib.suppress(WarmcellError):  # then it lapses
                        await self.lease.give_up()
        finally:
            self.peers.tidy(())
            self.lease.close()

    async def _has_nothing_left(self) -> bool:
        if self.lease.is_held:
            with contextlib.suppress(WarmcellError):
                await self.host.reclaim()
        return self.host.is_empty and not await aio.in_thread(self._store.not_uploaded)

    async def _fence(self) -> None:
        """Once the lease is lost, leave nothing running. Then take back whatever nobody else has taken."""
        await self.lease.lost()
        if not self.host.is_empty:
            log.warning("this worker cannot renew its lease, and is suspending its kernels to its own disk")
        while not self.host.is_empty:
            await self.host.give_up_all(self.host.held)
            await asyncio.sleep(0.05)  # one may be being made
        await self.lease.take()
        log.warning("this worker has a lease again")
        await self.host.reclaim()

    async def _follow_workers(self) -> None:
        seen = self.lease.workers
        await self.lease.changes.until(lambda: self.lease.workers is not seen)
        self.router.tidy()
        self.peers.tidy(self.lease.workers)

    async def _attend_to_due(self) -> None:
        while rows := await ask(self.host.placements.take_due, DUE_RETRY, _DUE_AT_ONCE):
            for row, outcome in zip(
                rows, await asyncio.gather(*map(self._attend, rows), return_exceptions=True), strict=True
            ):
                if (
                    outcome
                    and getattr(outcome, "limit", None) != MOVING
                    and not isinstance(outcome, NotFound)
                ):
                    log.warning("could not attend to kernel %s: %s", row.kernel, outcome)

    async def _attend(self, row: Row) -> None:
        placements = self.host.placements
        if not row.model:  # its worker was lost while making it
            await ask(placements.delete, row.kernel, None, row.epoch)
            return
        _, record = await ask(placements.with_record, row.kernel)
        expires = record.policy.expiry(record.created, time.time()) if row.expires is None else row.expires
        if expires <= time.time():
            await self.host.remove_unheld(row)
            self._observer.on_expiry(record)
        elif record.interrupted and record.snapshot:
            if not self.router.for_sleeper(row):
                await self.host.hold(row.kernel)
        else:
            due = self.host.shared.due(model := row.describe())
            await ask(placements.postpone, row, expires, min(expires, max(due, time.time() + DUE_RETRY)))
            if due <= time.time():
                self._on_due(model)

    async def _tidy(self) -> None:
        await self.host.reclaim()
        await self.host.admission.tidy()
        await ask(self.host.cluster.templates.fetch_recipes)
        await self.host.drop_copies()

    async def _sweep(self) -> None:
        cluster = self.host.cluster
        await ask(cluster.trees.sweep)
        while await threads.send(
            batches.sweep, cluster.database, cluster.bucket, self._settings.store_retention
        ):
            pass


@contextlib.asynccontextmanager
async def open_worker(settings: Settings, cluster: Cluster, observer: Observer) -> AsyncIterator[Worker]:
    """Its folder is not a single host's, so that it mistakes none of that one's kernels for its own."""
    settings = dataclasses.replace(settings, state_dir=settings.state_folder / "worker")
    platform = platform_of((await prepare(settings)).backend)
    with contextlib.closing(WorkerStore(settings.state_folder, settings.home)) as store:
        worker = Worker(settings, store, platform)
        try:
            await worker.start(cluster, observer)
            yield worker
        finally:
            await aio.uninterrupted(worker.close())
