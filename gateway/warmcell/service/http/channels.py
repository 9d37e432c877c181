"""A Jupyter client of a gateway's kernel. It dials again after a drop, and the gateway replays the gap."""

import asyncio
import contextlib
import dataclasses
import urllib.parse
import uuid
from collections import deque
from typing import Self

import websockets
from websockets.asyncio.client import ClientConnection, connect

from warmcell._util import aio
from warmcell.errors import InvalidInput, LimitExceeded, NotFound, Unauthorized, Unavailable, WarmcellError
from warmcell.models import Refresh
from warmcell.protocol import framing
from warmcell.protocol.factory import MessageFactory
from warmcell.protocol.message import Message
from warmcell.service.base import Channels, KernelHandle
from warmcell.service.http.client import Client
from warmcell_guest.shared import wire
from warmcell_guest.shared.wire import Lane, Parts

_MAX_REDIAL_DELAY = 5.0
_MAX_ROUTES = 20_000
_MAX_INBOX = 8


class HttpChannels(Channels):
    def __init__(self, handle: KernelHandle, client: Client, session: str) -> None:
        query = urllib.parse.urlencode({"session_id": session or uuid.uuid4().hex})
        self._url = f"{client.url_of(('kernels', handle.id, 'channels')).replace('http', 'ws', 1)}?{query}"
        self._handle = handle
        self._client = client
        self._changes = aio.Notifier()
        self._closed: str | None = None  # why
        self._socket: ClientConnection | None = None
        self._reader: asyncio.Task[None] | None = None
        self._inbox: deque[Message] = deque()
        self._routes: dict[str, Parts] = {}  # a WebSocket has none, so ZMQ's wait here for the replies
        self._messages = MessageFactory({})

    @classmethod
    async def open(cls, handle: KernelHandle, client: Client, session: str) -> Self:
        channels = cls(handle, client, session)
        channels._socket = await channels._dial()
        channels._reader = aio.spawn(channels._stay_connected())
        return channels

    async def send(self, message: Message) -> None:
        if not wire.fits(message.lane, message.to_parts()):
            self._refuse(message, LimitExceeded("the message is too large; send less at once"))
            return
        if message.type.endswith("_request"):
            self._routes[message.id] = message.route
            if len(self._routes) > _MAX_ROUTES:
                del self._routes[next(iter(self._routes))]
        await self._changes.until(lambda: self._socket or self._closed)
        try:
            if self._socket:
                await self._socket.send(framing.encode_v1(message))
        except websockets.ConnectionClosed:  # to send it again could run it twice
            self._refuse(message, Unavailable("the connection to the gateway dropped"))

    async def peek(self) -> Message | None:
        await self._changes.until(lambda: self._inbox or self._closed)
        return self._inbox[0] if self._inbox else None

    def take(self) -> None:
        if self._inbox:
            self._inbox.popleft()
            self._changes.notify()

    async def wait_closed(self) -> str:
        await self._changes.until(lambda: self._closed)
        return self._closed or ""

    async def close(self) -> None:
        socket = self._socket
        self._end("the client left")
        if self._reader:
            self._reader.cancel()
            await asyncio.wait([self._reader])
        if socket:
            socket.transport.abort()

    async def _dial(self) -> ClientConnection:
        try:
            return await connect(
                self._url,
                additional_headers=self._client.headers,
                subprotocols=[websockets.Subprotocol(framing.V1)],
                compression=None,
                max_size=wire.MAX_MESSAGE[Lane.IOPUB] + wire.MIB,
                max_queue=2,
                open_timeout=30,
                ping_timeout=None,  # a pong waits behind output that we are slow to take
            )
        except (OSError, websockets.WebSocketException) as error:
            await self._handle.describe()  # which raises the cause, if the kernel or the token has gone
            if (
                isinstance(error, websockets.InvalidStatus)
                and error.response.status_code == LimitExceeded.status
            ):
                raise self._client.refusal(LimitExceeded.status, bytes(error.response.body)) from None
            raise Unavailable(
                f"cannot open a WebSocket to {self._client.url} ({error}); does a proxy stand in the way?"
            ) from error

    async def _stay_connected(self) -> None:
        while self._socket:
            with contextlib.suppress(OSError, websockets.WebSocketException):
                await self._listen(self._socket)
            self._socket = None
            await self._dial_again()

    async def _dial_again(self) -> None:
        delay = 0.05
        while not self._socket:
            await asyncio.sleep(delay)
            delay = min(2 * delay, _MAX_REDIAL_DELAY)
            try:
                self._socket = await self._dial()
            except (NotFound, Unauthorized) as error:
                self._end(str(error))
                return
            except WarmcellError:
                continue
        self._changes.notify()
        with contextlib.suppress(WarmcellError):
            if (await self._handle.describe()).warmcell.state == "running":
                await self._handle.refresh_share(Refresh())  # makes it repeat any question about a file

    async def _listen(self, socket: ClientConnection) -> None:
        async for frame in socket:
            with contextlib.suppress(InvalidInput):
                message = framing.decode_v1(frame, from_kernel=True)
                self._inbox.append(dataclasses.replace(message, route=self._route_of(message)))
                self._changes.notify()
            await self._changes.until(lambda: len(self._inbox) < _MAX_INBOX)

    def _route_of(self, message: Message) -> Parts:
        if message.lane is Lane.IOPUB:
            return [message.type.encode()]
        find = self._routes.get if message.lane is Lane.STDIN else self._routes.pop
        return find(message.parent_id or "", [])

    def _refuse(self, request: Message, error: WarmcellError) -> None:
        self._inbox.extend(self._messages.refuse(request, error))
        self._changes.notify()

    def _end(self, reason: str) -> None:
        self._closed = self._closed or reason
        self._changes.notify()
