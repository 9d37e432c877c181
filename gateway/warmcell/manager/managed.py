"""A kernel in a fleet, with its record."""

import asyncio
import contextlib
import logging
import time
from pathlib import Path

from warmcell._util import aio, sparse
from warmcell.bundle.layout import SnapshotInfo
from warmcell.bundle.records import Record
from warmcell.errors import HostError, LimitExceeded, Unavailable, WarmcellError
from warmcell.image.template import Template
from warmcell.kernel.kernel import Kernel
from warmcell.kernel.lifecycle import State
from warmcell.kernel.supervisor import Supervisor
from warmcell.manager.admission import Admission
from warmcell.manager.metrics import Metrics
from warmcell.manager.store import Store

log = logging.getLogger(__name__)

MAX_CRASHES = 5  # in a row, each within STABLE_AFTER seconds of a start, before a kernel is left dead
STABLE_AFTER = 10.0


class ManagedKernel(Supervisor):
    def __init__(
        self, record: Record, template: Template, store: Store, admission: Admission, metrics: Metrics
    ) -> None:
        self.record = record
        self.admission = admission
        self.latency: dict[str, float] = {}  # of the last step of each kind
        self.is_spare = False
        self.restarts = True
        self.checkpointing = asyncio.Lock()
        self.rewriting: asyncio.Task[None] | None = None  # its manifest, which a failed save may have changed
        self.kernel = Kernel(
            template,
            idle_suspend=record.policy.idle_suspend,
            env=store.unseal(record),
            id=record.id,
            folder=store.folder_of(record.id),
            supervisor=self,
        )
        self.kernel.share_with = record.share_with
        self._store = store
        self._metrics = metrics
        self._resting_bytes: int | None = None
        self._slept_since: float | None = None

    @property
    def resting_bytes(self) -> int:
        """Its disks and snapshot. They are measured once while it has no VM."""
        if self._resting_bytes is None or self in self.admission.reservations:
            self._resting_bytes = sparse.stored_bytes(self.kernel.folder, deep=False)
        return self._resting_bytes

    @property
    def checkpoint_bytes(self) -> int:
        return sum(checkpoint.stored_bytes for checkpoint in self.record.checkpoints.values())

    @property
    def stored_bytes(self) -> int:
        return self.resting_bytes + self.checkpoint_bytes

    @property
    def expiry(self) -> float:
        return self.record.policy.expiry(self.record.created, self.record.asleep_since)

    async def admit(self) -> None:
        await self.admission.admit(self)
        if self.record.asleep_since and not self.record.snapshot and not self.kernel.removed:
            # With a snapshot, its going says that the kernel woke. Without one, only the record can.
            self.record.asleep_since = None
            await self._try_to_save()
        self._slept_since, self.record.asleep_since = self.record.asleep_since, None

    def dismiss(self) -> None:
        # A resume that has failed leaves the snapshot, and must not start `suspended_ttl` again.
        still_asleep = self._slept_since if self.kernel.process.snapshot else None
        self.record.asleep_since = self.record.asleep_since or still_asleep or time.time()
        self._resting_bytes = None
        self.admission.dismiss(self)

    def turn_to_start(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self.admission.starts.turn(self.record.owner)

    async def keep(self, snapshot: SnapshotInfo) -> None:
        record, is_rollback = self.record, bool(snapshot.staged_in)
        before = record.template, record.memory_lost, record.snapshot, record.asleep_since
        record.template = self.kernel.template.id
        record.memory_lost = self.kernel.memory_lost and not is_rollback
        record.snapshot, record.asleep_since = snapshot, time.time()
        try:
            await self._store.save(record, with_files=not is_rollback)
        except WarmcellError:
            record.template, record.memory_lost, record.snapshot, record.asleep_since = before
            await self.take_back()
            raise

    async def remove(self, folder: Path) -> None:
        await self._store.delete(self.record.id)

    def observe(self, step: str, seconds: float) -> None:
        self.latency[step] = round(seconds, 4)
        self._metrics.seconds[step].observe(seconds)
        self._slept_since = None  # it is awake

    def charge(self, cpu_seconds: float) -> None:
        self.record.cpu_seconds += cpu_seconds

    async def save(self, *, with_files: bool = False) -> None:
        if not self.kernel.removed:
            await self._store.save(self.record, with_files=with_files)

    async def take_back(self) -> None:
        """Call when a save has failed and the record has been put back. The save may have landed even so."""
        if not await self._try_to_save() and not self.rewriting:
            self.rewriting = aio.spawn(self._save_until_it_lands())

    async def _try_to_save(self) -> bool:
        with contextlib.suppress(WarmcellError):
            await self.save()
            return True
        return False

    async def _save_until_it_lands(self) -> None:
        while not self.kernel.released and not await self._try_to_save():
            await asyncio.sleep(aio.RETRY_DELAY)
        self.rewriting = None

    async def restart_after_crashes(self) -> None:
        kernel, crashes = self.kernel, 0
        while True:
            started, self.restarts = time.monotonic(), True
            await kernel.changes.until(lambda: kernel.state is State.DEAD or kernel.released)
            if kernel.removed or kernel.released:
                return
            crashes = crashes + 1 if time.monotonic() - started < STABLE_AFTER else 1
            if crashes <= MAX_CRASHES:
                kernel.deliver(kernel.process.messages.status("restarting"))
                await self._restart()
            else:
                log.warning("kernel %s keeps dying, and is left dead: %s", kernel.id, kernel.cause_of_death)
                kernel.deliver(kernel.process.messages.status("dead"))
                await self._stay_dead()
                crashes = 0

    async def _restart(self) -> None:
        """If the host is what fails, keep trying. If the guest is, it is still dead: that is a crash."""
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
        """InFlight are told so meanwhile. Says whether someone has restarted or ended the kernel."""
        kernel = self.kernel
        self.restarts = False
        kernel.changes.notify()
        return await kernel.changes.until(
            lambda: kernel.state is not State.DEAD or kernel.removed or kernel.released, timeout
        )
