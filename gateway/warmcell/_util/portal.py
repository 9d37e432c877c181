"""One event loop in a thread of its own, for callers that have none that keeps running.

A blocking KernelManager runs its loop only during a call, and a blocking Sandbox has none. A kernel needs
one loop all the time, and its jail needs a thread that lives as long as the process.
"""

import asyncio
import concurrent.futures
import contextvars
import os
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from warmcell._util import aio

T = TypeVar("T")

Callback = Callable[[], object]

_locks: dict[int, threading.Lock] = {}  # by process: a fork may inherit a lock that is held
_loops: dict[int, asyncio.AbstractEventLoop] = {}  # and does not inherit the thread
_caller: contextvars.ContextVar[Callable[[Callback], Awaitable[object]]] = contextvars.ContextVar("caller")


async def call(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on the background loop. Cancelling the caller cancels it there."""
    theirs = asyncio.get_running_loop()
    if theirs is _loop():
        return await work

    async def perform(callback: Callback) -> object:
        return await aio.resolved(callback())

    def send_back(callback: Callback) -> Awaitable[object]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(perform(callback), theirs))

    return await asyncio.wrap_future(_submit(work, send_back))


def wait(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on the background loop, and block. Ctrl-C cancels it there."""
    callbacks: queue.SimpleQueue[tuple[Callback, concurrent.futures.Future[object]] | None] = (
        queue.SimpleQueue()
    )

    def send_back(callback: Callback) -> Awaitable[object]:
        done: concurrent.futures.Future[object] = concurrent.futures.Future()
        callbacks.put((callback, done))
        return asyncio.wrap_future(done)

    outcome = _submit(work, send_back)
    outcome.add_done_callback(lambda _: callbacks.put(None))
    try:
        while request := callbacks.get():
            callback, done = request
            if done.set_running_or_notify_cancel():
                done.set_result(callback())
        return outcome.result()
    finally:
        outcome.cancel()


async def in_caller(callback: Callback) -> None:
    """From within `work`: run the user's code in the user's thread, where it can hold up nobody else."""
    await _caller.get()(callback)


def _submit(
    work: Coroutine[Any, Any, T], send_back: Callable[[Callback], Awaitable[object]]
) -> concurrent.futures.Future[T]:
    context = contextvars.copy_context()
    context.run(_caller.set, send_back)
    return context.run(asyncio.run_coroutine_threadsafe, work, _loop())


def _loop() -> asyncio.AbstractEventLoop:
    pid = os.getpid()
    with _locks.setdefault(pid, threading.Lock()):
        if pid not in _loops:
            _loops[pid] = asyncio.new_event_loop()
            threading.Thread(target=_loops[pid].run_forever, name="warmcell", daemon=True).start()
        return _loops[pid]
