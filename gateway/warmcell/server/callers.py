"""The requests and WebSockets that are open, so that each owner's are bounded and end with their token."""

import asyncio
import collections
import contextlib
from collections.abc import Callable

from warmcell import waiting
from warmcell.errors import HostError, LimitExceeded
from warmcell.fleet.tokens import Token, Tokens

MAX_OPEN = 256  # for one owner

_INTERVAL = 1.0


class Callers:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._open: dict[object, tuple[Token, Callable[[], None]]] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._watcher = waiting.spawn(self._watch())

    def close(self) -> None:
        self._watcher.cancel()

    def enter(self, request: object, token: Token, cut_off: Callable[[], None]) -> None:
        if self._counts[token.owner] >= MAX_OPEN:
            raise LimitExceeded(
                f"an owner may have {MAX_OPEN} requests and WebSockets open; close one", "requests"
            )
        self._open[request] = (token, cut_off)
        self._counts[token.owner] += 1

    def leave(self, request: object) -> None:
        self._counts[self._open.pop(request)[0].owner] -= 1

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL)
            with contextlib.suppress(HostError):
                ended = {
                    token
                    for token in {token for token, _ in self._open.values()}
                    if not self._tokens.holds(token)
                }
                for token, cut_off in list(self._open.values()):
                    if token in ended:
                        cut_off()
