"""Passes the requests for a preview's host name to a port in its kernel. No route ever sees them."""

import asyncio
import contextlib
import re
import time
from typing import cast

from tornado import httputil
from tornado.http1connection import HTTP1Connection
from tornado.iostream import IOStream

from warmcell._util import aio, pipes
from warmcell._util.pipes import Pipe
from warmcell.errors import Forbidden, GuestError, WarmcellError
from warmcell.protocol import http_relay
from warmcell.protocol.http_relay import Headers
from warmcell.server import sockets
from warmcell.server.gateway import Gateway

# These would reach past the preview's own origin: to its neighbours, or to a proxy in front of the gateway.
_TOO_WIDE = re.compile(
    rb"clear-site-data|strict-transport-security|alt-svc|x-accel-(?!buffering).*|x-sendfile"
)
_COOKIE_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.IGNORECASE)
_EXPIRED = "this link has expired; ask the kernel's owner for another"


class PreviewRequest(httputil.HTTPMessageDelegate):
    """Takes the connection from Tornado once its headers have come."""

    def __init__(self, gateway: Gateway, request: httputil.HTTPServerRequest, label: str) -> None:
        self._gateway = gateway
        self._request = request
        self._label = label

    def kernel_id(self) -> str | None:
        """If its link is good."""
        with contextlib.suppress(Forbidden):
            if (grant := self._gateway.links.read(self._label)).expires > time.time():
                return grant.kernel
        return None

    def headers_received(self, start_line: object, headers: httputil.HTTPHeaders) -> None:
        request = self._request
        lines = [f"{request.method} {request.uri} {request.version}", *map(": ".join, headers.get_all())]
        head = "\r\n".join([*lines, "", ""]).encode("latin-1")
        aio.spawn(self._serve(cast(HTTP1Connection, request.connection).detach(), head))

    async def _serve(self, stream: IOStream, head: bytes) -> None:
        with contextlib.suppress(OSError), _TornadoPipe(stream) as browser:
            exchange = http_relay.Exchange(browser, head)
            try:
                await self._relay(exchange)
            except WarmcellError as error:
                if not exchange.status:
                    sockets.linger(stream)
                    await browser.write(http_relay.refusal(error.status, str(error)))

    async def _relay(self, exchange: http_relay.Exchange) -> None:
        grant = self._gateway.links.read(self._label)
        if grant.expires <= time.time():
            raise Forbidden(_EXPIRED)
        await exchange.read_head()
        kernel = await self._gateway.service_for_preview(grant.kernel).get(grant.kernel)
        headers = [(b"Host", self._request.host.encode()), *exchange.headers]
        try:
            async with asyncio.timeout(grant.expires - time.time()):
                with await kernel.connect_to_port(grant.port) as guest:
                    await exchange.relay(guest, exchange.request.target, headers, _confined)
        except TimeoutError:
            raise Forbidden(_EXPIRED) from None
        except OSError:
            if exchange.status:
                raise
            raise GuestError(f"the server on the kernel's port {grant.port} gave no answer in HTTP") from None


def _confined(headers: Headers) -> Headers:
    kept = [
        (name, _COOKIE_DOMAIN.sub(b"", value) if name.lower() == b"set-cookie" else value)
        for name, value in headers
        if not _TOO_WIDE.fullmatch(name.lower())
    ]
    return [*kept, (b"Referrer-Policy", b"same-origin")]  # the link is a secret


class _TornadoPipe(Pipe):
    def __init__(self, stream: IOStream) -> None:
        self._stream = stream
        self._reading: asyncio.Task[bytes] | None = None  # Tornado cannot take a read back
        stream.set_nodelay(True)

    async def read(self) -> bytes:
        self._reading = self._reading or asyncio.create_task(self._read())
        data, self._reading = await asyncio.shield(self._reading), None
        return data

    async def write(self, data: bytes) -> None:
        await asyncio.shield(self._stream.write(data))

    async def write_eof(self) -> None:
        self.close()  # it has no half-close, and nor has a browser

    def close(self, *, broken: bool = False) -> None:
        self._stream.close()

    async def _read(self) -> bytes:
        try:
            return await self._stream.read_bytes(pipes.PIECE, partial=True)
        except OSError:
            return b""
