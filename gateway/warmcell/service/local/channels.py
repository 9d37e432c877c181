"""A Jupyter client of a kernel in this process."""

from warmcell.kernel import dispatch
from warmcell.manager.managed import ManagedKernel
from warmcell.protocol.message import Message
from warmcell.service.base import Channels


class LocalChannels(Channels):
    def __init__(self, managed: ManagedKernel, session: str, *, is_trusted: bool) -> None:
        self._managed = managed
        self._left: str | None = None  # why. The subscriber may then be a later connection's
        self._is_at_gap = False  # whether `peek` gave our own notice
        self._subscriber = managed.connections.join(
            session, lambda: self._leave("this session has connected again")
        )
        self._subscriber.is_trusted = is_trusted

    async def send(self, message: Message) -> None:
        if not self._left:
            await dispatch.send(self._managed.kernel, self._subscriber, message)

    async def peek(self) -> Message | None:
        subscriber = self._subscriber
        await subscriber.changes.until(lambda: subscriber.first or subscriber.closed or self._left)
        message = None if self._left else subscriber.first
        self._is_at_gap = bool(subscriber.missed)
        if message and self._is_at_gap:
            text = (
                f"[{subscriber.missed} earlier messages were dropped: only so much is kept for a reconnect]"
            )
            return self._managed.kernel.messages.notice(text, message.parent)
        return message

    def take(self) -> None:
        if self._left or not self._subscriber.first:  # it has been dropped meanwhile
            return
        if self._is_at_gap:
            self._subscriber.missed = 0
        else:
            self._subscriber.take()

    def go_on_after(self, message_id: str) -> None:
        self._subscriber.go_on_after(message_id)

    def note_progress(self) -> None:
        self._subscriber.note_progress()

    async def wait_closed(self) -> str:
        await self._subscriber.changes.until(lambda: self._left or self._subscriber.closed)
        return self._left or self._subscriber.closed or ""

    async def close(self) -> None:
        self._leave("the client left")

    def _leave(self, reason: str) -> None:
        if not self._left:
            self._left = reason
            self._managed.connections.leave(self._subscriber)
