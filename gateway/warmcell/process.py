"""State that belongs to one process, and that a child of `os.fork` must not take over."""

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def cache(function: Callable[P, T]) -> Callable[P, T]:
    """Like `functools.cache`, but a forked child calls the function again for a result of its own."""

    @functools.cache
    def cached(_pid: int, /, *arguments: P.args, **options: P.kwargs) -> T:
        return function(*arguments, **options)

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> T:
        return cached(os.getpid(), *arguments, **options)

    return wrapper


def processors() -> int:
    """How many this process may run on."""
    return len(os.sched_getaffinity(0))
