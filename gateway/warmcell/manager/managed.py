"""A kernel on a host, with its record, its clients and its restarts."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from warmcell import models
from warmcell._util import aio
from warmcell.bundle import layout, unread
from warmcell.bundle.keys import DataKey
from warmcell.bundle.layout import SnapshotInfo
from warmcell.bundle.records import Policy, Record
from warmcell.catalog import datasets
from warmcell.catalog.catalog import Catalog
from warmcell.doors.connection import Connection
from warmcell.doors.keeper import Keeper
from warmcell.doors.limits import Limits
from warmcell.doors.policy import EgressPolicy
from warmcell.errors import HostError, IntegrityError, LimitExceeded, Unavailable, WarmcellError
from warmcell.image.template import Template
from warmcell.kernel.kernel import Kernel
from warmcell.kernel.lifecycle import State
from warmcell.kernel.supervisor import Supervisor
from warmcell.link.link import Link
from warmcell.link.stream import Stream
from warmcell.manager.admission import Admission
from warmcell.manager.connections import Connections
from warmcell.manager.housekeeping import Housekeeping
from warmcell.manager.observer import Observer
from warmcell.manager.pip_requests import PipRequests
from warmcell.manager.store import Store
from warmcell.protocol.doors import Doors
from warmcell.protocol.message import timestamp
from warmcell_guest.shared.wire import Capability

log = logging.getLogger(__name__)

MAX_CRASHES = 5  # in a row, each within STABLE_AFTER seconds of a start, before a kernel is left dead
STABLE_AFTER = 10.0


class ManagedKernel(Supervisor):
    """Supervises one Kernel for a host, and keeps its record true."""

    def __init__(
        self,
        record: Record,
        template: Template,
        key: DataKey,
        env: Mapping[str, str],
        store: Store,
        catalog: Catalog,
        admission: Admission,
        observer: Observer,
        egress: EgressPolicy,
        limits: Limits,
    ) -> None:
        self.record = record
        self.admission = admission
        self.latency: dict[str, float] = {}  # of the last step of each kind
        self.restarts = record.auto_restart
        self.checkpointing, self.updating = asyncio.Lock(), asyncio.Lock()
        self.rewriting: asyncio.Task[None] | None = None  # its manifest, which a failed save may have changed
        self.on_new_expiry: Callable[[ManagedKernel], None] = lambda _: None
        folder = store.folder_of(record.id)
        self.kernel = Kernel(
            template, env=env, share_with=record.share_with, key=key, folder=folder, supervisor=self
        )
        self.connections = Connections(self.kernel)
        self.pip = PipRequests(self.kernel, record, observer)
        self.keeper = Keeper(self.kernel, lambda: record.owner, egress, limits, self._on_connection)
        self._housekeeping = Housekeeping(self.kernel)
        self._store = store
        self._catalog = catalog
        self._observer = observer
        self._resting_bytes: int | None = None
        self._slept_since: float | None = None  # while a resume is under way
        if record.template == template.id:
            self._note_template()

    @property
    def resting_bytes(self) -> int:
        """The size of its disks and snapshot. While it has no VM, they are measured once."""
        if self._resting_bytes is None or self in self.admission.reservations:
            self._resting_bytes = layout.own_bytes(self.kernel.folder)
        return self._resting_bytes

    @property
    def checkpoint_bytes(self) -> int:
        return sum(checkpoint.stored_bytes for checkpoint in self.record.checkpoints.values())

    @property
    def bases(self) -> dict[str, int]:
        """The size of each base snapshot that it or a checkpoint holds, by id. Other kernels may too."""
        held = filter(None, (checkpoint.snapshot.base for checkpoint in self.record.checkpoints.values()))
        return self.kernel.bases | {base.id: base.size for base in held}

    @property
    def stored_bytes(self) -> int:
        return self.resting_bytes + self.checkpoint_bytes

    @property
    def cursor(self) -> str:
        return models.cursor(timestamp(self.record.created), self.record.id)

    @property
    def expiry(self) -> float:
        return self.record.policy.expiry(self.record.created, self.record.asleep_since)

    def assign(
        self,
        owner: str,
        policy: Policy,
        env: Mapping[str, str],
        share_with: str | None = None,
        *,
        auto_restart: bool = True,
    ) -> None:
        """Give a new kernel, or a spare, to its owner."""
        record = self.record
        record.owner, record.policy, record.created = owner, policy, time.time()
        record.share_with, record.auto_restart = share_with, auto_restart
        self.restarts = auto_restart
        self.kernel.assign(env, share_with)
        self._store.seal(record, self.kernel.key, dict(env))

    def assign_doors(self, doors: Doors) -> None:
        """Before it starts."""
        self._store.seal_doors(self.record, self.kernel.key, doors)
        self.keeper.replace(doors)

    async def assign_datasets(self, ids: Mapping[str, str]) -> None:
        """Before it starts. It keeps these versions for as long as it lives."""
        if ids:
            self.record.datasets = dict(ids)
            await aio.in_thread(self._catalog.hold, ids.values(), self.kernel.folder)

    async def update(self, alias: str | None, labels: dict[str, str], policy: Policy, doors: Doors) -> None:
        """Change its record, or else change nothing. Only a door that is new to its guest wakes it."""
        record = self.record
        if self.keeper.needs_showing(doors) and self.kernel.state is not State.DEAD:
            async with self.kernel.awake() as link:
                await self.keeper.show(link, doors)
        before = record.alias, record.labels, record.policy, record.doors
        record.alias, record.labels, record.policy = alias, labels, policy
        self._store.seal_doors(record, self.kernel.key, doors)
        try:
            await self.save()
            self.keeper.replace(doors)
        except WarmcellError:
            record.alias, record.labels, record.policy, record.doors = before
            await self.undo_failed_save()
            raise
        finally:
            self._housekeeping.follow(self.kernel.state, record.policy.idle_suspend)
            self.on_new_expiry(self)

    async def release(self) -> str | None:
        """Leave the kernel on disk, and note who was waiting for it. If it loses its memory, say why."""
        self.record.interrupted = False
        self.record.listeners = self.connections.sessions
        loss = await self.kernel.release()
        if loss:
            log.error("kernel %s loses its memory: %s", self.record.id, loss)
        if inboxes := self.connections.take_unread():
            with self._only_logging("keep"):
                await aio.in_thread(unread.write, self.kernel.folder, self.kernel.key, inboxes)
        return loss

    async def expect_clients(self, sessions: list[str]) -> None:
        """Keep output for these sessions, and for those that a `release` left some for."""
        inboxes = {}
        if (self.kernel.folder / unread.NAME).exists():
            with self._only_logging("read"):
                inboxes = await aio.in_thread(unread.take, self.kernel.folder, self.kernel.key)
        self.connections.expect(sessions, inboxes)

    async def save(self, *, with_files: bool = False) -> None:
        if self.kernel.state is State.RELEASED:
            self.kernel.require_present()
        if self.kernel.state is not State.REMOVED:
            await self._write(with_files=with_files)

    async def try_to_save(self) -> bool:
        with contextlib.suppress(WarmcellError):
            await self.save()
            return True
        return False

    async def undo_failed_save(self) -> None:
        """Write the record again, once it has been put back. A save that failed may have landed even so."""

        async def retry() -> None:
            while self.kernel.state is not State.RELEASED and not await self.try_to_save():
                await asyncio.sleep(aio.RETRY_DELAY)
            self.rewriting = None

        if not await self.try_to_save() and not self.rewriting:
            self.rewriting = aio.spawn(retry())

    # As the kernel's Supervisor

    async def admit(self) -> None:
        await self.admission.admit(self)
        if self.record.asleep_since and not self.record.snapshot:
            # A resume withdraws the snapshot, which shows a later process that the kernel woke.
            # With no snapshot, only the manifest can show that.
            self.record.asleep_since = None
            await self.try_to_save()
        self._slept_since, self.record.asleep_since = self.record.asleep_since, None

    def dismiss(self) -> None:
        # A resume that has failed leaves the snapshot, and must not start `suspended_ttl` again.
        still_asleep = self._slept_since if self.kernel.suspended_bytes else None
        self.record.asleep_since = self.record.asleep_since or still_asleep or time.time()
        self._resting_bytes = None
        self.admission.dismiss(self)
        self.on_new_expiry(self)

    def on_move(self, state: State) -> None:
        if state is State.RUNNING:
            self._slept_since = None
        self._housekeeping.follow(state, self.record.policy.idle_suspend)

    def on_stream(self, stream: Stream) -> None:
        if not self.keeper.take(stream):
            self.pip.serve(stream)

    def keeps_home(self) -> bool:
        return self.record.keep_home

    async def datasets(self, template: Template) -> dict[str, Path]:
        return {
            name: await datasets.path(self._catalog, template.home, id, name, template.backend.dataset_format)
            for name, id in self.record.datasets.items()
        }

    async def open_doors(self, link: Link) -> None:
        # After a rollback, its agent may be from before doors.
        if link.supports(Capability.DOORS):
            await self.keeper.show(link, self.keeper.doors)

    def on_interruption(self) -> None:
        self.record.interrupted = True

    def turn_to_start(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self.admission.starts.turn(self.record.owner)

    async def keep(self, snapshot: SnapshotInfo) -> None:
        record, is_rollback = self.record, bool(snapshot.staged_in)
        before = record.template, record.memory_lost, record.snapshot, record.asleep_since
        self._note_template()
        record.template = snapshot.template  # a rollback's may be an earlier one
        record.memory_lost = self.kernel.memory_lost and not is_rollback
        record.snapshot, record.asleep_since = snapshot, time.time()
        was_restarted, record.restarted = record.restarted, self.kernel.restarted and not is_rollback
        try:
            await self._write(with_files=not is_rollback)
        except WarmcellError:
            record.template, record.memory_lost, record.snapshot, record.asleep_since = before
            record.restarted = was_restarted
            await self.undo_failed_save()
            raise

    async def keep_template(self, template: Template) -> bool:
        """A newer agent may write a disk that the old one cannot read, so the record must say so first."""
        before, self.record.template = self.record.template, template.id
        if await self.try_to_save():
            return True
        self.record.template = before
        await self.undo_failed_save()
        return False

    async def remove(self, folder: Path) -> None:
        await self._store.delete(self.record.id)
        if self.record.datasets or self.record.start_from:
            await aio.in_thread(self._catalog.sweep)

    def observe(self, step: str, seconds: float) -> None:
        self.latency[step] = round(seconds, 4)
        self._observer.on_step(step, seconds)

    def charge(self, cpu_seconds: float) -> None:
        self.record.cpu_seconds += cpu_seconds

    # After a crash

    async def restart_after_crashes(self) -> None:
        """Tell the clients of each death, and restart the kernel if its record says to."""
        kernel, crashes = self.kernel, 0
        while True:
            started, self.restarts = time.monotonic(), self.record.auto_restart
            await kernel.changes.until(lambda: kernel.state is State.DEAD or kernel.state.is_final)
            if kernel.state.is_final:
                return
            crashes = crashes + 1 if time.monotonic() - started < STABLE_AFTER else 1
            if self.restarts and crashes <= MAX_CRASHES:
                kernel.deliver(kernel.messages.status("restarting"))
                await self._restart()
                continue
            if self.restarts:
                log.warning("kernel %s keeps dying, and is left dead: %s", kernel.id, kernel.cause_of_death)
            kernel.deliver(kernel.messages.dead(kernel.exit_code))
            await self._stay_dead()
            crashes = 0

    async def _restart(self) -> None:
        """Restart, and keep trying if the host is what fails. If the guest is, that is another crash."""
        delay = aio.RETRY_DELAY
        while True:
            try:
                await self.kernel.restart(if_dead=True)
                return
            except (HostError, LimitExceeded, Unavailable) as error:
                log.warning("kernel %s cannot be restarted yet: %s", self.kernel.id, error)
            except Exception as error:
                is_bug = not isinstance(error, WarmcellError)
                log.warning("kernel %s could not be restarted: %s", self.kernel.id, error, exc_info=is_bug)
                return
            if await self._stay_dead(delay):
                return
            delay = min(2 * delay, aio.MAX_RETRY_DELAY)

    async def _stay_dead(self, timeout: float | None = None) -> bool:
        """Let callers find the kernel dead, and say whether someone has restarted or ended it meanwhile."""
        self.restarts = False
        self.kernel.changes.notify()
        return await self.kernel.changes.until(lambda: self.kernel.state is not State.DEAD, timeout)

    async def _write(self, *, with_files: bool) -> None:
        await self._store.save(self.record, with_files=with_files)

    @contextlib.contextmanager
    def _only_logging(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (OSError, IntegrityError) as error:
            log.warning("cannot %s the unread output of kernel %s: %s", verb, self.record.id, error)

    def _on_connection(self, connection: Connection) -> None:
        self._observer.on_connection(self.record, connection)

    def _note_template(self) -> None:
        template, record = self.kernel.template, self.record
        record.template, record.backend = template.id, template.backend.name
        record.size = dataclasses.asdict(template.size)
