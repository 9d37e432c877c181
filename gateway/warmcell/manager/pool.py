"""Spares: clones that are restored and waiting, with no identity yet. Each is handed out once.

They are let go when no kernel has started for `pool_idle` seconds, and made again after the next one has.
A gateway whose operator has set `pool`, and not `pool_idle`, keeps them.
"""

import asyncio
import logging
import math
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable

from warmcell._util import aio, this_process
from warmcell.image.template import Template
from warmcell.kernel.lifecycle import State
from warmcell.manager.admission import Admission, Reservation
from warmcell.manager.managed import ManagedKernel
from warmcell.settings import Settings

_HEAD_START = 0.3  # seconds that a new kernel has a small host to itself, before its spare is replaced
_QUIET_PERIOD = 2.0  # seconds with no claim, after which a spare can be done without while it warms up


class Pool:
    def __init__(
        self,
        settings: Settings,
        admission: Admission,
        new: Callable[[Template], ManagedKernel],
        template: Callable[[], Awaitable[Template]] | None,
    ) -> None:
        """With no `template`, there are none until a kernel has started, and then they are like the last."""
        self._spares: deque[ManagedKernel] = deque()
        self._warm: weakref.WeakSet[ManagedKernel] = weakref.WeakSet()
        self._size = settings.pool
        is_standing = template and "pool" in settings.given and "pool_idle" not in settings.given
        self._idle_period = math.inf if is_standing else settings.pool_idle or math.inf
        self._admission = admission
        self._template = template
        self._new = new
        self._reservation = Reservation("")  # of a spare, once there has been one
        self._claimed_at = -math.inf
        self._last_used: Template | None = None
        self._wanted_until = time.monotonic() + self._idle_period if template else -math.inf
        # A program hears of a failure from its next kernel, and one that is exiting should hear nothing.
        self._filler = aio.repeat(self._fill, "make a spare", logging.WARNING if template else logging.DEBUG)

    @property
    def warm(self) -> int:
        return sum(spare in self._warm for spare in self._ready())

    def __len__(self) -> int:
        return len(self._ready())

    def claim(self, template: Template) -> ManagedKernel | None:
        """Take a spare, to be assigned at once. One that has died, or is of an old build, is removed."""
        self._claimed_at = time.monotonic()
        for spare in [spare for spare in self._spares if _is_same_kind(spare.kernel.template, template)]:
            self._spares.remove(spare)
            kernel = spare.kernel
            self._admission.changes.notify()
            if kernel.state is State.SPARE and not kernel.has_died and kernel.template.id == template.id:
                return spare
            aio.spawn(kernel.remove())
        return None

    def expect_more(self, template: Template) -> None:
        """Called when a kernel has started."""
        self._wanted_until, self._last_used = time.monotonic() + self._idle_period, template
        self._admission.changes.notify()

    async def close(self) -> None:
        self._filler.cancel()
        await asyncio.wait([self._filler])
        await asyncio.gather(*(spare.kernel.remove() for spare in self._spares))

    def _ready(self) -> list[ManagedKernel]:
        """Those that have not been removed to make room."""
        return [spare for spare in self._spares if spare.kernel.state is State.SPARE]

    def _wanted(self) -> bool:
        """Whether to make another. A spare takes only room that nobody else wants."""
        return (
            len(self) < self._size
            and time.monotonic() < self._wanted_until
            and not self._admission.waiting
            and not self._admission.shortage(self._reservation)
        )

    def _has_only_others(self) -> bool:
        """Whether it is full, and none is like the last kernel. Then the oldest makes way."""
        if self._template or not self._last_used or not 0 < self._size <= len(self):
            return False
        return not any(_is_same_kind(spare.kernel.template, self._last_used) for spare in self._ready())

    def _cold(self) -> ManagedKernel | None:
        return next((spare for spare in self._ready() if spare not in self._warm), None)

    def _may_work(self, *, after: float, share: float = 1) -> bool:
        """Whether the last claim is that long ago, and kernels use less than that share of the processors."""
        at_work = sum(managed.kernel.in_use for managed in self._admission.reservations)
        return at_work < share * this_process.processors() and time.monotonic() - self._claimed_at > after

    async def _fill(self) -> None:
        left = self._wanted_until - time.monotonic()
        timeout = left if self._spares and left < math.inf else None
        await self._admission.changes.until(
            lambda: self._wanted() or self._cold() or self._has_only_others(), timeout
        )
        head_start = _HEAD_START if this_process.processors() <= 2 else 0
        may_warm_up = not self._wanted() and self._may_work(after=_QUIET_PERIOD, share=0.5)
        if time.monotonic() >= self._wanted_until:
            unwanted, self._spares = self._spares, deque()
            await asyncio.gather(*(spare.kernel.remove() for spare in unwanted))
        elif self._has_only_others():
            await self._spares.popleft().kernel.remove()
        elif self._wanted() and self._may_work(after=head_start):
            await self._add()
        elif may_warm_up and (spare := self._cold()):
            await self._warm_up(spare)
        else:
            await asyncio.sleep(0.05)

    async def _add(self) -> None:
        template = await self._template() if self._template else self._last_used
        assert template is not None
        self._reservation = Reservation.of_vm("", template)
        if self._wanted():
            spare = self._new(template)
            await spare.kernel.stand_by()
            if "on_spare" not in template.hooks:
                self._warm.add(spare)
            self._spares = deque([*self._ready(), spare])

    async def _warm_up(self, spare: ManagedKernel) -> None:
        """Warm a spare up, out of the pool, since a new clone would be ready sooner."""
        self._spares.remove(spare)
        await spare.kernel.warm_up()
        self._warm.add(spare)
        self._spares.appendleft(spare)


def _is_same_kind(one: Template, other: Template) -> bool:
    return (one.name, one.size, one.backend.name) == (other.name, other.size, other.backend.name)
