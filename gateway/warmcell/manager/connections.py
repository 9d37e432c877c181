"""A kernel's Jupyter clients, by session id, so that one that reconnects gets what it missed."""

from collections.abc import Callable

from warmcell.bundle.unread import Inbox
from warmcell.errors import LimitExceeded
from warmcell.kernel.kernel import Kernel
from warmcell.kernel.subscribers import Subscriber, id_for

MAX_CONNECTED = 64
MAX_AWAY = 4  # sessions for which output is kept; the one that left first is forgotten first

Evict = Callable[[], None]  # closes a connection, which then calls `leave`


class Connections:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._connected: dict[Subscriber, tuple[str, Evict]] = {}
        self._away: dict[str, Subscriber] = {}

    def __bool__(self) -> bool:
        return bool(self._connected or self._away)

    @property
    def connected(self) -> list[Subscriber]:
        return list(self._connected)

    @property
    def away(self) -> list[Subscriber]:
        return list(self._away.values())

    @property
    def sessions(self) -> list[str]:
        return [*self._away, *(session for session, _ in self._connected.values() if session)]

    def expect(self, sessions: list[str], unread: dict[str, Inbox]) -> None:
        """Keep output for sessions that an earlier host had."""
        for session in dict.fromkeys([*sessions, *unread]):
            self._away[session] = subscriber = self._new_subscriber(session)
            subscriber.set_away(True)
            if session in unread:
                subscriber.missed = unread[session].missed
                for message in unread[session].messages:
                    subscriber.put(message)

    def take_unread(self) -> dict[str, Inbox]:
        """End the connections of the sessions that are kept, and give what they have yet to read."""
        by_session = self._away | {session: one for one, (session, _) in self._connected.items()}
        kept = {session: by_session[session] for session in self.sessions if by_session[session].first}
        unread = {session: Inbox(one.missed, one.unread) for session, one in kept.items()}
        for subscriber in kept.values():
            subscriber.drop("the gateway is stopping")
        return unread

    def join(self, session: str, evict: Evict) -> Subscriber:
        # A session that dials again has lost its first connection, though we may not have noticed.
        for other, evict_other in list(self._connected.values()):
            if session and other == session:
                evict_other()
        if len(self._connected) >= MAX_CONNECTED:
            raise LimitExceeded(
                f"a kernel may have {MAX_CONNECTED} connections; close one first", "connections"
            )
        subscriber = self._away.pop(session, None) or self._new_subscriber(session)
        subscriber.set_away(False)
        self._connected[subscriber] = (session, evict)
        return subscriber

    def leave(self, subscriber: Subscriber) -> None:
        session, _ = self._connected.pop(subscriber)
        if not session or subscriber.closed:
            subscriber.drop("the client left")
            return
        subscriber.set_away(True)
        self._away[session] = subscriber
        if len(self._away) > MAX_AWAY:
            self._away.pop(next(iter(self._away))).drop("the client left")

    def _new_subscriber(self, session: str) -> Subscriber:
        return self._kernel.subscribe(id_for(session) if session else None)
