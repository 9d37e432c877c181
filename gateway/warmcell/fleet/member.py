"""A kernel in a fleet, with its record."""

import asyncio
import contextlib
import logging
import time

from warmcell.errors import WarmcellError
from warmcell.fleet.metrics import Metrics
from warmcell.fleet.room import Room
from warmcell.fleet.store import Record, Store
from warmcell.image.template import Template
from warmcell.kernel.keeper import Keeper
from warmcell.kernel.kernel import Kernel
from warmcell.kernel.lifecycle import State
from warmcell.machine import sparse

log = logging.getLogger(__name__)

MAX_CRASHES = 5  # in a row, each within STABLE_AFTER seconds of a start, before a kernel is left dead
STABLE_AFTER = 10.0


class Member(Keeper):
    def __init__(
        self, record: Record, template: Template, store: Store, room: Room, metrics: Metrics
    ) -> None:
        self.record = record
        self.room = room
        self.latency: dict[str, float] = {}  # of the last step of each kind
        self.is_spare = False
        self.restarts = True
        self.checkpointing = asyncio.Lock()
        self.kernel = Kernel(
            template,
            idle_suspend=record.policy.idle_suspend,
            env=store.unseal(record),
            id=record.id,
            folder=store.folder_of(record.id),
            keeper=self,
        )
        self.kernel.share_with = record.share_with
        self._store = store
        self._metrics = metrics
        self._resting_bytes: int | None = None
        self._slept_since: float | None = None

    @property
    def resting_bytes(self) -> int:
        """Its disks and snapshot. They are measured once while it has no VM."""
        if self._resting_bytes is None or self in self.room.occupants:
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
        await self.room.admit(self)
        if self.record.asleep_since and not self.record.memento and not self.kernel.stopped:
            # With a snapshot, its going says that the kernel woke. Without one, only the record can.
            self.record.asleep_since = None
            with contextlib.suppress(WarmcellError):
                await self.save()
        self._slept_since, self.record.asleep_since = self.record.asleep_since, None

    def release(self) -> None:
        # A resume that has failed leaves the snapshot, and must not start `suspended_ttl` again.
        still_asleep = self._slept_since if self.kernel.life.memento else None
        self.record.asleep_since = self.record.asleep_since or still_asleep or time.time()
        self._resting_bytes = None
        self.room.release(self)

    async def keep(self) -> None:
        record = self.record
        record.template, record.memory_lost = self.kernel.template.id, self.kernel.memory_lost
        record.memento, record.asleep_since = self.kernel.life.memento, time.time()
        try:
            await self._store.save(record, after=self.kernel.folder)
        except WarmcellError:
            record.memento = record.asleep_since = None
            raise

    def observe(self, step: str, seconds: float) -> None:
        self.latency[step] = round(seconds, 4)
        self._metrics.seconds[step].observe(seconds)
        self._slept_since = None  # it is awake

    def charge(self, cpu_seconds: float) -> None:
        self.record.cpu_seconds += cpu_seconds

    async def save(self) -> None:
        if not self.kernel.stopped:
            await self._store.save(self.record)

    async def restart_after_crashes(self) -> None:
        kernel, crashes = self.kernel, 0
        while True:
            started, self.restarts = time.monotonic(), True
            await kernel.changes.until(lambda: kernel.state is State.DEAD or kernel.retired)
            if kernel.stopped or kernel.retired:
                return
            crashes = crashes + 1 if time.monotonic() - started < STABLE_AFTER else 1
            if crashes <= MAX_CRASHES:
                kernel.say(kernel.life.voice.status("restarting"))
                with contextlib.suppress(WarmcellError):  # it is still dead, which counts as a crash
                    await kernel.restart(if_dead=True)
            else:
                self.restarts = False
                kernel.changes.notify()
                log.warning("kernel %s keeps dying, and is left dead: %s", kernel.id, kernel.cause_of_death)
                kernel.say(kernel.life.voice.status("dead"))
                await kernel.changes.until(
                    lambda: kernel.state is not State.DEAD or kernel.stopped or kernel.retired
                )
                crashes = 0
