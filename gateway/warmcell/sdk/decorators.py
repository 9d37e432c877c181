"""Each of the SDK's methods is written once, as a coroutine for the background loop. These get it there."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from warmcell._util import portal

P = ParamSpec("P")
T = TypeVar("T")
Inner = TypeVar("Inner")


class Facade(Generic[Inner]):
    _inner: Inner


def on_background(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """So that any event loop, in any thread, can await it."""

    @functools.wraps(method)
    async def hop(*arguments: P.args, **options: P.kwargs) -> T:
        return await portal.call(method(*arguments, **options))

    return hop


def blocking(
    method: Callable[Concatenate[Inner, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Facade[Inner], P], T]:
    """The method of a Facade that calls `method` on what is inside it, and waits."""

    @functools.wraps(method)
    def wait(facade: Facade[Inner], /, *arguments: P.args, **options: P.kwargs) -> T:
        return portal.wait(method(facade._inner, *arguments, **options))

    return wait
