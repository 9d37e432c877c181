"""/api/kernels/{id}/channels: all of a kernel's channels on one WebSocket."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

from tornado import websocket
from tornado.iostream import StreamClosedError

from warmcell._util import aio
from warmcell.errors import InvalidInput
from warmcell.protocol import framing
from warmcell.protocol.message import Message
from warmcell.server.operations import Access, operation
from warmcell.server.sockets import Fragmenting
from warmcell.server.websocket_route import WebSocketRoute
from warmcell.service import Channels

PING_INTERVAL, PING_TIMEOUT = 30.0, 90.0  # as in Jupyter Server

_GOING_AWAY, _INVALID_DATA, _POLICY_VIOLATION = 1001, 1007, 1008
_AUDITED = ("execute_request", "interrupt_request", "shutdown_request")
_MAX_SESSION = 256
_MAX_CONTROL_FRAME = 125
_MAX_CLOSE_REASON = _MAX_CONTROL_FRAME - 2


class Socket(WebSocketRoute):
    _channels: Channels | None = None
    _tasks: Sequence[asyncio.Task[None]] = ()
    _heard_at = 0.0
    _is_forwarding = False  # a message, and so reading nothing, pongs included

    @operation("Open a WebSocket for Jupyter's messages", Access.KERNEL, status=101)
    async def get(self, id: str) -> None:
        self.require_upgrade()
        session = self.get_query_argument("session_id", "")[:_MAX_SESSION]
        self._channels = await self.kernel.connect(session)
        if (last := self.get_query_argument("after", None)) is not None:
            self._channels.go_on_after(last)
        self.pins.close()  # a drain need not wait for a client that can connect again
        try:
            await super().get(id=id)  # returns when the connection has ended
        finally:
            self.on_close()
            self.depart()
            self.transit.release()

    def cut_off(self) -> None:
        self._hang_up(_POLICY_VIOLATION, "the token has expired or been revoked")

    def select_subprotocol(self, subprotocols: list[str]) -> str | None:
        return framing.V1 if framing.V1 in subprotocols else None

    def get_websocket_protocol(self) -> Fragmenting | None:
        plain = super().get_websocket_protocol()
        return Fragmenting(plain, self._on_read) if plain else None

    def open(self, *_: str, **__: str) -> None:
        self.set_nodelay(True)
        self.audit("connect")
        self._heard_at = time.monotonic()
        if self._channels:
            chores = (self._send_all(self._channels), self._follow(self._channels), self._keep_alive())
            self._tasks = [aio.spawn(chore) for chore in chores]

    async def on_message(self, frame: str | bytes) -> None:
        """Tornado reads no more until this returns, so a guest that is behind slows the client."""
        self._is_forwarding = True
        try:
            await self._forward(frame)
        finally:
            self._is_forwarding, self._heard_at = False, time.monotonic()
            self.transit.release()

    def _on_read(self, size: int) -> None:
        self._heard_at = time.monotonic()
        if size > _MAX_CONTROL_FRAME:  # a ping is no message, and so would never be released
            self.transit.admit(size)

    async def _forward(self, frame: str | bytes) -> None:
        try:
            message = framing.decode_v1(frame) if self.selected_subprotocol else framing.decode_legacy(frame)
        except InvalidInput as error:
            self._hang_up(_INVALID_DATA, str(error))
            return
        if self.gateway.callers.has_plainly_ended(self.caller):
            self.cut_off()
        if self._channels:
            if message.type in _AUDITED:
                self.audit(message.type.removesuffix("_request"))
            await self._channels.send(message)
            await asyncio.sleep(0)  # one client's backlog must not keep the loop from the others

    def on_close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._channels:
            aio.spawn(self._channels.close())
            self._channels = None

    def _hang_up(self, code: int, reason: str) -> None:
        self.on_close()
        self.close(code, reason.encode()[:_MAX_CLOSE_REASON].decode(errors="ignore"))

    async def _follow(self, channels: Channels) -> None:
        """Hang up on a client that the kernel is done with, even if it is not reading."""
        reason = await channels.wait_closed()
        await asyncio.wait([self._tasks[0]], timeout=1)
        self._hang_up(_GOING_AWAY, reason)

    async def _keep_alive(self) -> None:
        """Pings keep a proxy from cutting a quiet connection, and show up a peer that has gone."""
        with contextlib.suppress(websocket.WebSocketClosedError, StreamClosedError):
            while self._is_forwarding or time.monotonic() - self._heard_at < PING_TIMEOUT:
                await asyncio.sleep(PING_INTERVAL)
                self.ping()
        self._hang_up(_GOING_AWAY, f"this client answered no ping for {PING_TIMEOUT:g} s")
        self.depart()

    async def _send_all(self, channels: Channels) -> None:
        """A message is taken once it has been written whole, or else stays for a reconnect."""
        with contextlib.suppress(StreamClosedError):
            while message := await channels.peek():
                await self._write(channels, message)
                channels.take()

    async def _write(self, channels: Channels, message: Message) -> None:
        socket = self.ws_connection
        if not isinstance(socket, Fragmenting):
            raise StreamClosedError
        is_v1 = bool(socket.selected_subprotocol)
        pieces, binary = (framing.v1_pieces(message), True) if is_v1 else framing.legacy_pieces(message)
        await socket.send(pieces, binary=binary, on_progress=channels.note_progress)
