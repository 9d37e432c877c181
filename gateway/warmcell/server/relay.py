"""Passes one request to another worker, and its answer back.

Tornado reads the client's message and it is written anew, so none can ride in behind it on a connection that
other clients' requests share. A body waits for the other worker's 100 Continue, so until then the request can
still go elsewhere. A WebSocket or a preview has a connection of its own, whose bytes are copied as they are.
"""

import asyncio
import contextlib
import http
import socket
from collections.abc import AsyncIterator
from typing import cast

import msgspec
from tornado import httputil
from tornado.http1connection import HTTP1Connection
from tornado.iostream import IOStream

from warmcell._util import aio
from warmcell._util.pipes import PIECE
from warmcell.cluster import peers
from warmcell.cluster.peers import Connection
from warmcell.cluster.worker import Worker
from warmcell.errors import Unavailable
from warmcell.models import Problem
from warmcell.protocol.workers import WorkerModel, moving
from warmcell.server import sockets
from warmcell.server.base import UNLIMITED

_FLUSH_TIMEOUT = 5.0

Head = tuple[httputil.ResponseStartLine, httputil.HTTPHeaders]


class Relays:
    """The connections that a worker is copying."""

    def __init__(self) -> None:
        self._upstream: dict[asyncio.Task[None], IOStream] = {}

    def splice(self, client: IOStream, upstream: IOStream) -> None:
        task = aio.spawn(_splice(client, upstream))
        self._upstream[task] = upstream
        task.add_done_callback(self._upstream.pop)

    async def close(self) -> None:
        """Have the holders hang up first. What they have sent by then, they will not keep for a reconnect."""
        for upstream in self._upstream.values():
            _write_eof(upstream)
        if self._upstream:
            await asyncio.wait(self._upstream, timeout=_FLUSH_TIMEOUT)


class Relay(httputil.HTTPMessageDelegate):
    _peer: Connection

    def __init__(self, worker: Worker, relays: Relays, request: httputil.HTTPServerRequest) -> None:
        self._worker = worker
        self._relays = relays
        self._request = request
        self._client = cast(HTTP1Connection, request.connection)
        self._is_chunked = "Transfer-Encoding" in request.headers
        self._is_sent = False  # all of the request

    async def begin(self, worker: WorkerModel, *, is_preview: bool) -> bool:
        """Say whether that worker has taken the request. If this raises, it can be tried again."""
        request, headers = self._request, self._request.headers.copy()
        self._peer = await self._worker.peers.connect(worker)
        headers[peers.HEADER] = f"{self._peer.password} {request.remote_ip} {request.protocol}"
        headers["Expect"] = "100-continue"
        with contextlib.ExitStack() as unless_begun:
            unless_begun.callback(self._peer.stream.close)
            try:
                await self._peer.send_head(request.method or "", request.uri or "", headers)
                head = await self._peer.read_head()
            except OSError:
                raise moving(f"worker {worker.id} has hung up") from None
            if head[0].code == http.HTTPStatus.MISDIRECTED_REQUEST:
                raise moving()
            unless_begun.pop_all()
        if head[0].code != http.HTTPStatus.CONTINUE:
            await self._answer(head)
            return False
        if is_preview:
            self._relays.splice(self._client.detach(), self._peer.stream)
        else:
            self._client.set_max_body_size(UNLIMITED)  # the other worker has the limits
            self._client.set_close_callback(self._peer.stream.close)
            aio.spawn(self._answer())
        return True

    async def data_received(self, chunk: bytes) -> None:
        framed = b"%x\r\n%b\r\n" % (len(chunk), chunk) if self._is_chunked else chunk
        with contextlib.suppress(OSError):  # its answer will say why
            await self._peer.stream.write(framed)

    def finish(self) -> None:
        with contextlib.suppress(OSError):
            if self._is_chunked:
                self._peer.stream.write(b"0\r\n\r\n")
            self._is_sent = True

    def on_connection_close(self) -> None:
        self._peer.stream.close()

    async def _answer(self, head: Head | None = None) -> None:
        client, peer = self._client, self._peer
        with self._worker.calling(), contextlib.ExitStack() as unless_kept:
            unless_kept.callback(peer.stream.close)
            try:
                line, headers = head or await peer.read_head()
            except OSError:
                client.write_headers(*_lost(peer.worker))
                client.finish()
                return
            try:
                await self._write(line, headers)
            except OSError:
                client.close()
                return
            client.set_close_callback(None)
            if line.code == http.HTTPStatus.SWITCHING_PROTOCOLS:
                unless_kept.pop_all()
                self._relays.splice(client.detach(), peer.stream)
                return
            wishes = (one.get("Connection", "").lower() for one in (headers, self._request.headers))
            if self._is_sent and "close" not in wishes:
                unless_kept.pop_all()
                self._worker.peers.keep(peer)
            elif not self._is_sent:
                sockets.linger(client.stream)
            client.finish()

    async def _write(self, line: httputil.ResponseStartLine, headers: httputil.HTTPHeaders) -> None:
        if headers.pop("Transfer-Encoding", None):
            first, body = b"", self._chunks()  # a stream's head cannot wait for its first bytes
        else:
            body = self._exactly(int(headers.get("Content-Length", 0)))
            first = await anext(body, b"")
        await self._client.write_headers(line, headers, first)
        async for piece in body:
            await self._client.write(piece)

    async def _exactly(self, size: int) -> AsyncIterator[bytes]:
        while size and self._request.method != "HEAD":
            piece = await self._peer.stream.read_bytes(min(size, PIECE), partial=True)
            size -= len(piece)
            yield piece

    async def _chunks(self) -> AsyncIterator[bytes]:
        stream = self._peer.stream
        while size := int(await stream.read_until(b"\r\n"), 16):
            async for piece in self._exactly(size):
                yield piece
            await stream.read_bytes(2)
        await stream.read_bytes(2)


async def _splice(client: IOStream, upstream: IOStream) -> None:
    async def copy(source: IOStream, sink: IOStream) -> None:
        with contextlib.suppress(OSError):
            while True:
                await sink.write(await source.read_bytes(PIECE, partial=True))

    async def to_upstream() -> None:
        await copy(client, upstream)
        _write_eof(upstream)

    with contextlib.closing(client), contextlib.closing(upstream):
        client.set_nodelay(True)
        sending = asyncio.create_task(to_upstream())
        try:
            await copy(upstream, client)
            sockets.linger(client)
        finally:
            sending.cancel()


def _write_eof(stream: IOStream) -> None:
    with contextlib.suppress(OSError):
        if not stream.closed():
            socket.socket.shutdown(stream.socket, socket.SHUT_WR)  # TLS's own would stop decrypting


def _lost(worker: str) -> tuple[httputil.ResponseStartLine, httputil.HTTPHeaders, bytes]:
    error = Unavailable(f"worker {worker} was lost before it answered; the request may have taken effect")
    body = msgspec.json.encode(problem := Problem.of(error))
    headers = httputil.HTTPHeaders({"Content-Type": "application/json", "Content-Length": str(len(body))})
    return httputil.ResponseStartLine("HTTP/1.1", error.status, problem.reason), headers, body
