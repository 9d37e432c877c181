"""Spares: clones that are restored and waiting, with no identity yet. Each is handed out once."""

import asyncio
import math
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable

from warmcell import process, waiting
from warmcell.fleet.member import Member
from warmcell.fleet.room import Claim, Room
from warmcell.image.template import Template

_HEAD_START = 0.3  # seconds that a new kernel has a small host to itself, before its spare is replaced
_LULL = 2.0  # seconds with no claim, after which a spare can be done without while it warms up


class Pool:
    def __init__(
        self,
        size: int,
        room: Room,
        template: Callable[[], Awaitable[Template]],
        new: Callable[[Template], Member],
    ) -> None:
        self._spares: deque[Member] = deque()
        self._warm: weakref.WeakSet[Member] = weakref.WeakSet()
        self._size = size
        self._room = room
        self._template = template
        self._new = new
        self._claim = Claim("")  # of a spare, once there has been one
        self._claimed_at = -math.inf
        self._filler = waiting.repeat(self._fill, "make a spare")

    @property
    def warm(self) -> int:
        return sum(spare in self._warm and not spare.kernel.stopped for spare in self._spares)

    def __len__(self) -> int:
        return sum(not spare.kernel.stopped for spare in self._spares)

    def claim(self, template: Template) -> Member | None:
        """A spare whose VMM has died, or whose image has been built again, is stopped instead."""
        self._claimed_at = time.monotonic()
        while self._spares and (kernel := self._spares[0].kernel).template.name == template.name:
            spare = self._spares.popleft()
            self._room.changes.notify()
            if not kernel.stopped and not kernel.life.over and kernel.template.id == template.id:
                spare.is_spare = False
                return spare
            waiting.spawn(kernel.stop())
        return None

    async def close(self) -> None:
        self._filler.cancel()
        await asyncio.wait([self._filler])
        await asyncio.gather(*(spare.kernel.stop() for spare in self._spares))

    def _wanted(self) -> bool:
        """A spare takes only room that nobody else wants."""
        return len(self) < self._size and not self._room.seekers and not self._room.shortage(self._claim)

    def _cold(self) -> Member | None:
        return next((one for one in self._spares if one not in self._warm and not one.kernel.stopped), None)

    def _may_work(self, *, after: float, share: float = 1) -> bool:
        """Whether the last claim is that long ago, and kernels use less than that share of the processors."""
        at_work = sum(member.kernel.in_use for member in self._room.occupants)
        return at_work < share * process.processors() and time.monotonic() - self._claimed_at > after

    async def _fill(self) -> None:
        await self._room.changes.until(lambda: self._wanted() or self._cold())
        if self._wanted() and self._may_work(after=_HEAD_START if process.processors() <= 2 else 0):
            await self._add()
        elif not self._wanted() and (spare := self._cold()) and self._may_work(after=_LULL, share=0.5):
            await self._warm_up(spare)
        else:
            await asyncio.sleep(0.05)

    async def _add(self) -> None:
        template = await self._template()
        self._claim = Claim.of_vm("", template)
        if self._wanted():
            await (spare := self._new(template)).kernel.stand_by()
            if "on_spare" not in template.artifact.facts["hooks"]:
                self._warm.add(spare)
            spare.is_spare = True
            self._spares = deque([*(other for other in self._spares if not other.kernel.stopped), spare])

    async def _warm_up(self, spare: Member) -> None:
        """It is out of the pool meanwhile, since a new clone would be ready sooner."""
        self._spares.remove(spare)
        await spare.kernel.warm_up()
        self._warm.add(spare)
        self._spares.appendleft(spare)
