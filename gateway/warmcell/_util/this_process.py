"""State that belongs to one process, and that a child of `os.fork` must not take over."""

import functools
import os
from collections.abc import Callable
from typing import TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., object])


def cache(function: Function) -> Function:
    """Like `functools.cache`, but a forked child calls the function again for a result of its own."""
    cached = functools.cache(function)
    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(after_in_child=cached.cache_clear)
    return cast(Function, cached)


def processors() -> int:
    """How many this process may run on."""
    return len(os.sched_getaffinity(0))
