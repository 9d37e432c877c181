"""Decides when a running kernel has been idle for long enough to suspend."""

import asyncio
import time

from warmcell.kernel.life import Life

BUSY_SHARE = 0.05  # of one processor; an idle ipykernel uses far less
_MAX_INTERVAL = 10.0


def is_idle(life: Life, period: float) -> bool:
    return life.activity.quiet_for >= period and not life.activity.working


async def wait_until_idle(life: Life, period: float) -> None:
    """Messages do not show threads or subprocesses at work, so the guest's CPU time is watched too."""
    interval = min(max(period / 2, 0.25), _MAX_INTERVAL)
    used, then = 0.0, None
    while True:
        await asyncio.sleep(interval)
        before, used, now = used, await life.link.ask("cpu_seconds", float), time.monotonic()
        if then is not None:
            if used - before > BUSY_SHARE * (now - then):
                life.activity.touch()
            elif is_idle(life, period):
                return
        then = now
