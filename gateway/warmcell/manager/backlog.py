"""Bounds the output that waits in the gateway for WebSocket clients, for each owner and in total.

One kernel's share is bounded where it arises, in `kernel.subscribers`. This is for many kernels at once.
"""

import asyncio
import collections
import time
from collections.abc import Collection

from warmcell._util import aio
from warmcell._util.units import MIB
from warmcell.kernel.subscribers import Subscriber
from warmcell.manager.managed import ManagedKernel

MAX_UNREAD = 256 * MIB  # by one owner's connected clients
MAX_OWNER_REPLAY, MAX_TOTAL_REPLAY = 64 * MIB, 256 * MIB  # for sessions that may reconnect
REPLAY_TTL = 3600.0  # seconds that such output is kept after the last of it came
INTERVAL = 1.0

_GRACE = 2.0  # seconds that a client may take over a burst, before it can be blamed for it


class Backlog:
    def __init__(self, kernels: Collection[ManagedKernel]) -> None:
        self._kernels = kernels
        self._sweeper = aio.repeat(self._sweep, "bound the output that is waiting")

    @property
    def replay_bytes(self) -> int:
        return sum(_total(managed.connections.away) for managed in self._kernels)

    def close(self) -> None:
        self._sweeper.cancel()

    async def _sweep(self) -> None:
        await asyncio.sleep(INTERVAL)
        by_owner = collections.defaultdict(list)
        for managed in self._kernels:
            if managed.connections:
                by_owner[managed.record.owner].append(managed.connections)
        replays = []
        for kernels in by_owner.values():
            _bound_unread([connections.connected for connections in kernels])
            replays.append(
                _unexpired([subscriber for connections in kernels for subscriber in connections.away])
            )
        # Past the total, the owners who have the most are cut down to an equal share.
        budget = MAX_TOTAL_REPLAY
        for done, subscribers in enumerate(sorted(replays, key=_total)):
            _trim(subscribers, min(MAX_OWNER_REPLAY, budget // (len(replays) - done)))
            budget -= _total(subscribers)


def _bound_unread(kernels: list[list[Subscriber]]) -> None:
    """Drop the clients that are furthest behind, until what the others have yet to read fits."""
    subscribers = [
        subscriber for kernel in kernels for subscriber in kernel if (subscriber.full_for or 0) > _GRACE
    ]
    for subscriber in sorted(subscribers, key=lambda subscriber: -subscriber.bytes):
        if sum(map(_distinct_bytes, kernels)) <= MAX_UNREAD:
            return
        subscriber.drop(f"this owner's clients have over {MAX_UNREAD // MIB} MiB of output unread")


def _distinct_bytes(subscribers: list[Subscriber]) -> int:
    """The size of a kernel's unread output. What is published is held once, for all of its clients."""
    shared = max((subscriber.shared_bytes for subscriber in subscribers), default=0)
    return shared + sum(subscriber.bytes - subscriber.shared_bytes for subscriber in subscribers)


def _unexpired(subscribers: list[Subscriber]) -> list[Subscriber]:
    for subscriber in subscribers:
        if time.monotonic() - subscriber.changed_at > REPLAY_TTL:
            subscriber.trim(0)
    return subscribers


def _trim(subscribers: list[Subscriber], limit: int) -> None:
    """Drop output until `limit` bytes are left, beginning with what has waited longest."""
    excess = _total(subscribers) - limit
    for subscriber in sorted(subscribers, key=lambda subscriber: subscriber.changed_at):
        if excess <= 0:
            return
        before = subscriber.bytes
        subscriber.trim(max(before - excess, 0))
        excess -= before - subscriber.bytes


def _total(subscribers: list[Subscriber]) -> int:
    return sum(subscriber.bytes for subscriber in subscribers)
