"""The limits on what kernels use, for each owner and in total.

A running VM counts with all that it may come to use: its memory, and on disk a full /workspace and a
snapshot that does not compress. So a limit holds whatever kernels do, and never stops a suspend.
The memory of a base snapshot, which VMs share, is not counted.
Room is made by suspending whichever kernel has been idle the longest.
"""

import asyncio
import collections
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from typing import TYPE_CHECKING, NamedTuple

from warmcell._util import aio
from warmcell._util.units import MIB
from warmcell.catalog.catalog import Catalog
from warmcell.errors import LimitExceeded, Unavailable, WarmcellError
from warmcell.image.template import Template
from warmcell.kernel.lifecycle import State
from warmcell.manager import housekeeping
from warmcell.manager.start_queue import StartQueue
from warmcell.protocol.callers import Use
from warmcell.protocol.workers import Occupancy
from warmcell.settings import Settings

if TYPE_CHECKING:
    from warmcell.manager.managed import ManagedKernel

TIMEOUT = 5.0  # seconds that a request waits while every kernel is busy

_EVICTION_TIMEOUT = 15.0  # then a guest that is slow to suspend is passed over
_CPU_SAMPLE_TIME = 0.15  # seconds of watching a kernel for work in the background


class Reservation(NamedTuple):
    """What a kernel may use. Each field but the first is limited by `max_FIELD` and `owner_max_FIELD`."""

    owner: str
    running: int = 0
    memory_mib: int = 0
    stored_mib: float = 0

    @classmethod
    def of_vm(cls, owner: str, template: Template) -> "Reservation":
        return cls(owner, 1, template.size.memory_mib, template.backend.most_stored_mib(template.size))


LIMITS = [f"{scope}max_{name}" for scope in ("", "owner_") for name in ("kernels", *Reservation._fields[1:])]


def check_counts(settings: Settings, owners_kernels: int, all_kernels: int) -> None:
    """Refuse a new kernel, if there is no place for one beside these."""
    for name, count in (("owner_max_kernels", owners_kernels), ("max_kernels", all_kernels)):
        if 0 < (limit := getattr(settings, name)) <= count:
            raise LimitExceeded(f"this would go past the `{name}` of {limit}; stop a kernel first", name)


def refusal(settings: Settings, limit: str) -> LimitExceeded:
    at_limit = f"`{limit}` of {getattr(settings, limit)}"
    fix = "stop a kernel, remove a saved state or a dataset" if "stored" in limit else "stop a kernel"
    return LimitExceeded(f"this would go past the {at_limit}; {fix}, or raise the limit", limit)


class Admission:
    def __init__(self, settings: Settings, kernels: Collection["ManagedKernel"], catalog: Catalog) -> None:
        self.reservations: dict[ManagedKernel, Reservation] = {}
        self.changes = aio.Notifier()
        self.waiting = 0
        self.starts = StartQueue(self._has_neighbours)
        self._settings = settings
        self._kernels = kernels
        self._catalog = catalog
        self._copies: list[Reservation] = []
        self._leaving: set[ManagedKernel] = set()

    @property
    def occupancy(self) -> Occupancy:
        vms, settings = [one for one in self.reservations.values() if one.owner], self._settings
        return Occupancy(
            running=len(vms),
            max_running=settings.max_running,
            memory_mib=sum(one.memory_mib for one in vms),
            max_memory_mib=settings.max_memory_mib,
        )

    def shortage(
        self, reservation: Reservation, managed: "ManagedKernel | None" = None, *, at_best: bool = False
    ) -> str | None:
        """The setting that `reservation` would exceed, in the place of what `managed` has now.

        With `at_best`, even if every kernel were suspended.
        """
        for prefix in ("owner_max_", "max_") if reservation.owner else ("max_",):
            for field in Reservation._fields[1:]:
                limit = getattr(self._settings, prefix + field)
                if limit and getattr(reservation, field):
                    held = self._held(managed, with_vms=not at_best, with_files=field == "stored_mib")
                    counted = (
                        other for other in held if prefix == "max_" or other.owner == reservation.owner
                    )
                    if sum(getattr(other, field) for other in (reservation, *counted)) > limit:
                        return prefix + field
        return None

    async def is_at_limit(self, reservation: Reservation) -> bool:
        """Whether its owner has no room for it."""
        return (self.shortage(reservation) or "").startswith("owner_")

    async def admit(self, managed: "ManagedKernel") -> None:
        reservation = Reservation.of_vm(managed.record.owner, managed.kernel.template)
        if self.reservations.get(managed) != reservation:  # a spare is admitted again for its owner
            await self._reserve(reservation, managed)
            self.reservations[managed] = reservation

    def dismiss(self, managed: "ManagedKernel") -> None:
        self.reservations.pop(managed, None)
        self.changes.notify()

    @contextlib.asynccontextmanager
    async def copying(self, managed: "ManagedKernel") -> AsyncIterator[None]:
        """Holds room for a copy of a kernel, until it is there to be measured."""
        whole = Reservation.of_vm(managed.record.owner, managed.kernel.template)
        async with self.storing(whole.owner) as reserve:
            await reserve(int(whole.stored_mib * MIB))
            yield

    @contextlib.asynccontextmanager
    async def storing(self, owner: str) -> AsyncIterator[Callable[[int], Awaitable[None]]]:
        """Until the block ends, holds room on disk for the most bytes that it has asked for."""
        held = Reservation(owner)

        async def reserve(total_bytes: int) -> None:
            nonlocal held
            if (more := total_bytes / MIB - held.stored_mib) > 0:
                await self._reserve(Reservation(owner, stored_mib=more), None)
                self._copies.remove(held)
                self._copies.append(held := Reservation(owner, stored_mib=total_bytes / MIB))

        self._copies.append(held)
        try:
            yield reserve
        finally:
            self._copies.remove(held)

    def shared_on_disk(self) -> Iterable[Reservation]:
        """Saved states, datasets and base snapshots. Each counts once, for the first owner that has it."""
        counted = set()
        for entry in self._catalog.all():
            counted.add(entry.state.base_id if entry.state else entry.id)
            yield Reservation(entry.owner, stored_mib=entry.stored_bytes / MIB)
        for managed in self._kernels:
            for id, size in managed.bases.items():
                if id not in counted:
                    counted.add(id)
                    yield Reservation(managed.record.owner, stored_mib=size / MIB)

    async def use_by_owner(self) -> dict[str, Use]:
        found = collections.defaultdict[str, Use](Use)
        for managed in self._kernels:
            found[managed.record.owner].kernels += 1
        for held in self._held(None, with_vms=True, with_files=True):
            found[held.owner].add(0, held.running, held.memory_mib, held.stored_mib)
        found.pop("", None)  # spares make way
        return found

    def _has_neighbours(self, owner: str) -> bool:
        return any(reservation.owner not in (owner, "") for reservation in self.reservations.values())

    def _held(
        self, but: "ManagedKernel | None", *, with_vms: bool, with_files: bool
    ) -> Iterable[Reservation]:
        vms = self.reservations if with_vms else {}
        yield from (reservation for managed, reservation in vms.items() if managed is not but)
        yield from self._copies
        yield from self.shared_on_disk() if with_files else ()
        for managed in self._kernels if with_files else ():
            own = 0 if managed is but or managed in vms else managed.resting_bytes
            yield Reservation(managed.record.owner, stored_mib=(own + managed.checkpoint_bytes) / MIB)

    async def _reserve(self, reservation: Reservation, managed: "ManagedKernel | None") -> None:
        """Suspend kernels until `reservation` fits, as it then does until the caller next awaits."""
        deadline = time.monotonic() + TIMEOUT
        self.waiting += 1
        try:
            while limit := self.shortage(reservation, managed):
                if hopeless := self.shortage(reservation, managed, at_best=True):
                    raise refusal(self._settings, hopeless)  # before anyone has been suspended for nothing
                is_own = limit.startswith("owner_")
                rivals = [
                    other
                    for other, held in self.reservations.items()
                    if not is_own or held.owner == reservation.owner
                ]
                eviction = aio.spawn(self.evict_one(rivals))
                await asyncio.wait([eviction], timeout=_EVICTION_TIMEOUT)
                if eviction.done() and eviction.result():
                    continue
                is_late = time.monotonic() > deadline
                if (is_own or "stored" in limit or not rivals) and (
                    is_late or self._leaving.isdisjoint(rivals)
                ):
                    raise refusal(self._settings, limit)
                if is_late:
                    at_limit = f"`{limit}` of {getattr(self._settings, limit)}"
                    raise Unavailable(
                        f"the gateway is at its {at_limit} and every kernel is busy; try again", limit
                    )
                await asyncio.sleep(0.05)
        finally:
            self.waiting -= 1
            self.changes.notify()

    async def evict_one(self, rivals: list["ManagedKernel"]) -> bool:
        """Suspend the one that has been idle the longest, and say whether there was any."""
        for managed in sorted(
            rivals, key=lambda rival: (rival.kernel.state is not State.SPARE, -rival.kernel.quiet_for)
        ):
            if managed not in self.reservations:
                return True
            if managed not in self._leaving and not managed.kernel.in_use and not managed.kernel.waiting_for:
                self._leaving.add(managed)
                try:
                    if await _evict(managed):
                        return True
                finally:
                    self._leaving.remove(managed)
        return False


async def _evict(managed: "ManagedKernel") -> bool:
    kernel = managed.kernel
    if kernel.state is State.SPARE:
        await kernel.remove()
        return True
    with contextlib.suppress(WarmcellError):
        if kernel.state is State.RUNNING and not await housekeeping.is_computing(kernel, _CPU_SAMPLE_TIME):
            return not kernel.in_use and await kernel.suspend_if_idle(0)
    return False
