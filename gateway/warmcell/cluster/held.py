"""A kernel that this worker holds. Each of its steps is in the cluster's records before it counts."""

import asyncio
import contextlib
import dataclasses
import functools
import shutil
import time
from pathlib import Path
from typing import Any

from warmcell._util import aio, scratch
from warmcell._util.units import MIB
from warmcell.bundle.layout import SnapshotInfo, Stamp
from warmcell.cluster import keyring, placements
from warmcell.cluster.lease import Lease
from warmcell.cluster.placements import Claim
from warmcell.cluster.postgres import ask
from warmcell.cluster.publisher import Copy, Publisher, Shared, Unconfirmed
from warmcell.cluster.quotas import Quotas
from warmcell.errors import Unavailable, WarmcellError, on_host
from warmcell.kernel import backup
from warmcell.kernel.lifecycle import State
from warmcell.manager.admission import Reservation, check_counts
from warmcell.manager.managed import ManagedKernel
from warmcell.protocol.message import timestamp
from warmcell.settings import Settings
from warmcell.storage.schema import Run

LINGER = 2.0  # seconds that a sleeping kernel is held after its last request
USAGE_INTERVAL = 30.0  # seconds. If only its usage has changed, a row is written this often
BACKUP_RETRY = 30.0


@dataclasses.dataclass(frozen=True)
class Holder:
    """What a worker gives each of its kernels."""

    settings: Settings
    lease: Lease
    shared: Shared
    copying: asyncio.Semaphore  # for a copy of a disk, which takes room until it has been uploaded


class HeldKernel(ManagedKernel):
    admission: Quotas

    def __init__(self, holder: Holder, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.publisher = Publisher(self, holder.shared)
        self.requests = 0  # that are under way
        self._holder = holder
        self._used_at = self._shown_at = self._backup_at = time.monotonic()
        self._shown: object = None  # how it looked when its row was last refreshed
        self._stamp: Stamp | None = None  # of the disks that were last copied
        self._is_leaving = False

    @property
    def can_leave(self) -> bool:
        """Whether it sleeps, and nobody would notice if no worker held it."""
        is_wanted = self.requests or self.connections.connected or time.monotonic() - self._used_at < LINGER
        return self.kernel.state is State.SUSPENDED and not (is_wanted or self.kernel.in_use)

    def pin(self) -> contextlib.ExitStack:
        """Keep it on this worker until what is returned is closed."""

        def unpin() -> None:
            self.requests -= 1
            self._used_at = time.monotonic()
            self.admission.changes.notify()

        self.requests += 1
        (pin := contextlib.ExitStack()).callback(unpin)
        return pin

    async def publish(self, **options: Any) -> None:
        await self._holder.lease.unless_lost(functools.partial(self.publisher.publish, **options))

    async def refresh(self) -> None:
        """Write its row, if a poll would be told anything out of date."""
        kernel, looks = self.kernel, self._looks()
        is_aged = kernel.state is State.RUNNING and time.monotonic() - self._shown_at > USAGE_INTERVAL
        if (looks != self._shown or is_aged) and not kernel.state.is_final:
            await self.publish()
            self._shown, self._shown_at = looks, time.monotonic()

    async def back_up_if_due(self) -> None:
        if time.monotonic() > self._backup_at and self.kernel.state is State.RUNNING:
            self._backup_at = time.monotonic() + min(self._holder.settings.upload_interval, BACKUP_RETRY)
            await self._back_up()

    async def release(self) -> str | None:
        """To this worker's disk alone, since it must work with no database and no bucket."""
        was_interrupted, self._is_leaving = self.record.interrupted, True
        loss = await super().release()
        self.dismiss()  # even if it could not be suspended, its disk is now at rest
        self.record.interrupted |= was_interrupted
        return loss

    # As the kernel's Supervisor

    def require_authority(self) -> None:
        self._holder.lease.require()

    async def admit(self) -> None:
        self.require_authority()
        await super().admit()
        wanted, before = Reservation.of_vm(self.record.owner, self.kernel.template), self.publisher.vm
        if not wanted.owner or wanted == before:  # a spare, or a restart
            return
        try:
            await self.admission.making_room(wanted.owner, functools.partial(self._reserve, wanted))
        except BaseException:
            if not before:
                self.dismiss()
            raise
        self._backup_at = time.monotonic() + self._holder.settings.upload_interval

    def dismiss(self) -> None:
        self.publisher.vm = self._shown = self._stamp = None
        self._used_at = time.monotonic()
        super().dismiss()

    def explain_loss(self) -> str:
        files_from, self.record.files_from = self.record.files_from, None
        if files_from is None:
            return super().explain_loss()
        return (
            "The worker that ran this kernel was lost. Its variables are gone, and /workspace is as it "
            f"was at {timestamp(files_from)[:19]}Z; make any later changes again."
        )

    async def keep(self, snapshot: SnapshotInfo) -> None:
        if not self.kernel.memory_lost:
            self.record.files_from = None
        await super().keep(snapshot)

    async def delete_row(self) -> None:
        if claim := self.publisher.claim:
            if not await ask(self._holder.shared.placements.delete, claim.kernel, claim.worker, claim.epoch):
                raise Unavailable("this worker no longer holds the kernel; try again")
            self.publisher.claim = None

    async def remove(self, folder: Path) -> None:
        with contextlib.suppress(WarmcellError):  # it was never made, and its worker tidies up later
            await self.delete_row()
        await super().remove(folder)

    async def _write(self, *, with_files: bool) -> None:
        await super()._write(with_files=with_files)
        self.publisher.is_listed = True
        if not with_files:
            await self.publish()
        elif not self.record.asleep_since:  # it is new, and began with files
            await self._back_up()
        elif not self._is_leaving:
            # If the row may say that it sleeps, then it must. `refresh` tries again.
            with contextlib.suppress(Unconfirmed):
                await self.publish()

    async def _reserve(self, vm: Reservation) -> None:
        """Take room in its owner's quota. With that, its row says that the stored snapshot is spent."""
        settings, publisher, is_new = self._holder.settings, self.publisher, not self.publisher.claim
        claim = publisher.claim or Claim(self.record.id, self._holder.lease.id, 1, 0)
        growth = vm._replace(stored_mib=max(vm.stored_mib - (0 if is_new else self.resting_bytes / MIB), 0))

        def first(run: Run) -> None:
            self.admission.check(run, growth, claim.kernel)
            if is_new:
                check_counts(settings, *placements.count(run, vm.owner, +1))
                placements.insert(
                    run, claim, vm.owner, self.cursor, keyring.wrap(settings.home, self.kernel.key)
                )

        publisher.claim = claim
        try:
            await self.publish(first=first, vm=vm)
        except BaseException:
            publisher.claim = None if is_new else publisher.claim
            raise

    async def _back_up(self) -> None:
        began, next_at = time.time(), time.monotonic() + self._holder.settings.upload_interval
        await backup.flush(self.kernel)  # before its turn, since a guest may be as slow as it likes
        async with self._holder.copying:
            with on_host("copy the kernel's files"):
                folder = scratch.new_folder(self._holder.settings.home)
            try:
                if stamp := await backup.copy_disk(self.kernel, folder, unless=self._stamp):
                    await self.publish(copy=Copy(None if stamp == self._stamp else folder, began))
                    self._stamp, self._backup_at = stamp, next_at
            finally:
                await aio.in_thread(shutil.rmtree, folder, True)

    def _looks(self) -> object:
        kernel = self.kernel
        busy = kernel.execution_state, kernel.last_seen, kernel.waiting_for, len(self.connections.connected)
        return kernel.state, kernel.memory_lost, *busy
