"""A kernel's clients, each with a bounded inbox. The fullest inbox sets the pace of the guest's output."""

import dataclasses
import hashlib
import os
from collections import deque

from warmcell import waiting
from warmcell.message import Message
from warmcell_guest.wire import MIB, Lane

MAX_INBOX = 4 * MIB
MAX_REPLAY = 16 * MIB
PATIENCE = 60.0  # seconds that a client with a full inbox may go without taking any message

_OVERHEAD = 1024  # what a Message costs us beyond its bytes


def id_for(session: str) -> bytes:
    """A WebSocket's client has an id that follows from its session, and is the same on a later gateway."""
    return hashlib.sha256(session.encode()).hexdigest()[:16].encode()


class Client:
    def __init__(self, changes: waiting.Changes, id: bytes | None) -> None:
        self.id = id or os.urandom(8).hex().encode()
        self.closed: str | None = None  # why
        self.missed = 0  # messages dropped while it was away
        self.is_trusted = False  # to read again, however long it takes
        self._away = False
        self._inbox: deque[Message] = deque()
        self._bytes = 0
        self._taken = 0
        self._changes = changes

    async def receive(self) -> Message | None:
        """The next message, or None once the client is closed and has had them all."""
        await self._changes.until(lambda: self._inbox or self.closed)
        return self._take() if self._inbox else None

    async def wait_closed(self) -> None:
        await self._changes.until(lambda: self.closed)

    def put_back(self, message: Message) -> None:
        """For a message that could not be passed on after all."""
        self._inbox.appendleft(message)
        self._bytes += message.size + _OVERHEAD

    def set_away(self, away: bool) -> None:
        """A client that is away holds nobody up: its oldest messages make room for new ones."""
        self._away = away
        self._changes.notify()

    def close(self, reason: str = "the client left") -> None:
        self.closed = self.closed or reason
        self._changes.notify()

    def put(self, message: Message) -> None:
        self._inbox.append(message)
        self._bytes += message.size + _OVERHEAD
        while self._away and self._bytes > MAX_REPLAY:
            self._take()
            self.missed += 1
        self._changes.notify()

    async def room(self) -> None:
        """Wait until the inbox is no longer full, or give up on a client that has stopped reading."""
        while self._is_full():
            taken = self._taken
            await self._changes.until(lambda: not self._is_full(), PATIENCE)
            if self._is_full() and self._taken == taken and not self.is_trusted:
                self.close(f"this client read nothing for {PATIENCE:g} s, and was holding up the kernel")

    def _is_full(self) -> bool:
        return self._bytes > MAX_INBOX and not self._away and not self.closed

    def _take(self) -> Message:
        message = self._inbox.popleft()
        self._bytes -= message.size + _OVERHEAD
        self._taken += 1
        self._changes.notify()
        return message


class Clients:
    """Routes by ZMQ's own means: a request goes out with its client's id in front of its route."""

    def __init__(self) -> None:
        self._clients: list[Client] = []
        self._changes = waiting.Changes()

    def add(self, id: bytes | None = None) -> Client:
        client = Client(self._changes, id)
        self._clients = [*self._open(), client]
        return client

    def deliver(self, message: Message) -> list[Client]:
        """Put a message in the inbox of everyone that it is for, full or not, and say who they are."""
        recipients = self._open()
        if message.lane is not Lane.IOPUB:
            recipients = [client for client in recipients if message.route[:1] == [client.id]]
            message = dataclasses.replace(message, route=message.route[1:])
        for client in recipients:
            client.put(message)
        return recipients

    def close(self, reason: str) -> None:
        for client in self._open():
            client.close(reason)

    def _open(self) -> list[Client]:
        return [client for client in self._clients if not client.closed]
