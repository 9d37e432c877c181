"""The requests and WebSockets that are open, so that each owner's are bounded and end with their token."""

import asyncio
import collections
from collections.abc import Callable

from warmcell._util import aio
from warmcell._util.units import MIB
from warmcell.errors import LimitExceeded
from warmcell.server.callers import Callers
from warmcell.server.tokens import Token

MAX_OPEN = 256  # for one owner
MAX_IN_TRANSIT = 256 * MIB  # of one owner's requests and replies, in our memory

_INTERVAL = 1.0


class Transit:
    """The bytes of one request or reply that we are holding, as a part of all that are its owner's."""

    def __init__(self, totals: collections.Counter[str], owner: str) -> None:
        self._totals = totals
        self._owner = owner
        self._bytes = 0

    def admit(self, size: int) -> None:
        if self._totals[self._owner] + size > MAX_IN_TRANSIT:
            limit = MAX_IN_TRANSIT // MIB
            raise LimitExceeded(f"an owner may have {limit} MiB in transit; send less at once", "transit")
        self.add(size)

    def add(self, size: int) -> None:
        """For what is there already, and so cannot be refused."""
        self._bytes += size
        self._totals[self._owner] += size

    def release(self) -> None:
        self.add(-self._bytes)


class InFlight:
    def __init__(self, callers: Callers) -> None:
        self._callers = callers
        self._open: dict[object, tuple[Token, Callable[[], None]]] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._bytes: collections.Counter[str] = collections.Counter()
        self._watcher = aio.repeat(self._watch, "look for tokens that have ended")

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

    def transit(self, token: Token) -> Transit:
        return Transit(self._bytes, token.owner)

    async def _watch(self) -> None:
        await asyncio.sleep(_INTERVAL)
        ended = await self._callers.ended({token for token, _ in self._open.values()})
        for token, cut_off in list(self._open.values()):
            if token in ended:
                cut_off()
