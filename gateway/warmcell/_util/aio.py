"""Small asyncio tools."""

import asyncio
import contextlib
import inspect
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from warmcell.errors import WarmcellError

T = TypeVar("T")

RETRY_DELAY, MAX_RETRY_DELAY = 0.5, 10.0

log = logging.getLogger(__name__)
_running: set[asyncio.Task[Any]] = set()


class Notifier:
    """A condition variable with no lock, which can be notified from a plain callback."""

    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()

    def notify(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait for `condition` to hold, and say whether it does."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    waiter = asyncio.get_running_loop().create_future()
                    self._waiters.add(waiter)
                    try:
                        await waiter
                    finally:
                        self._waiters.remove(waiter)
        return bool(condition())


def spawn(work: Coroutine[Any, Any, T], *, logged: bool = True) -> asyncio.Task[T]:
    """Start a task that nobody awaits: it is kept from the garbage collector, and its failure is logged.

    Unless `logged`, a WarmcellError is left for whoever may still want the task's result.
    """

    def finished(task: asyncio.Task[T]) -> None:
        _running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and (logged or not isinstance(error, WarmcellError)):
            log.error("%s failed", getattr(work, "__qualname__", work), exc_info=error)

    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(finished)
    return task


def repeat(
    step: Callable[[], Awaitable[object]],
    what: str,
    level: int = logging.WARNING,
    *,
    max_delay: float = MAX_RETRY_DELAY,
) -> asyncio.Task[None]:
    """Start a task that takes `step` again and again until it is cancelled, whatever the step raises.

    A failure is logged as "could not `what`", and the next try comes after a delay that grows.
    """

    async def loop() -> None:
        delay = RETRY_DELAY
        while True:
            try:
                await step()
                await asyncio.sleep(0)  # a step that is always ready must not keep the loop from others
                delay = RETRY_DELAY
            except Exception as error:
                is_bug = not isinstance(error, WarmcellError | OSError)
                log.log(level, "could not %s: %s", what, error, exc_info=is_bug)
                await asyncio.sleep(delay)
                delay = min(2 * delay, max_delay)

    return spawn(loop())


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` to its end even if the caller is cancelled, and only then pass the cancellation on."""
    task = asyncio.create_task(work)
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        if not task.cancelled():
            task.exception()  # marks it as seen
        raise cancelled
    return task.result()


async def in_thread(function: Callable[..., T], *arguments: object) -> T:
    """Like `asyncio.to_thread`, but a cancelled caller never cleans up under the running thread."""
    return await uninterrupted(asyncio.to_thread(function, *arguments))


async def resolved(value: object) -> object:
    """What a callback has returned, awaited if it can be."""
    return await value if inspect.isawaitable(value) else value


async def readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)
