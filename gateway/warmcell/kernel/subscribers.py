"""A kernel's clients, each with a bounded inbox. The fullest inbox sets the pace of the guest's output."""

import dataclasses
import hashlib
import os
import time
from collections import deque
from collections.abc import Callable

from warmcell._util import aio
from warmcell._util.units import MIB
from warmcell.protocol.message import Message
from warmcell_guest.shared.wire import Lane

MAX_INBOX = 4 * MIB
MAX_REPLAY = 16 * MIB
MAX_TAIL = MIB  # of what a client has taken, and may ask for again
TIMEOUT = 60.0  # seconds that a client with a full inbox may go without reading anything
BYSTANDER_TIMEOUT = 10.0  # the same, when what it holds up is another client's request

_OVERHEAD = 1024  # what a Message costs us beyond its bytes


def id_for(session: str) -> bytes:
    """A WebSocket's client has an id that follows from its session, and is the same on a later gateway."""
    return hashlib.sha256(session.encode()).hexdigest()[:16].encode()


class Subscriber:
    def __init__(self, id: bytes | None) -> None:
        self.id = id or os.urandom(8).hex().encode()
        self.closed: str | None = None  # why
        self.missed = 0  # messages dropped while it was away
        self.is_trusted = False  # to read again, however long it takes
        self.on_stall: Callable[[str], None] = self.drop  # is told why it is being given up on
        self.bytes = 0  # in its inbox
        self.shared_bytes = 0  # those of them that are in other clients' inboxes too
        self.changed_at = time.monotonic()  # when it last came, left or was given a message
        self._away = False
        self._inbox: deque[Message] = deque()
        self._tail: deque[Message] | None = None
        self._tail_bytes = 0
        self._read_at = self._full_at = 0.0
        self.changes = aio.Notifier()

    @property
    def is_present(self) -> bool:
        return not self._away and not self.closed

    @property
    def full_for(self) -> float | None:
        """For how many seconds its inbox has been full, if it is."""
        return time.monotonic() - self._full_at if self._is_full() else None

    @property
    def first(self) -> Message | None:
        """The next message, which stays in the inbox until `take`."""
        return self._inbox[0] if self._inbox else None

    @property
    def unread(self) -> list[Message]:
        return list(self._inbox)

    async def receive(self) -> Message | None:
        """The next message, or None once the client is closed and has had them all."""
        await self.changes.until(lambda: self._inbox or self.closed)
        return self.take() if self._inbox else None

    def take(self) -> Message:
        message = self._inbox.popleft()
        self._count(message, -1)
        if self._tail is not None:
            self._tail.append(message)
            self._tail_bytes += message.size + _OVERHEAD
            while self._tail_bytes > MAX_TAIL:
                self._tail_bytes -= self._tail.popleft().size + _OVERHEAD
        self.note_progress()
        self.changes.notify()
        return message

    def go_on_after(self, message_id: str) -> None:
        """Skip what the client has. From now on, what it has lately taken returns when it goes away."""
        had = next((place for place, message in enumerate(self._inbox, 1) if message.id == message_id), 0)
        for _ in range(had):
            self.take()
        if had:
            self.missed = 0
        self._tail, self._tail_bytes = deque(), 0

    def note_progress(self) -> None:
        """Note that the client has read something, if only a part of a large message."""
        self._read_at = time.monotonic()

    def set_away(self, away: bool) -> None:
        """A client that is away holds nobody up: its oldest messages make room for new ones."""
        self._away = away
        self.changed_at = self._full_at = time.monotonic()
        if away:
            for message in reversed(self._tail or ()):
                self._inbox.appendleft(message)
                self._count(message, +1)
            self._tail = None
            self.trim(MAX_REPLAY)
        self.changes.notify()

    def trim(self, limit: int) -> None:
        """Drop the oldest messages, until at most `limit` bytes are left."""
        while self.bytes > limit:
            self.take()
            self.missed += 1

    def close(self, reason: str = "the client left") -> None:
        """Give it no more messages. It may still read those that it has."""
        self.closed = self.closed or reason
        self.changes.notify()

    def drop(self, reason: str) -> None:
        """Close it, and free its inbox."""
        self.close(reason)
        self._tail = None
        self.trim(0)

    def put(self, message: Message) -> None:
        self.changed_at = time.monotonic()
        if not self._is_full():
            self._full_at = self.changed_at
        self._inbox.append(message)
        self._count(message, +1)
        if self._away:
            self.trim(MAX_REPLAY)
        self.changes.notify()

    async def drain(self, timeout: float | None = None) -> None:
        """Wait until the inbox is no longer full, or give up on a client that has stopped reading.

        Its time runs from when it stopped, so many such clients cost no longer than one.
        """
        timeout = timeout or TIMEOUT
        while self._is_full():
            left = max(self._read_at, self._full_at) + timeout - time.monotonic()
            if left <= 0 and not self.is_trusted:
                self.note_progress()
                self.on_stall(f"this client read nothing for {timeout:g} s, and was holding up the kernel")
            await self.changes.until(lambda: not self._is_full(), left if left > 0 else timeout)

    def _is_full(self) -> bool:
        return self.bytes > MAX_INBOX and self.is_present

    def _count(self, message: Message, sign: int) -> None:
        size = sign * (message.size + _OVERHEAD)
        self.bytes += size
        self.shared_bytes += size * (message.lane is Lane.IOPUB)


class Subscribers:
    """All of a kernel's clients. As in ZMQ, a request goes out with its client's id in front of its route."""

    def __init__(self) -> None:
        self._subscribers: list[Subscriber] = []

    def add(self, id: bytes | None = None) -> Subscriber:
        subscriber = Subscriber(id)
        self._subscribers = [*self._open(), subscriber]
        return subscriber

    def deliver(self, message: Message) -> list[Subscriber]:
        """Put a message in the inbox of everyone that it is for, full or not, and say who they are."""
        recipients = self._open()
        if message.lane is not Lane.IOPUB:
            recipients = [subscriber for subscriber in recipients if message.route[:1] == [subscriber.id]]
            message = dataclasses.replace(message, route=message.route[1:])
        for subscriber in recipients:
            subscriber.put(message)
        return recipients

    def drop_full(self) -> None:
        """Give up on every client that is holding the guest's output up, however lately it has read."""
        for subscriber in self._open():
            if subscriber.full_for is not None and not subscriber.is_trusted:
                subscriber.on_stall("this client was so far behind that a cell could not be interrupted")

    def close(self, reason: str) -> None:
        for subscriber in self._open():
            subscriber.close(reason)

    def _open(self) -> list[Subscriber]:
        self._subscribers = [subscriber for subscriber in self._subscribers if not subscriber.closed]
        return self._subscribers
