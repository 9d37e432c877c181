"""Blocking work on several processors."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from warmcell._util import this_process

T = TypeVar("T")
R = TypeVar("R")

_MAX_THREADS = 4


def ordered_map(function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Like `Executor.map`, but it takes only a few items ahead of its caller."""
    threads = min(this_process.processors(), _MAX_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        under_way: deque[Future[R]] = deque()
        for item in items:
            under_way.append(pool.submit(function, item))
            if len(under_way) > 2 * threads:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()
