"""A kernel on a gateway. A dropped connection is dialled again, and the gateway replays what was missed."""

import asyncio
import contextlib
import dataclasses
import logging
import signal
import uuid
from collections import deque
from typing import Self

import websockets
from websockets.asyncio.client import ClientConnection, connect

from warmcell._util import aio, cleanup
from warmcell.errors import InvalidInput, LimitExceeded, NotFound, Unauthorized, Unavailable, WarmcellError
from warmcell.jupyter.upstream import Upstream
from warmcell.models import KernelModel, NewKernel, PolicyOptions, Refresh
from warmcell.protocol import framing, kernelspec
from warmcell.protocol.activity import Status
from warmcell.protocol.factory import MessageFactory
from warmcell.protocol.message import Message
from warmcell.service import cleanup_remote
from warmcell.service.http_client import Client, encode
from warmcell.settings import Settings
from warmcell.workspace import Change, Sink
from warmcell_guest.shared import wire
from warmcell_guest.shared.wire import Lane, Parts

log = logging.getLogger(__name__)

_MAX_REDIAL_DELAY = 5.0
_MAX_ROUTES = 20_000


class Remote(Upstream):
    def __init__(self, settings: Settings, client: Client, model: KernelModel, session: str) -> None:
        self.id = model.id
        self.changes = aio.Notifier()
        self.disk_mib = model.warmcell.size["disk_mib"]
        self._token = settings.token
        self._client = client
        self._session = session
        self._exit_code: int | None = None
        self._stopped = False
        self._socket: ClientConnection | None = None
        self._inbox: deque[Message] = deque()
        self._routes: dict[str, Parts] = {}  # a WebSocket has none, so ZMQ's wait here for the replies
        self._messages = MessageFactory({})
        self._undertaker = cleanup.start(cleanup_remote.__file__)
        assert self._undertaker.stdin is not None
        self._undertaker.stdin.write(f"{client.url}/api/kernels/{self.id} {self._token}".encode())
        self._reader = aio.spawn(self._stay_connected())

    @classmethod
    async def start(cls, settings: Settings, *, share: bool) -> Self:
        assert settings.url is not None
        client, session = Client(settings.url, settings.token), uuid.uuid4().hex
        wanted = NewKernel(
            name=kernelspec.name_for(settings.image) if "image" in settings.given else None,
            share_with=session if share else None,
            **{
                name: getattr(settings, name)
                for name in PolicyOptions.__struct_fields__
                if name in settings.given
            },
        )
        try:
            remote = cls(settings, client, await client.post(KernelModel, body=wanted), session)
        except BaseException:
            await client.close()
            raise
        if not await remote.changes.until(lambda: remote._socket, 30):
            await remote.stop()
            raise Unavailable(f"cannot open a WebSocket to {settings.url}; does a proxy stand in the way?")
        return remote

    @property
    def exit_code(self) -> int | None:
        return self._exit_code

    async def send(self, message: Message) -> None:
        if message.type == "shutdown_request":  # the gateway would answer it with a restart
            self._say(
                *self._messages.acknowledge_shutdown(message, message.read(dict).get("restart") is True)
            )
            await self.halt(restarting=False)
        elif not wire.fits(message.lane, message.to_parts()):
            self._say(
                *self._messages.refuse(message, LimitExceeded("the message is too large; send less at once"))
            )
        else:
            if message.type.endswith("_request"):
                self._routes[message.id] = message.route
                if len(self._routes) > _MAX_ROUTES:
                    del self._routes[next(iter(self._routes))]
            await self.changes.until(lambda: self._socket or self._reader.done())
            try:
                if self._socket:
                    await self._socket.send(framing.encode_v1(message))
            except websockets.ConnectionClosed:  # to send it again could run it twice
                self._say(
                    *self._messages.refuse(message, Unavailable("the connection to the gateway dropped"))
                )

    async def receive(self) -> Message | None:
        await self.changes.until(lambda: self._inbox or self._stopped)
        self.changes.notify()
        return self._inbox.popleft() if self._inbox else None

    async def signal(self, number: int) -> None:
        if number == signal.SIGINT:
            await self._client.send("POST", self.id, "interrupt")
        else:
            self._set_exit_code(-number)

    async def halt(self, *, restarting: bool) -> None:
        self._set_exit_code(self._exit_code or 0)

    async def restart(self) -> None:
        await self._client.send("POST", self.id, "restart")
        self._set_exit_code(None)

    async def stop(self) -> None:
        self._reader.cancel()
        await asyncio.wait([self._reader])
        try:
            await asyncio.wait_for(self._client.send("DELETE", self.id), 30)
        except (WarmcellError, TimeoutError) as error:
            if not isinstance(error, NotFound):
                log.warning("kernel %s is left on the gateway until it expires: %s", self.id, error)
        with self._undertaker:
            self._undertaker.kill()
        await self._client.close()
        self._stopped = True
        await self.halt(restarting=False)

    async def is_awake(self) -> bool:
        return (await self._client.get(KernelModel, self.id)).warmcell.state == "running"

    async def refresh(self, news: Refresh) -> None:
        await self._client.send("POST", self.id, "share", "refresh", content=encode(news))

    async def written(self) -> list[Change]:
        return await self._client.post(list[Change], self.id, "share", "changes")

    async def fetch(self, path: str, sink: Sink) -> None:
        await self._client.fetch(self.id, path, sink)

    async def _stay_connected(self) -> None:
        base = self._client.url.replace("http", "ws", 1)
        url = f"{base}/api/kernels/{self.id}/channels?session_id={self._session}"
        headers, delay = {"Authorization": f"token {self._token}"}, 0.0
        while True:
            with contextlib.suppress(OSError, websockets.WebSocketException):
                async with connect(
                    url,
                    additional_headers=headers,
                    subprotocols=[websockets.Subprotocol(framing.V1)],
                    compression=None,
                    max_size=wire.MAX_MESSAGE[Lane.IOPUB] + wire.MIB,
                    max_queue=2,
                    ping_timeout=None,  # a pong waits behind output that we are slow to take
                ) as socket:
                    await self._listen(socket, again=bool(delay))
                    delay = 0
            try:
                await self._client.get(KernelModel, self.id)
            except (NotFound, Unauthorized) as error:
                log.error("%s", error)
                self._set_exit_code(1)
                return
            except WarmcellError:
                pass
            await asyncio.sleep(delay := min(2 * delay + 0.05, _MAX_REDIAL_DELAY))

    async def _listen(self, socket: ClientConnection, *, again: bool) -> None:
        self._socket = socket
        self.changes.notify()
        try:
            with contextlib.suppress(WarmcellError):
                if again and await self.is_awake():
                    await self.refresh(Refresh())  # makes it repeat any question about a file
            async for frame in socket:
                with contextlib.suppress(InvalidInput):
                    self._on_message(framing.decode_v1(frame, from_kernel=True))
                await self.changes.until(lambda: len(self._inbox) < 8)
        finally:
            self._socket = None

    def _on_message(self, message: Message) -> None:
        if message.type == "status" and message.read(Status).execution_state in ("restarting", "dead"):
            self._set_exit_code(1)  # so that the manager learns of it, and tells its clients
            return
        take = self._routes.get if message.lane is Lane.STDIN else self._routes.pop
        route = [message.type.encode()] if message.lane is Lane.IOPUB else take(message.parent_id or "", [])
        self._say(dataclasses.replace(message, route=route))

    def _say(self, *messages: Message) -> None:
        self._inbox.extend(messages)
        self.changes.notify()

    def _set_exit_code(self, code: int | None) -> None:
        self._exit_code = code
        self.changes.notify()
