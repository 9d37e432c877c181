"""Spares: clones that are restored and waiting, with no identity yet. Each is handed out once."""

import asyncio
import logging
import os
from collections import deque
from collections.abc import Awaitable, Callable

from warmcell import waiting
from warmcell.errors import WarmcellError
from warmcell.fleet.member import Member
from warmcell.fleet.room import Claim, Room
from warmcell.image.template import Template
from warmcell.machine.base import Size

log = logging.getLogger(__name__)

_RETRY = 5.0


class Pool:
    def __init__(self, size: int, vm: Size, room: Room, new: Callable[[], Awaitable[Member]]) -> None:
        self._spares: deque[Member] = deque()
        self._size = size
        self._claim = Claim.of_vm("", vm)
        self._room = room
        self._new = new
        self._filler = waiting.spawn(self._fill())

    def __len__(self) -> int:
        return sum(not spare.kernel.stopped for spare in self._spares)

    def claim(self, template: Template) -> Member | None:
        """A spare whose VMM has died, or whose image has been built again, is stopped instead."""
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

    def _has_a_free_processor(self) -> bool:
        at_work = sum(member.kernel.in_use for member in self._room.occupants)
        return at_work < len(os.sched_getaffinity(0))

    async def _fill(self) -> None:
        while True:
            await self._room.changes.until(self._wanted)
            if not self._has_a_free_processor():
                await asyncio.sleep(0.05)
                continue
            try:
                spare = await self._new()
                await spare.kernel.stand_by()
            except WarmcellError as error:
                log.warning("could not make a spare: %s", error)
                await asyncio.sleep(_RETRY)
            else:
                spare.is_spare = True
                self._spares = deque([*(other for other in self._spares if not other.kernel.stopped), spare])
