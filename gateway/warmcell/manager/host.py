"""Creates, forks, finds and removes the kernels of one host."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import logging
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence

import msgspec

from warmcell._util import aio, this_process
from warmcell.bundle.keys import DataKey
from warmcell.bundle.layout import Renewal
from warmcell.bundle.records import Policy, Record
from warmcell.catalog.catalog import Catalog
from warmcell.doors.limits import Limits
from warmcell.doors.policy import EgressPolicy
from warmcell.errors import Conflict, HostError, Unavailable, on_host
from warmcell.image.prepare import prepare
from warmcell.image.template import Template
from warmcell.kernel import subscribers
from warmcell.manager import policy, sizes
from warmcell.manager.admission import Admission, Reservation, check_counts
from warmcell.manager.managed import ManagedKernel
from warmcell.manager.observer import Observer
from warmcell.manager.pool import Pool
from warmcell.manager.roster import Roster
from warmcell.manager.shared_data import SharedData
from warmcell.manager.store import Store
from warmcell.models import KernelUpdate, NewFork, NewKernel
from warmcell.settings import Settings
from warmcell.storage.artifacts import Progress

log = logging.getLogger(__name__)


class HostKernels:
    """The kernels that this process runs, under one set of limits."""

    _kernel_class: Callable[..., ManagedKernel] = ManagedKernel

    def __init__(self, settings: Settings, store: Store, observer: Observer | None = None) -> None:
        self.settings = settings
        self.kernels = Roster()
        self._store = store
        catalog = self._new_catalog()
        self.admission = self._new_admission(catalog)
        self.data = SharedData(settings, catalog, self.admission, self._is_gateway)
        default_template = functools.partial(self._prepare, settings, settings.image)
        self.pool = Pool(
            settings, self.admission, self._new_kernel, default_template if self._is_gateway else None
        )
        # For when all must be suspended. If they all began at once, on a small host none would finish.
        self.suspending = asyncio.Semaphore(2 * this_process.processors())
        self._egress = EgressPolicy.of_gateway(settings) if self._is_gateway else EgressPolicy()
        self._connections: collections.Counter[str] = collections.Counter()  # through doors, by owner
        self._observer = observer or Observer()
        self._arriving: list[str] = []  # the owner of each kernel that is being made
        self._naming: set[tuple[str, str]] = set()  # each owner and alias that is being given or taken
        self._templates: dict[tuple[str, str], Template] = {}  # one object, however many kernels share it
        self._reaper = aio.repeat(self._reap, "remove kernels that have expired")
        self._closing = False
        self._changes = aio.Notifier()

    @property
    def is_empty(self) -> bool:
        return not self.kernels and not self._arriving

    async def find_or_create(
        self, owner: str, image: str, wanted: NewKernel, settings: Settings | None = None
    ) -> tuple[ManagedKernel, bool]:
        """The owner's kernel with the wanted alias, or else a new one; and whether it is new."""
        async with self._holding(owner, wanted.alias):
            if found := self.kernels.named(owner, wanted.alias):
                return found, False
            return await self.create(owner, image, wanted, settings), True

    async def create(
        self, owner: str, image: str, wanted: NewKernel, settings: Settings | None = None
    ) -> ManagedKernel:
        """Start a kernel. `settings` choose its backend, size, policy and `pip_allow`, not the host's."""
        settings = settings or self.settings
        settings = settings if wanted.start_from else sizes.grant(settings, image, wanted)
        granted, doors = policy.grant(settings, wanted), wanted.doors
        self._egress.check_doors(doors)
        share_with = subscribers.id_for(wanted.share_with).decode() if wanted.share_with else None
        with self._place_for(owner):
            choice = await self.data.choose(owner, wanted)
            if choice.state:
                template = self.data.template_of(choice.state, settings, wanted, image)
            else:  # if our caller gives up on a build, the next one should not have to begin it again
                template = await asyncio.shield(aio.spawn(self._prepare(settings, image), logged=False))
            is_plain = not (choice.state or choice.datasets)  # as a spare is
            # An owner who is at a limit may be refused, and must not use up a spare for that.
            may_claim = is_plain and not await self.admission.is_at_limit(Reservation.of_vm(owner, template))
            spare = self.pool.claim(template) if may_claim else None
            self._observer.on_create(was_spare=bool(spare))
            async with self._joining(spare or self._new_kernel(template)) as managed:
                managed.assign(owner, granted, wanted.env or {}, share_with, auto_restart=wanted.auto_restart)
                managed.record.alias, managed.record.labels = wanted.alias, dict(wanted.labels)
                managed.record.keep_home = wanted.keep_home
                managed.assign_doors(doors)
                self._allow_pip(managed, settings.pip_allow)
                async with self.data.starting(managed, choice) as state:
                    await managed.kernel.start(state)
                await managed.save(with_files=bool(state))
        if is_plain:
            self.pool.expect_more(template)
        return managed

    async def fork(self, parent: ManagedKernel, options: NewFork) -> ManagedKernel:
        """Copy a kernel, with its owner, labels, doors, datasets and, but for `options`, policy."""
        owner, granted = parent.record.owner, policy.grant(self.settings, options, parent.record.policy)
        renewal: Renewal = "all but random state" if options.keep_random_state else "all"
        with self._place_for(owner):
            async with self._joining(self._new_kernel(parent.kernel.template)) as child:
                child.assign(owner, granted, parent.kernel.env)
                child.record.parent, child.record.labels = parent.record.id, dict(parent.record.labels)
                child.record.start_from = parent.record.start_from
                child.record.keep_home = parent.record.keep_home
                self._allow_pip(child, parent.pip.allowed)
                await child.assign_datasets(parent.record.datasets)
                async with self.admission.copying(child):
                    snapshot = await parent.kernel.copy_to(child.kernel.folder, child.kernel.key, renewal)
                    if child.kernel.template.id != parent.kernel.template.id:
                        raise Unavailable("the kernel was restarted or rolled back meanwhile; fork it again")
                    child.assign_doors(parent.keeper.doors)
                    child.record.snapshot = snapshot
                    child.kernel.load(snapshot, memory_lost=parent.kernel.memory_lost)
                await child.kernel.resume()
                await child.save(with_files=True)
        return child

    async def update(self, managed: ManagedKernel, changes: KernelUpdate) -> None:
        record = managed.record

        async def step() -> None:
            async with managed.updating:
                alias = record.alias if changes.alias is msgspec.UNSET else changes.alias
                labels = record.labels if changes.labels is None else changes.labels
                granted = policy.grant(self.settings, changes, record.policy)
                doors = changes.doors(managed.keeper.doors)
                self._egress.check_doors(doors, but_for=managed.keeper.doors)
                # The old name too: if the save fails, it comes back.
                async with self._holding(record.owner, record.alias, alias):
                    self._require_free(record.owner, alias, but_for=managed)
                    before = record.alias
                    try:
                        await managed.update(alias, labels, granted, doors)
                    finally:
                        self.kernels.note_alias(managed, before)

        self._require_open()
        await aio.uninterrupted(step())

    async def restart(self, managed: ManagedKernel) -> None:
        await managed.kernel.restart()

    async def remove(self, managed: ManagedKernel) -> None:
        self._require_open()
        if self.kernels.discard(managed):
            await managed.kernel.remove()

    async def close(self) -> None:
        """Suspend every kernel, for the next process to find. Raises if any has lost its memory instead."""

        async def release(managed: ManagedKernel) -> str | None:
            async with self.suspending:
                return await managed.release()

        self._closing = True
        self._reaper.cancel()
        await asyncio.wait([self._reaper])
        await self.pool.close()
        await self._changes.until(lambda: not self._arriving)
        self.data.close()
        losses = list(filter(None, await asyncio.gather(*map(release, self.kernels.values()))))
        if losses:
            raise HostError(
                f"{len(losses)} of {len(self.kernels)} kernels could not be suspended, and have lost "
                f"their memory. The first: {losses[0]}"
            )

    def _require_open(self) -> None:
        if self._closing:
            raise Unavailable("the gateway is stopping")

    def _require_free(self, owner: str, alias: str | None, but_for: ManagedKernel | None = None) -> None:
        if (other := self.kernels.named(owner, alias)) and other is not but_for:
            raise Conflict(f"kernel {other.record.id} is already named {alias!r}; rename or stop it first")

    @contextlib.asynccontextmanager
    async def _holding(self, owner: str, *aliases: str | None) -> AsyncIterator[None]:
        """Keep everyone else from giving or taking these names."""
        names = {(owner, alias) for alias in aliases if alias}
        while names & self._naming:
            await self._changes.until(lambda: not names & self._naming)
        self._naming |= names
        try:
            yield
        finally:
            self._naming -= names
            self._changes.notify()

    @contextlib.contextmanager
    def _place_for(self, owner: str) -> Iterator[None]:
        """Count one more kernel against the limits, while the block makes it."""
        self._require_open()
        owners_count = self.kernels.count(owner) + self._arriving.count(owner)
        check_counts(self.settings, owners_count, len(self.kernels) + len(self._arriving))
        self._arriving.append(owner)
        try:
            with on_host("make the kernel"):
                yield
        finally:
            self._arriving.remove(owner)
            self._changes.notify()

    @contextlib.asynccontextmanager
    async def _joining(self, managed: ManagedKernel) -> AsyncIterator[ManagedKernel]:
        """Add a new kernel if the block succeeds, and remove it if the block fails."""
        try:
            yield managed
        except BaseException:
            await managed.kernel.remove()
            raise
        self._add(managed)

    def _new_catalog(self) -> Catalog:
        return Catalog(self.settings)

    def _new_admission(self, catalog: Catalog) -> Admission:
        return Admission(self.settings, self.kernels.values(), catalog)

    def _new_kernel(self, template: Template) -> ManagedKernel:
        self._store.pin(template.paths)
        record = Record(str(uuid.uuid4()), "", template.name, template.id, time.time(), Policy())
        self._store.make_folder(record.id)
        return self._manage(record, template, DataKey(record.id), {})

    def _manage(
        self, record: Record, template: Template, key: DataKey, env: Mapping[str, str]
    ) -> ManagedKernel:
        shared = self._store, self.data.catalog, self.admission, self._observer, self._egress
        managed = self._kernel_class(record, template, key, env, *shared, Limits(self._connections))
        managed.pip.allowed = record.pip_allow if self._is_daemon else self.settings.pip_allow
        managed.pip.install_command = self._install_command()
        return managed

    @property
    def _is_gateway(self) -> bool:
        """Whether it has an operator, whose word binds the owners of its kernels."""
        return False

    @property
    def _is_daemon(self) -> bool:
        """Whether these are a `home`'s named kernels, each of whose makers was its operator."""
        return self._store.folder.parent == self.settings.named_folder

    def _allow_pip(self, managed: ManagedKernel, allowed: Sequence[str]) -> None:
        managed.pip.allowed = allowed
        if self._is_daemon:
            managed.record.pip_allow = list(allowed)

    def _install_command(self) -> list[str]:
        return []  # no other process can reach these kernels

    def _add(self, managed: ManagedKernel) -> None:
        self.kernels.add(managed)
        managed.on_new_expiry = self.kernels.note_expiry
        aio.spawn(managed.restart_after_crashes())
        self.admission.changes.notify()

    async def _prepare(self, settings: Settings, image: str, progress: Progress = log.info) -> Template:
        with on_host(f"read the image {image!r}"):
            template = await prepare(dataclasses.replace(settings, image=image), progress)
        return self._templates.setdefault((image, template.id), template)

    async def _reap(self) -> None:
        kernels, due = self.kernels, self.kernels.next_expiry
        # The wall clock can jump, so look at it at least once a minute.
        await kernels.changes.until(lambda: kernels.next_expiry < due, min(due - time.time(), 60))
        if kernels.next_expiry <= time.time():
            managed = kernels.first_to_expire()
            kernels.note_expiry(managed)  # it may have been woken since
            if managed.expiry <= time.time():
                self._observer.on_expiry(managed.record)
                await self.remove(managed)
