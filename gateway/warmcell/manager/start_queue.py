"""The queue for starts and resumes, which take a whole processor each while they last."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator, Callable

from warmcell._util import aio, this_process

SLOT_TIMEOUT = 10.0  # seconds after which a start that is still going no longer holds the others up


class StartQueue:
    """One start for each processor. An owner who has neighbours gets at most half of them.

    A free slot goes to the waiting owner who has the fewest, and among those to each in turn.
    """

    def __init__(self, has_neighbours: Callable[[str], bool]) -> None:
        """`has_neighbours` says whether anyone but that owner has a kernel running."""
        self._has_neighbours = has_neighbours
        self._waiting: dict[str, collections.deque[object]] = {}  # the owner served last comes last
        self._starting: dict[object, str] = {}
        self._changes = aio.Notifier()

    @contextlib.asynccontextmanager
    async def turn(self, owner: str) -> AsyncIterator[None]:
        ticket = object()
        self._waiting.setdefault(owner, collections.deque()).append(ticket)
        try:
            self._fill_slots()
            await self._changes.until(lambda: ticket not in self._waiting.get(owner, ()))
            timer = asyncio.get_running_loop().call_later(SLOT_TIMEOUT, self._leave, owner, ticket)
            try:
                yield
            finally:
                timer.cancel()
        finally:
            self._leave(owner, ticket)

    def _leave(self, owner: str, ticket: object) -> None:
        self._starting.pop(ticket, None)
        if ticket in self._waiting.get(owner, ()):
            self._waiting[owner].remove(ticket)
        self._fill_slots()

    def _fill_slots(self) -> None:
        slots = this_process.processors()
        while len(self._starting) < slots:
            self._waiting = {owner: tickets for owner, tickets in self._waiting.items() if tickets}
            held = collections.Counter(self._starting.values())
            entitled = [
                owner
                for owner in self._waiting
                if held[owner] < max(1, slots // 2) or not self._has_neighbours(owner)
            ]
            if not entitled:
                break
            owner = min(entitled, key=held.__getitem__)
            self._waiting[owner] = tickets = self._waiting.pop(owner)
            self._starting[tickets.popleft()] = owner
        self._changes.notify()
