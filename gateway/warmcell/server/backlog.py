"""Bounds the output that waits in the gateway for WebSocket clients, for each owner and in total.

One kernel's share is bounded where it arises, in `kernel.clients`. This is for many kernels at once.
"""

import asyncio
import collections
import time
from collections.abc import Mapping

from warmcell import waiting
from warmcell.fleet.member import Member
from warmcell.kernel.clients import Client
from warmcell.server.connections import Connections
from warmcell_guest.wire import MIB

MAX_UNREAD = 256 * MIB  # by one owner's connected clients
MAX_OWNER_REPLAY, MAX_TOTAL_REPLAY = 64 * MIB, 256 * MIB  # for sessions that may reconnect
REPLAY_TTL = 3600.0  # seconds that such output is kept after the last of it came
INTERVAL = 1.0

_GRACE = 2.0  # seconds that a client may take over a burst, before it can be blamed for it


class Backlog:
    def __init__(self, connections: Mapping[Member, Connections]) -> None:
        self._connections = connections
        self._sweeper = waiting.repeat(self._sweep, "bound the output that is waiting")

    @property
    def replay_bytes(self) -> int:
        return sum(_total(connections.away) for connections in self._connections.values())

    def close(self) -> None:
        self._sweeper.cancel()

    async def _sweep(self) -> None:
        await asyncio.sleep(INTERVAL)
        by_owner = collections.defaultdict(list)
        for member, connections in self._connections.items():
            by_owner[member.record.owner].append(connections)
        replays = []
        for kernels in by_owner.values():
            _bound_unread([connections.connected for connections in kernels])
            replays.append(_unexpired([client for connections in kernels for client in connections.away]))
        # Past the total, the owners who have the most are cut down to an equal share.
        room = MAX_TOTAL_REPLAY
        for done, clients in enumerate(sorted(replays, key=_total)):
            _trim(clients, min(MAX_OWNER_REPLAY, room // (len(replays) - done)))
            room -= _total(clients)


def _bound_unread(kernels: list[list[Client]]) -> None:
    """Drop the clients that are furthest behind, until what the others have yet to read fits."""
    clients = [client for kernel in kernels for client in kernel if (client.full_for or 0) > _GRACE]
    for client in sorted(clients, key=lambda client: -client.bytes):
        if sum(map(_distinct_bytes, kernels)) <= MAX_UNREAD:
            return
        client.drop(f"this owner's clients have over {MAX_UNREAD // MIB} MiB of output unread")


def _distinct_bytes(clients: list[Client]) -> int:
    """What is published is held once, however many of a kernel's clients have yet to read it."""
    shared = max((client.shared_bytes for client in clients), default=0)
    return shared + sum(client.bytes - client.shared_bytes for client in clients)


def _unexpired(clients: list[Client]) -> list[Client]:
    for client in clients:
        if time.monotonic() - client.changed_at > REPLAY_TTL:
            client.trim(0)
    return clients


def _trim(clients: list[Client], limit: int) -> None:
    """The output that has waited longest goes first."""
    excess = _total(clients) - limit
    for client in sorted(clients, key=lambda client: client.changed_at):
        if excess <= 0:
            return
        before = client.bytes
        client.trim(max(before - excess, 0))
        excess -= before - client.bytes


def _total(clients: list[Client]) -> int:
    return sum(client.bytes for client in clients)
