"""/api/kernels/{id}/channels: all of a kernel's channels on one WebSocket."""

import asyncio

from tornado import websocket

from warmcell import framing, waiting
from warmcell.errors import InvalidInput
from warmcell.kernel import mail
from warmcell.kernel.clients import MAX_REPLAY, Client
from warmcell.message import Message
from warmcell.server.base import Handler
from warmcell.server.operations import Access, operation
from warmcell_guest.wire import MIB

_GOING_AWAY, _INVALID_DATA, _POLICY_VIOLATION = 1001, 1007, 1008
_AUDITED = ("execute_request", "interrupt_request", "shutdown_request")
_MAX_SESSION = 256
_MAX_CLOSE_REASON = 123


class Channels(Handler, websocket.WebSocketHandler):
    _client: Client | None = None

    @operation("Open a WebSocket for Jupyter's messages", Access.KERNEL, status=101)
    async def get(self, id: str) -> None:
        if self.request.headers.get("Upgrade", "").lower() != "websocket":
            raise InvalidInput("this route is a WebSocket")
        self._connections = self.gateway.connections(self.member)
        self._connections.check_room()
        self._session = self.get_query_argument("session_id", "")[:_MAX_SESSION]
        try:
            await super().get(id=id)  # returns when the connection has ended
        finally:
            self.depart()

    def on_finish(self) -> None:
        if self.get_status() != 101:  # otherwise the request has only begun
            self.depart()

    def on_connection_close(self) -> None:
        websocket.WebSocketHandler.on_connection_close(self)
        self.depart()

    def cut_off(self) -> None:
        self._hang_up(_POLICY_VIOLATION, "the token has expired or been revoked")

    def check_origin(self, origin: str) -> bool:
        return True  # `prepare` has checked it, as for every route

    def select_subprotocol(self, subprotocols: list[str]) -> str | None:
        return framing.V1 if framing.V1 in subprotocols else None

    def open(self, *_: str, **__: str) -> None:
        self.set_nodelay(True)
        self.audit("connect")
        self._client = self._connections.join(self._session, self._replaced)
        self._tasks = [waiting.spawn(self._send_all(self._client)), waiting.spawn(self._follow(self._client))]

    async def on_message(self, frame: str | bytes) -> None:
        """Tornado reads no more until this returns, so a guest that is behind slows the client."""
        try:
            message = framing.decode_v1(frame) if self.selected_subprotocol else framing.decode_legacy(frame)
        except InvalidInput as error:
            self._hang_up(_INVALID_DATA, str(error))
            return
        if not self.gateway.tokens.holds(self.caller):
            self.cut_off()
        if self._client:
            if message.type in _AUDITED:
                self.audit(message.type.removesuffix("_request"))
            await mail.send(self.member.kernel, self._client, message)
            await asyncio.sleep(0)  # one client's backlog must not keep the loop from the others

    def on_close(self) -> None:
        if client := self._client:
            self._client = None
            for task in self._tasks:
                task.cancel()
            self._connections.leave(client)

    def _replaced(self) -> None:
        self._hang_up(_GOING_AWAY, "this session has connected again")

    def _hang_up(self, code: int, reason: str) -> None:
        self.on_close()
        self.close(code, reason.encode()[:_MAX_CLOSE_REASON].decode(errors="ignore"))

    async def _follow(self, client: Client) -> None:
        """Hang up on a client that the kernel is done with, even if it is not reading."""
        await client.wait_closed()
        await asyncio.wait([self._tasks[0]], timeout=1)
        self._hang_up(_GOING_AWAY, client.closed or "")

    async def _send_all(self, client: Client) -> None:
        while message := await client.receive():
            try:
                if client.missed:
                    self._write(self._gap_notice(client, message))
                await asyncio.wait([self._write(message)])
            except websocket.WebSocketClosedError:
                client.put_back(message)
                return

    def _gap_notice(self, client: Client, next_message: Message) -> Message:
        missed, client.missed = client.missed, 0
        notice = (
            f"[{missed} earlier messages were dropped: {MAX_REPLAY // MIB} MiB is kept for a reconnect]\n"
        )
        content = {"name": "stderr", "text": notice}
        return self.member.kernel.life.voice.publish("stream", content, next_message.parent)

    def _write(self, message: Message) -> asyncio.Future[None]:
        if self.selected_subprotocol:
            written = self.write_message(framing.encode_v1(message), binary=True)
        else:
            written = self.write_message(*framing.encode_legacy(message))
        written.add_done_callback(lambda done: done.cancelled() or done.exception())  # on_close deals with it
        return written
