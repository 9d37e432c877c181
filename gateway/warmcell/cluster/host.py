"""A host that takes kernels from the cluster as they are needed, and gives them back once they sleep."""

import asyncio
import copy
import functools
import logging
import math
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable
from typing import cast

from warmcell._util import aio
from warmcell.bundle.keys import DataKey
from warmcell.bundle.records import Record
from warmcell.catalog.catalog import Catalog
from warmcell.cluster import keyring, threads
from warmcell.cluster.bases import Bases
from warmcell.cluster.bundles import Bundles, needs_of
from warmcell.cluster.catalog import ClusterCatalog
from warmcell.cluster.held import HeldKernel, Holder
from warmcell.cluster.lease import Lease
from warmcell.cluster.placements import Placements, Row
from warmcell.cluster.postgres import ask
from warmcell.cluster.publisher import Shared
from warmcell.cluster.quotas import Quotas
from warmcell.cluster.shared import Cluster
from warmcell.cluster.store import WorkerStore
from warmcell.errors import WarmcellError, on_host
from warmcell.image.template import Template
from warmcell.manager import view
from warmcell.manager.durable_host import DurableHost
from warmcell.manager.managed import ManagedKernel
from warmcell.manager.observer import Observer
from warmcell.models import KernelModel
from warmcell.protocol.workers import moving
from warmcell.service.local.scope import no_such_kernel
from warmcell.settings import Settings

log = logging.getLogger(__name__)

TICK = 0.5  # seconds between looks at each kernel that is held
COPIES_AT_ONCE = 2


class ClusterHost(DurableHost):
    _store: WorkerStore
    admission: Quotas

    def __init__(
        self, settings: Settings, store: WorkerStore, observer: Observer, cluster: Cluster, lease: Lease
    ) -> None:
        self.cluster, self.lease = cluster, lease
        self.placements = Placements(cluster.database)
        self.bases = Bases(cluster.trees, store.folder / "bases")
        self.shared = Shared(self.placements, Bundles(cluster, self.bases, settings.home), lambda _: math.inf)
        self.on_arrival: Callable[[KernelModel], None] = lambda _: None
        self.is_draining = False
        self._kernel_class = functools.partial(
            HeldKernel, Holder(settings, lease, self.shared, asyncio.Semaphore(COPIES_AT_ONCE))
        )
        self._moves: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._made: weakref.WeakValueDictionary[str, ManagedKernel] = weakref.WeakValueDictionary()
        self._chores: dict[str, list[asyncio.Task[None]]] = {}
        super().__init__(settings, store, observer)

    @property
    def held(self) -> list[HeldKernel]:
        return cast(list[HeldKernel], list(self.kernels.values()))

    def get(self, id: str) -> HeldKernel | None:
        return cast(HeldKernel | None, self.kernels.get(id))

    def has_copy(self, id: str) -> bool:
        return self._store.folder_of(id).exists()

    async def settled(self, id: str) -> None:
        """Wait until that kernel is neither coming nor going."""
        if (move := self._moves.get(id)) and move.locked():
            async with move:
                pass

    async def hold(self, id: str) -> HeldKernel:
        """Take a kernel up, unless it is here already. That does not wake it."""
        while not (managed := self.get(id)):
            async with self._moving(id):
                if self.is_draining and id not in self.kernels:
                    raise moving("this worker is stopping")
                await self._take(id)
        return managed

    async def give_up(self, managed: HeldKernel, *, only_if: Callable[[], bool] = lambda: True) -> None:
        """Suspend a kernel and hand it over. What an outage keeps on this disk is found by `reclaim`."""
        id = managed.record.id
        async with self._moving(id):
            if not (only_if() and self.kernels.discard(managed)):
                return
            self._stop_chores(id)
            async with self.suspending:
                await managed.release()
            if self.lease.is_held:
                await managed.publish(let_go=True)
                with on_host("give the kernel up"):
                    await aio.in_thread(self._store.put, managed.record)

    async def give_up_when_free(self, managed: HeldKernel, deadline: float) -> None:
        """Once it has no request, or at `deadline`. One may yet come just as the last one ends."""

        def is_free() -> bool:
            return not managed.requests or time.monotonic() >= deadline

        while self.get(id := managed.record.id) is managed:
            await self.admission.changes.until(is_free, deadline - time.monotonic())
            await self._logging(self.give_up(managed, only_if=is_free), "hand over", id)

    async def give_up_all(self, kernels: Iterable[HeldKernel]) -> None:
        await asyncio.gather(
            *(self._logging(self.give_up(one), "hand over", one.record.id) for one in kernels)
        )

    async def reclaim(self) -> None:
        """Take up what a crash or an outage has left here, or in this worker's name."""
        self.lease.require()
        held = self.held
        in_our_name = {row.kernel for row in await ask(self.placements.select, "holder = ?", self.lease.id)}
        for managed in held:  # a delete may have landed without our hearing so
            id = managed.record.id
            if id not in in_our_name and not await ask(self.placements.get, id) and self.get(id) is managed:
                await self.remove(managed)
        ids = in_our_name | await aio.in_thread(self._store.not_uploaded)
        left = [id for id in ids if not (self._is_live(id) or id in self._moves)]
        await asyncio.gather(*(self._logging(self._reclaim(id), "take back", id) for id in left))

    async def drop_copies(self) -> None:
        """Free the disk of what was kept in case it was wanted again."""
        for id in await aio.in_thread(self._store.unwanted):
            async with self._moving(id):
                if self._store.is_uploaded(id):
                    await aio.in_thread(self._store.discard, id)
        await aio.in_thread(self.data.catalog.sweep)
        await threads.fetch(self.bases.sweep)  # it may have to wait for a download

    async def remove(self, managed: ManagedKernel) -> None:
        async def step() -> None:
            async with self._moving(id := managed.record.id):
                if (held := self.get(id)) is None or held is not managed:
                    raise moving() if self.has_copy(id) else no_such_kernel(id)
                await held.delete_row()
                self._stop_chores(id)
                await super(ClusterHost, self).remove(managed)

        await aio.uninterrupted(step())

    async def remove_unheld(self, row: Row) -> None:
        """Without fetching it."""
        async with self._moving(row.kernel):
            if not await ask(self.placements.delete, row.kernel, None, row.epoch):
                raise moving()
            await aio.in_thread(self._store.discard, row.kernel)

    async def _take(self, id: str) -> None:
        if id in self.kernels:
            return
        self.lease.require()
        row, stored = await ask(self.placements.with_record, id)
        if row.holder not in (None, self.lease.id):
            raise moving()
        key = keyring.unwrap(self.settings.home, row.data_key)
        with on_host("fetch the kernel"):
            record = await threads.fetch(self._fetch, row, stored, key)
            record.key = keyring.wrapped(row.data_key)
            managed = cast(HeldKernel, await self._open(record))
            # Only now, so that a worker which cannot fetch it does not outdate the copy of one that has it.
            managed.publisher.go_on_from(row, stored, await ask(self.placements.claim, row, self.lease.id))
            managed.publisher.has_new_files = not self._store.is_uploaded(id)
            await aio.in_thread(self._store.begin_changes, id)
        await self._load_kernel(managed)
        self.on_arrival(view.kernel_model(managed))
        if record.interrupted and not self.is_draining:
            self._go_on(managed)

    def _fetch(self, row: Row, stored: Record, key: DataKey) -> Record:
        """Have the newest copy of a kernel on this disk, with all that it needs."""
        folder, bundles = self._store.folder_of(row.kernel), self.shared.bundles
        record = self._store.read(row.kernel) if row.last_holder == self.lease.id else None
        if record and record.generation >= stored.generation:
            record.alias = stored.alias  # the row decides, since only it knows that the name was free
        else:
            record = copy.deepcopy(stored)
            if not record.asleep_since:
                log.warning("kernel %s was running on worker %s, which was lost", record.id, row.last_holder)
                record.files_from = row.files_from
            self._store.discard(row.kernel)
            self._store.make_folder(row.kernel)
            bundles.download(record, key, bundles.read_listing(key, row.listing), folder)
            self.data.catalog.hold(record.datasets.values(), folder)
            self._store.put(record)
        for tree in needs_of(record):
            if tree.startswith("templates/"):
                self.cluster.templates.fetch(tree)
        return record

    async def _reclaim(self, id: str) -> None:
        async with self._moving(id):
            if self._is_live(id):
                return
            row = await ask(self.placements.get, id)
            if row and row.last_holder == self.lease.id:
                if row.model:
                    await self._take(id)
                    return
                await ask(self.placements.delete, id, row.holder, row.epoch)  # it was never made
            await aio.in_thread(self._store.discard, id)

    def _is_live(self, id: str) -> bool:
        """Whether it is held, is being made, or is a spare."""
        return (managed := self._made.get(id)) is not None and not managed.kernel.state.is_final

    def _moving(self, id: str) -> asyncio.Lock:
        return self._moves.setdefault(id, asyncio.Lock())

    def _new_catalog(self) -> Catalog:
        return ClusterCatalog(self.settings, self.cluster, self.bases)

    def _new_admission(self, catalog: Catalog) -> Quotas:
        return Quotas(self.settings, self.kernels.values(), catalog, self.cluster.database, self.lease.id)

    def _new_kernel(self, template: Template) -> ManagedKernel:
        managed = super()._new_kernel(template)
        self._made[managed.record.id] = managed
        return managed

    def _listeners_of(self, record: Record) -> list[str]:
        return record.listeners  # a kernel may be given up at any time, and its clients should not notice

    def _add(self, managed: ManagedKernel) -> None:
        async def every_tick(chore: Callable[[], Awaitable[None]]) -> None:
            await asyncio.sleep(TICK)
            if self.lease.is_held:
                await chore()

        async def tend() -> None:
            if held.can_leave:
                leaving = self._logging(self.give_up(held, only_if=lambda: held.can_leave), "hand over", id)
                await asyncio.shield(aio.spawn(leaving))  # it cancels this chore
            else:
                await held.refresh()

        super()._add(managed)
        held, id = cast(HeldKernel, managed), managed.record.id
        self._made[id] = managed
        chores = {"record": tend, "upload the files of": held.back_up_if_due}
        self._chores[id] = [
            aio.repeat(functools.partial(every_tick, chore), f"{verb} kernel {id}")
            for verb, chore in chores.items()
        ]

    def _stop_chores(self, id: str) -> None:
        for chore in self._chores.pop(id, ()):
            chore.cancel()

    @staticmethod
    async def _logging(work: Awaitable[None], verb: str, id: str) -> None:
        try:
            await work
        except (WarmcellError, OSError) as error:
            log.warning("could not %s kernel %s yet: %s", verb, id, error)
