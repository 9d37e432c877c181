"""Creates, forks, finds and removes kernels, and brings them back after a restart."""

import asyncio
import contextlib
import dataclasses
import logging
import math
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path

from warmcell._util import aio, this_process
from warmcell.bundle.layout import Renewal
from warmcell.bundle.records import Record
from warmcell.errors import (
    HostError,
    IntegrityError,
    LimitExceeded,
    NotFound,
    Unavailable,
    WarmcellError,
    on_host,
)
from warmcell.image import images
from warmcell.image import template as templates
from warmcell.image.prepare import prepare
from warmcell.image.template import Template
from warmcell.kernel import subscribers
from warmcell.kernel.lifecycle import State
from warmcell.manager.admission import Admission, Reservation
from warmcell.manager.managed import ManagedKernel
from warmcell.manager.metrics import Metrics
from warmcell.manager.policy import Policy
from warmcell.manager.pool import Pool
from warmcell.manager.store import Store
from warmcell.models import NewFork, NewKernel
from warmcell.settings import Settings
from warmcell.storage import pins

log = logging.getLogger(__name__)


class HostKernels:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings = settings
        self.kernels: dict[str, ManagedKernel] = {}
        self.admission = Admission(settings, self.kernels.values())
        self.pool = Pool(
            settings.pool, self.admission, lambda: self._prepare(settings, settings.image), self._new_kernel
        )
        self.metrics = Metrics()
        self.on_removal: Callable[[ManagedKernel, str], None] = lambda _managed, _why: None
        self._store = store
        self._arriving: list[str] = []  # the owner of each kernel that is being made
        self._templates: dict[tuple[str, str], Template] = {}  # one object, however many kernels share it
        self._pinned = pins.pinned(settings.home, store.folder)
        self._reaper: asyncio.Task[None] | None = None
        self._closing = False
        self._changes = aio.Notifier()

    async def load(self) -> None:
        """Take up the kernels in the store. None of them gets a process or a descriptor."""
        for record in self._store.load():
            try:
                await self._load_kernel(record)
            except (WarmcellError, OSError) as error:
                log.error("kernel %s is not loaded, and is left as it is: %s", record.id, error)
                self._store.is_whole = False
        self._reaper = aio.repeat(self._reap, "remove kernels that have expired")

    async def _load_kernel(self, record: Record) -> None:
        managed = ManagedKernel(
            record, await self._template_of(record), self._store, self.admission, self.metrics
        )
        was_running = record.asleep_since is None
        managed.kernel.load(record.snapshot)
        managed.kernel.memory_lost |= record.memory_lost
        managed.kernel.process.activity.last_seen = record.asleep_since or time.time()
        self._enlist(managed)
        if was_running:
            log.warning("kernel %s was not suspended, and has lost its memory", record.id)
            with contextlib.suppress(HostError):  # it only starts `suspended_ttl`
                await managed.save()

    def resume_interrupted(self) -> None:
        """Let the cells that our last stop froze go on."""

        async def resume(managed: ManagedKernel) -> None:
            with contextlib.suppress(WarmcellError):  # then its next request will try again
                await managed.kernel.resume()

        for managed in self.kernels.values():
            if managed.record.interrupted and managed.record.snapshot:
                aio.spawn(resume(managed))
            managed.record.interrupted = False

    def managed(self, id: str, reachable: Callable[[ManagedKernel], bool] = bool) -> ManagedKernel:
        """One that is not `reachable` cannot be told from one that is not there."""
        if not (managed := self.kernels.get(id)) or not reachable(managed):
            raise NotFound(f"there is no kernel {id[:100]!r}; it may have been stopped, or have expired")
        return managed

    async def create(
        self, owner: str, image: str, wanted: NewKernel, settings: Settings | None = None
    ) -> ManagedKernel:
        """`settings` choose the kernel's backend, size and policy, in the place of the fleet's."""
        settings = settings or self.settings
        policy = Policy.grant(settings, wanted)
        async with self._arrival(owner) as arrive:
            # If our caller gives up on a build, the next one should not have to begin it again.
            template = await asyncio.shield(aio.spawn(self._prepare(settings, image), logged=False))
            # An owner who is at a limit may be refused, and must not use up a spare for that.
            limit = self.admission.shortage(Reservation.of_vm(owner, template)) or ""
            spare = None if limit.startswith("owner_") else self.pool.claim(template)
            (self.metrics.pool_hits if spare else self.metrics.pool_misses).inc()
            arrive(managed := spare or self._new_kernel(template), policy, wanted.env or {})
            if wanted.share_with:
                managed.record.share_with = managed.kernel.share_with = subscribers.id_for(
                    wanted.share_with
                ).decode()
            await managed.kernel.start()
            await managed.save()
        return managed

    async def fork(self, parent: ManagedKernel, options: NewFork) -> ManagedKernel:
        """The child has the parent's owner and, but for `wishes`, its policy. It has no checkpoints."""
        policy = Policy.grant(self.settings, options, parent.record.policy)
        async with self._arrival(parent.record.owner) as arrive:
            arrive(child := self._new_kernel(parent.kernel.template), policy, parent.kernel.env)
            renewal: Renewal = "all but random state" if options.keep_random_state else "all"
            async with self.admission.copying(child):
                snapshot = await parent.kernel.copy_to(child.kernel.folder, child.kernel.id, renewal)
                child.record.snapshot = snapshot
                child.kernel.load(snapshot)
            child.kernel.memory_lost = parent.kernel.memory_lost
            await child.kernel.resume()
            await child.save(with_files=True)
        return child

    async def delete(self, managed: ManagedKernel, why: str = "stopped") -> None:
        if self._closing:
            raise Unavailable("the gateway is stopping")
        if self.kernels.pop(managed.record.id, None):
            self.on_removal(managed, why)
            await managed.kernel.remove()

    @property
    def is_empty(self) -> bool:
        return not self.kernels and not self._arriving

    async def close(self) -> None:
        """Suspend every kernel, for the next process to find. Raises if any has lost its memory instead."""

        async def release(managed: ManagedKernel) -> str | None:
            async with at_once:
                managed.record.interrupted = managed.kernel.state is State.RUNNING and managed.kernel.in_use
                if loss := await managed.kernel.release():
                    log.error("kernel %s loses its memory: %s", managed.record.id, loss)
                return loss

        at_once = asyncio.Semaphore(
            2 * this_process.processors()
        )  # or on a small host none would get anywhere
        self._closing = True
        if self._reaper:
            self._reaper.cancel()
            await asyncio.wait([self._reaper])
        await self.pool.close()
        await self._changes.until(lambda: not self._arriving)
        losses = list(filter(None, await asyncio.gather(*map(release, self.kernels.values()))))
        self._pin_only_what_is_needed()
        if losses:
            raise HostError(
                f"{len(losses)} of {len(self.kernels)} kernels could not be suspended, and have lost "
                f"their memory. The first: {losses[0]}"
            )

    def _pin_only_what_is_needed(self) -> None:
        """If a kernel was not loaded, or its template not found, we do not know what that is."""
        kernels = self.kernels.values()
        is_known = all(managed.record.template == managed.kernel.template.id for managed in kernels)
        if self._reaper and self._store.durable and self._store.is_whole and is_known:
            needed = {path for managed in kernels for path in managed.kernel.template.paths}
            with contextlib.suppress(OSError, HostError):
                pins.pin(self.settings.home, self._store.folder, needed)

    @contextlib.asynccontextmanager
    async def _arrival(
        self, owner: str
    ) -> AsyncIterator[Callable[[ManagedKernel, Policy, Mapping[str, str]], None]]:
        """Holds a place for a kernel, which joins if the block succeeds, and is stopped if it fails."""
        if self._closing:
            raise Unavailable("the gateway is stopping")
        owners = [*(managed.record.owner for managed in self.kernels.values()), *self._arriving]
        for name, count in (("owner_max_kernels", owners.count(owner)), ("max_kernels", len(owners))):
            if 0 < (limit := getattr(self.settings, name)) <= count:
                raise LimitExceeded(f"this would go past the `{name}` of {limit}; stop a kernel first", name)
        arrived: list[ManagedKernel] = []

        def arrive(managed: ManagedKernel, policy: Policy, env: Mapping[str, str]) -> None:
            arrived.append(managed)
            record, kernel = managed.record, managed.kernel
            record.owner, record.policy, record.created = owner, policy, time.time()
            kernel.idle_suspend, kernel.env = policy.idle_suspend, dict(env)
            record.env = self._store.seal(record.id, kernel.env)

        self._arriving.append(owner)
        try:
            with on_host("make the kernel"):
                yield arrive
            self._enlist(arrived[0])
        except BaseException:
            for managed in arrived:
                await managed.kernel.remove()
            raise
        finally:
            self._arriving.remove(owner)
            self._changes.notify()

    def _pin(self, template: Template) -> None:
        if self._store.durable and not self._pinned.issuperset(template.paths):
            pins.pin(self.settings.home, self._store.folder, self._pinned | set(template.paths))
            self._pinned.update(template.paths)

    def _new_kernel(self, template: Template) -> ManagedKernel:
        self._pin(template)
        record = Record(str(uuid.uuid4()), "", template.name, template.id, time.time(), Policy(0, 0, 0))
        self._store.make_folder(record.id)
        return ManagedKernel(record, template, self._store, self.admission, self.metrics)

    def _enlist(self, managed: ManagedKernel) -> None:
        self.kernels[managed.record.id] = managed
        aio.spawn(managed.restart_after_crashes())
        self.admission.changes.notify()

    async def _prepare(self, settings: Settings, image: str) -> Template:
        with on_host(f"read the image {image!r}"):
            template = await prepare(dataclasses.replace(settings, image=image))
        return self._templates.setdefault((image, template.id), template)

    async def _template_of(self, record: Record) -> Template:
        if (key := (record.image, record.template)) not in self._templates:
            try:
                self._templates[key] = templates.recall(self.settings.home, *key)
            except IntegrityError as error:
                # Such a kernel refuses to resume, but a restart gets its files back.
                log.error("kernels cannot resume: %s", error)
                image = (
                    record.image if record.image in images.names(self.settings.home) else self.settings.image
                )
                self._templates[key] = await self._prepare(self.settings, image)
            with contextlib.suppress(OSError, HostError):  # on a full disk, the old pins stand
                self._pin(self._templates[key])
        return self._templates[key]

    async def _reap(self) -> None:
        def soonest() -> float:
            return min((managed.expiry for managed in self.kernels.values()), default=math.inf)

        async def wait_for(due: float) -> None:
            # The wall clock can jump, so look at it at least once a minute.
            await self.admission.changes.until(lambda: soonest() < due, min(due - time.time(), 60))

        await wait_for(soonest())
        for managed in list(self.kernels.values()):
            if managed.expiry <= time.time():
                await self.delete(managed, "expired")


@contextlib.asynccontextmanager
async def open_host(folder: Path, settings: Settings) -> AsyncIterator[HostKernels]:
    with contextlib.closing(Store(folder, settings.home)) as store:
        manager = HostKernels(settings, store)
        try:
            await manager.load()
            yield manager
        finally:
            await aio.uninterrupted(manager.close())
