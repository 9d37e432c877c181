"""The limits on what kernels use, for each owner and in total.

A running VM counts with all that it may come to use: its memory, and on disk a full /workspace and a
snapshot that does not compress. So a limit holds whatever kernels do, and never stops a suspend.
Room is made by suspending whichever kernel has been idle the longest.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Collection, Iterable
from typing import TYPE_CHECKING, NamedTuple

from warmcell import waiting
from warmcell.errors import LimitExceeded, Unavailable, WarmcellError
from warmcell.fleet.starts import StartQueue
from warmcell.image.template import Template
from warmcell.kernel import idle
from warmcell.kernel.lifecycle import State
from warmcell.settings import Settings
from warmcell_guest.wire import MIB

if TYPE_CHECKING:
    from warmcell.fleet.member import Member

PATIENCE = 5.0  # seconds that a request waits while every kernel is busy

_EVICTION_PATIENCE = 15.0  # then a guest that is slow to suspend is passed over
_GLANCE = 0.15  # seconds of watching a kernel for work in the background


class Claim(NamedTuple):
    """Each field but the first is limited by the settings `max_FIELD` and `owner_max_FIELD`."""

    owner: str
    running: int = 0
    memory_mib: int = 0
    stored_mib: float = 0

    @classmethod
    def of_vm(cls, owner: str, template: Template) -> "Claim":
        return cls(owner, 1, template.size.memory_mib, template.backend.most_stored_mib(template.size))


class Room:
    def __init__(self, settings: Settings, members: Collection["Member"]) -> None:
        self.occupants: dict[Member, Claim] = {}
        self.changes = waiting.Changes()
        self.seekers = 0
        self.starts = StartQueue(self._has_neighbours)
        self._settings = settings
        self._members = members
        self._copies: list[Claim] = []
        self._leaving: set[Member] = set()

    def shortage(self, claim: Claim, member: "Member | None" = None, *, at_best: bool = False) -> str | None:
        """The setting that `claim` would exceed, in the place of what `member` has now.

        With `at_best`, even if every kernel were suspended.
        """
        for prefix in ("owner_max_", "max_") if claim.owner else ("max_",):
            for field in Claim._fields[1:]:
                if (limit := getattr(self._settings, prefix + field)) and getattr(claim, field):
                    held = self._claims(member, with_vms=not at_best, with_files=field == "stored_mib")
                    counted = (other for other in held if prefix == "max_" or other.owner == claim.owner)
                    if sum(getattr(other, field) for other in (claim, *counted)) > limit:
                        return prefix + field
        return None

    async def admit(self, member: "Member") -> None:
        claim = Claim.of_vm(member.record.owner, member.kernel.template)
        if self.occupants.get(member) != claim:  # a spare is admitted again for its owner
            await self._make_room(claim, member)
            self.occupants[member] = claim

    def release(self, member: "Member") -> None:
        self.occupants.pop(member, None)
        self.changes.notify()

    @contextlib.asynccontextmanager
    async def copying(self, member: "Member") -> AsyncIterator[None]:
        """Holds room for a copy of a kernel, until it is there to be measured."""
        whole = Claim.of_vm(member.record.owner, member.kernel.template)
        await self._make_room(claim := Claim(whole.owner, stored_mib=whole.stored_mib), None)
        self._copies.append(claim)
        try:
            yield
        finally:
            self._copies.remove(claim)

    def _has_neighbours(self, owner: str) -> bool:
        return any(claim.owner not in (owner, "") for claim in self.occupants.values())

    def _claims(self, but: "Member | None", *, with_vms: bool, with_files: bool) -> Iterable[Claim]:
        vms = self.occupants if with_vms else {}
        yield from (claim for member, claim in vms.items() if member is not but)
        yield from self._copies
        for member in self._members if with_files else ():
            own = 0 if member is but or member in vms else member.resting_bytes
            yield Claim(member.record.owner, stored_mib=(own + member.checkpoint_bytes) / MIB)

    async def _make_room(self, claim: Claim, member: "Member | None") -> None:
        """When this returns, the claim fits until the caller next awaits."""
        deadline = time.monotonic() + PATIENCE
        self.seekers += 1
        try:
            while limit := self.shortage(claim, member):
                if hopeless := self.shortage(claim, member, at_best=True):
                    raise self._refusal(hopeless)  # before anyone has been suspended for nothing
                is_own = limit.startswith("owner_")
                rivals = [
                    other for other, held in self.occupants.items() if not is_own or held.owner == claim.owner
                ]
                eviction = waiting.spawn(self._evict_one(rivals))
                await asyncio.wait([eviction], timeout=_EVICTION_PATIENCE)
                if eviction.done() and eviction.result():
                    continue
                is_late = time.monotonic() > deadline
                if (is_own or "stored" in limit or not rivals) and (
                    is_late or self._leaving.isdisjoint(rivals)
                ):
                    raise self._refusal(limit)
                if is_late:
                    at_limit = f"`{limit}` of {getattr(self._settings, limit)}"
                    raise Unavailable(
                        f"the gateway is at its {at_limit} and every kernel is busy; try again", limit
                    )
                await asyncio.sleep(0.05)
        finally:
            self.seekers -= 1
            self.changes.notify()

    def _refusal(self, limit: str) -> LimitExceeded:
        at_limit = f"`{limit}` of {getattr(self._settings, limit)}"
        return LimitExceeded(f"this would go past the {at_limit}; stop a kernel, or raise the limit", limit)

    async def _evict_one(self, rivals: list["Member"]) -> bool:
        for member in sorted(
            rivals, key=lambda rival: (not rival.is_spare, -rival.kernel.life.activity.quiet_for)
        ):
            if member not in self.occupants:
                return True
            if (
                member not in self._leaving
                and not member.kernel.in_use
                and not member.kernel.life.waiting_for
            ):
                self._leaving.add(member)
                try:
                    if await _evict(member):
                        return True
                finally:
                    self._leaving.remove(member)
        return False


async def _evict(member: "Member") -> bool:
    kernel = member.kernel
    if member.is_spare:
        await kernel.stop()
        return True
    with contextlib.suppress(WarmcellError):
        if kernel.state is State.RUNNING and not await idle.is_computing(kernel.cpu_seconds, _GLANCE):
            return not kernel.in_use and await kernel.suspend_if_idle(0)
    return False
