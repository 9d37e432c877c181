"""One event loop in a thread of its own, for callers that have none that keeps running.

A blocking KernelManager runs its loop only during a call, and may use another for the next. A kernel
needs one loop all the time, and its jail needs a thread that lives as long as the process.
"""

import asyncio
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_lock = threading.Lock()
_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process: a fork does not inherit the thread


def _loop() -> asyncio.AbstractEventLoop:
    with _lock:
        if (pid := os.getpid()) not in _loops:
            _loops[pid] = asyncio.new_event_loop()
            threading.Thread(target=_loops[pid].run_forever, name="warmcell", daemon=True).start()
        return _loops[pid]


async def call(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on the background loop. Cancelling the caller cancels it there."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, _loop()))
