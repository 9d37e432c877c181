"""Random requests from several clients at once. A kernel has one at a time, so that their order is known."""

import asyncio
import contextlib
import random
import time

from soak.journal import Journal
from soak.model import Kernel, Model
from soak.operations import Operations, Unanswered

WEIGHTS = {
    "create": 2,
    "execute": 5,
    "upload": 6,
    "remove": 3,
    "suspend": 5,
    "resume": 4,
    "fork": 4,
    "checkpoint": 2,
    "rollback": 2,
    "restart": 1,
    "delete": 3,
}

_CLIENTS = 2
_FEWEST_KERNELS, _MOST_KERNELS = 3, 4
_SHARE_STAYING = 0.8
_SHARE_CHECKED_FIRST = 0.5  # of kernels after a stop. The others get any request, and are checked later

Choices = dict[str, Kernel | None]  # each kind of request that can be sent now, and to which kernel


class Traffic:
    def __init__(self, operations: Operations, model: Model, chance: random.Random, journal: Journal) -> None:
        self.in_flight: list[str] = []
        self._operations, self._model, self._chance, self._journal = operations, model, chance, journal
        self._busy: set[Kernel | None] = set()
        self._clients: list[asyncio.Task[None]] = []
        self._remaining = 0
        self._over = asyncio.Event()

    async def send(self, count: int) -> None:
        """Send this many requests, or a few more. Return in the middle of the last, or just as it ends.

        The last is of the kind that kills have hit least, so that they land in every kind.
        """
        self._remaining = count
        self._over.clear()
        self._clients = [asyncio.create_task(self._client()) for _ in range(_CLIENTS)]
        await self._over.wait()

    async def wait(self) -> None:
        """After `send`, wait until no request is in flight."""
        await asyncio.gather(*self._clients)

    async def check_and_delete_all(self) -> None:
        """Look at every kernel, and at every checkpoint."""
        for kernel in list(self._model.kernels.values()):
            with contextlib.suppress(Unanswered):
                await self._operations.execute(kernel)
                for name in kernel.checkpoints:
                    await self._operations.rollback(kernel, name)
                    await self._operations.execute(kernel)
            with contextlib.suppress(Unanswered):
                await self._operations.delete(kernel)

    async def _client(self) -> None:
        """A failure ends the round, so that a lasting fault is not reported without end."""
        kernel = None
        try:
            while not self._over.is_set():
                self._remaining -= 1
                is_last, free = self._remaining == 0, self._free_kernels(kernel)
                kind, kernel = self._least_hit(free) if is_last else self._at_random(free)
                request = self._request(kind, kernel)
                if is_last:
                    seconds = self._chance.choice(self._journal.seconds[kind] or [0.5])
                    await asyncio.wait([request], timeout=self._chance.uniform(0, 1.2 * seconds))
                    self._over.set()
                if not await request:
                    break
        finally:
            self._over.set()

    def _free_kernels(self, last_used: Kernel | None) -> list[Kernel]:
        """The kernels with no request in flight, in order of preference.

        A client tends to stay with its kernel, since waking another is slow, and to leave one that has just
        been suspended for the kill to find.
        """
        free = [kernel for kernel in self._model.kernels.values() if kernel not in self._busy]
        self._chance.shuffle(free)
        if self._chance.random() < _SHARE_STAYING:
            free.sort(key=lambda kernel: (kernel.suspended and kernel.checked, kernel is not last_used))
        return free

    def _least_hit(self, free: list[Kernel]) -> tuple[str, Kernel | None]:
        choices = self._choices(free)
        kind = min(choices, key=self._journal.in_flight_at_kills.__getitem__)
        return kind, choices[kind]

    def _at_random(self, free: list[Kernel]) -> tuple[str, Kernel | None]:
        if broken := [kernel for kernel in free if kernel.broken]:
            return "delete", broken[0]
        if free and not free[0].checked and self._chance.random() < _SHARE_CHECKED_FIRST:
            return "execute", free[0]
        choices = self._choices(free[:1])
        (kind,) = self._chance.choices(list(choices), [WEIGHTS[kind] for kind in choices])
        return kind, choices[kind]

    def _choices(self, free: list[Kernel]) -> Choices:
        count = len(self._model.kernels) + len(self._model.unborn)
        choices: Choices = {"create": None} if count < _MOST_KERNELS or not free else {}
        for kernel in reversed(free):
            fits = {
                "create": False,
                "fork": count < _MOST_KERNELS,
                "delete": count > _FEWEST_KERNELS,
                "remove": bool(kernel.certain_uploads),
                "suspend": kernel.running,
                "resume": not kernel.running,
                "rollback": bool(kernel.acknowledged_checkpoints),
            }
            choices |= {kind: kernel for kind in WEIGHTS if fits.get(kind, True)}
        return choices

    def _request(self, kind: str, kernel: Kernel | None) -> asyncio.Task[bool]:
        """The kernel is taken at once. The task's result is whether the request was acknowledged."""

        async def send() -> bool:
            operation, began = getattr(self._operations, kind), time.monotonic()
            try:
                await (operation(kernel) if kernel else operation())
            except Unanswered:
                return False
            finally:
                self.in_flight.remove(kind)
                self._busy.discard(kernel)
            if kernel and kind not in ("fork", "checkpoint"):
                kernel.running = kind not in ("suspend", "rollback")
            self._journal.seconds[kind].append(time.monotonic() - began)
            return True

        self.in_flight.append(kind)
        self._busy.add(kernel)
        return asyncio.create_task(send())
