"""Decides when a running kernel has been idle for long enough to doze, or to suspend."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from warmcell.kernel.kernel_process import KernelProcess

BUSY_SHARE = 0.05  # of one processor; an idle ipykernel uses far less
PAUSE = 5.0  # seconds between cells that are long enough for housekeeping
DOZE_AFTER = 0.5
_MAX_INTERVAL = 10.0

Meter = Callable[[], Awaitable[float]]  # reads the guest's CPU seconds


def is_idle(process: KernelProcess, period: float) -> bool:
    return process.activity.quiet_for >= period and not process.occupied


async def is_computing(meter: Meter, interval: float) -> bool:
    """Messages do not show threads or subprocesses at work, but the guest's CPU time does."""
    before, then = await meter(), time.monotonic()
    await asyncio.sleep(interval)
    return await meter() - before > BUSY_SHARE * (time.monotonic() - then)


async def wait_until_idle(process: KernelProcess, meter: Meter, period: float) -> None:
    interval = min(max(period / 2, 0.25), _MAX_INTERVAL)
    while True:
        # Only the end of the period is watched, so that an idle guest is left in peace.
        await asyncio.sleep(max(period - interval - process.activity.quiet_for, 0))
        if await is_computing(meter, interval):
            process.activity.touch()
        elif is_idle(process, period):
            return


async def doze_when_quiet(process: KernelProcess) -> None:
    """From when no request is under way and the Link has been silent for a moment, to its next use."""

    def is_used() -> bool:
        return process.link.traffic != before

    before = process.link.traffic
    await asyncio.sleep(DOZE_AFTER)
    if process.machine and not process.occupied and not is_used():
        with process.machine.dozing():
            await process.link.changes.until(lambda: is_used() or process.over)


async def wait_for_a_pause(process: KernelProcess) -> None:
    """For the kernel to be used, and then left alone. There is no timer until it is used."""
    seen = process.activity.last_seen
    await process.link.changes.until(lambda: process.activity.last_seen != seen)
    while not is_idle(process, PAUSE):
        await asyncio.sleep(max(PAUSE - process.activity.quiet_for, PAUSE / 5))
