"""Decides when a running kernel should doze, give memory back, or be suspended."""

import asyncio
import time

from warmcell._util import aio
from warmcell.errors import KernelDead, LinkError, WarmcellError
from warmcell.kernel.kernel import Kernel
from warmcell.kernel.lifecycle import State

BUSY_SHARE = 0.05  # of one processor; an idle ipykernel uses far less
DOZE_AFTER = 0.5
SHED_AFTER = 5.0  # seconds between cells that are long enough for a move to a new VM

_MAX_INTERVAL = 10.0


class Housekeeping:
    """One kernel's chores. They run while its VM does, so a suspended kernel has no task and no timer."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._tasks: list[asyncio.Task[None]] = []

    def follow(self, state: State, idle_suspend: float) -> None:
        """Call after each change of the kernel's state."""
        for task in self._tasks:
            task.cancel()
        self._tasks = []
        if state is State.RUNNING:
            kernel = self._kernel
            chores = {"give back the memory of": self._shed, "slow down": lambda: kernel.doze(DOZE_AFTER)}
            if idle_suspend:
                chores["suspend"] = lambda: self._suspend(idle_suspend)
            self._tasks = [aio.repeat(chore, f"{verb} kernel {kernel.id}") for verb, chore in chores.items()]

    async def _shed(self) -> None:
        kernel = self._kernel
        await kernel.next_use()
        while not kernel.is_idle(SHED_AFTER):
            await asyncio.sleep(max(SHED_AFTER - kernel.quiet_for, SHED_AFTER / 5))
        await kernel.shed_freed_memory()

    async def _suspend(self, period: float) -> None:
        kernel = self._kernel
        interval = min(max(period / 2, 0.25), _MAX_INTERVAL)
        try:
            # Only the end of the period is watched, so that an idle guest is left in peace.
            await asyncio.sleep(max(period - interval - kernel.quiet_for, 0))
            if await is_computing(kernel, interval):
                kernel.touch()
            elif kernel.is_idle(period):
                await kernel.suspend_if_idle(period)
        except (LinkError, KernelDead):
            await asyncio.Event().wait()  # its death is about to cancel us
        except WarmcellError:
            kernel.touch()  # so that the next try is a whole period away
            raise


async def is_computing(kernel: Kernel, interval: float) -> bool:
    """Watch the guest's CPU time, which shows the threads and processes that messages do not."""
    before, then = await kernel.cpu_seconds(), time.monotonic()
    await asyncio.sleep(interval)
    return await kernel.cpu_seconds() - before > BUSY_SHARE * (time.monotonic() - then)
