"""On a cluster's worker: sends each request to the worker that should answer it, by at most one hop.

The worker that gets it checks the caller as for any request. If by then it should not answer after all, it
says 421 before it has done anything, and the first worker chooses again.
"""

import asyncio
import contextlib
import http
import time
from collections.abc import Awaitable, Callable
from typing import Any, cast

from tornado import httputil, web
from tornado.http1connection import HTTP1Connection

from warmcell._util import aio
from warmcell.cluster import peers
from warmcell.cluster.worker import Worker
from warmcell.errors import Unavailable, WarmcellError
from warmcell.protocol import http_relay
from warmcell.protocol.workers import MOVING, WorkerModel
from warmcell.server.base import Handler, Routing
from warmcell.server.gateway import Gateway
from warmcell.server.operations import Place, operations_of
from warmcell.server.previews import PreviewRequest
from warmcell.server.relay import Relay, Relays

PATIENCE = 10.0  # seconds that a request waits for a kernel that is moving, or a worker that is out of reach

_FIRST_DELAY, _LONGEST_DELAY = 0.01, 1.0

Delegate = httputil.HTTPMessageDelegate


class Routed(Delegate):
    """Decides who is to have a request once its headers have come, and passes the rest of it on to them."""

    def __init__(
        self,
        gateway: Gateway,
        relays: Relays,
        request: httputil.HTTPServerRequest,
        here: Callable[[], Delegate],
    ) -> None:
        """`here` gives what would serve it on a single host."""
        assert gateway.worker is not None
        self._gateway = gateway
        self._worker: Worker = gateway.worker
        self._relays = relays
        self._request = request
        self._connection = cast(HTTP1Connection, request.connection)
        self._here = here
        self._target = Delegate()

    async def headers_received(self, start_line: Any, headers: httputil.HTTPHeaders) -> None:
        try:
            with self._worker.calling():
                if peers.HEADER in headers:
                    await self._take_from_peer(headers.pop(peers.HEADER))
                else:
                    await self._route()
        except WarmcellError as error:
            await self._refuse(error)

    def data_received(self, chunk: bytes) -> Awaitable[None] | None:
        return self._target.data_received(chunk)

    def finish(self) -> None:
        self._target.finish()

    def on_connection_close(self) -> None:
        self._target.on_connection_close()

    async def _route(self) -> None:
        deadline, router, delay = time.monotonic() + PATIENCE, self._worker.router, _FIRST_DELAY
        kernel, place = await self._subject(here := self._here())
        while True:
            try:
                worker = await self._choose(kernel, place)
                if not worker:
                    return await self._serve(here, kernel)
                relay = Relay(self._worker, self._relays, self._request)
                is_taken = await relay.begin(worker, is_preview=isinstance(here, PreviewRequest))
                if is_taken and kernel and place is Place.HOLDER:
                    router.note_holder(kernel, worker.id)
                self._target = relay
                return None
            except Unavailable as error:
                if error.limit not in (MOVING, "worker") or time.monotonic() > deadline:
                    raise
            router.note_holder(kernel or "", None)
            await asyncio.sleep(delay)
            here, delay = self._here(), min(2 * delay, _LONGEST_DELAY)

    async def _choose(self, kernel: str | None, place: Place) -> WorkerModel | None:
        if place is Place.ROOM:
            return self._worker.router.for_new_kernel()
        if not kernel or place is Place.ANYWHERE:
            return None
        return await self._worker.router.for_kernel(kernel, only_if_held=place is Place.HOLDER_IF_ANY)

    async def _subject(self, here: Delegate) -> tuple[str | None, Place]:
        """The kernel that the request is about, if any, and where it must be served."""
        if isinstance(here, PreviewRequest):
            return here.kernel_id(), Place.HOLDER
        found = cast(web._HandlerDelegate, here)
        operation = operations_of(found.handler_class).get(self._request.method or "")
        if not operation or operation.place is Place.ANYWHERE:
            return None, Place.ANYWHERE
        names = {name: value.decode(errors="replace") for name, value in found.path_kwargs.items()}
        route = cast(type[Handler], found.handler_class)
        return await route.kernel_in(self._request, names, **found.handler_kwargs), operation.place

    async def _serve(self, here: Delegate, kernel: str | None, *, for_peer: bool = False) -> None:
        """Raises, with nothing done and nothing sent, if another worker should."""
        if isinstance(here, PreviewRequest):
            if kernel:
                (await self._worker.hold(kernel)).close()
            if for_peer:  # Tornado says this for a route
                del self._request.headers["Expect"]
                await self._connection.stream.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        routing = Routing.of(self._request)
        routing.may_move, routing.refusal = True, None
        await self._begin(here)
        if routing.refusal:
            raise routing.refusal

    async def _take_from_peer(self, header: str) -> None:
        request, others = self._request, self._worker.peers
        if request.path == peers.GREETING:
            greeting = {peers.HEADER: others.greet(self._connection.context, header)}
            self._target = _Answer(self._connection, http.HTTPStatus.NO_CONTENT, greeting)
            return
        request.remote_ip, request.protocol = others.client_of(self._connection.context, header)
        if request.path.startswith(peers.EVICT):
            is_evicted = await self._worker.router.evict(request.path.removeprefix(peers.EVICT))
            self._answer(http.HTTPStatus.NO_CONTENT if is_evicted else http.HTTPStatus.CONFLICT)
            return
        here = self._here()
        try:
            await self._serve(
                here, here.kernel_id() if isinstance(here, PreviewRequest) else None, for_peer=True
            )
        except Unavailable as error:
            if error.limit != MOVING:
                raise
            self._answer(http.HTTPStatus.MISDIRECTED_REQUEST)

    async def _refuse(self, error: WarmcellError) -> None:
        """In the words of the route, so that its clients understand."""
        here = self._here()
        if isinstance(here, PreviewRequest):
            with contextlib.suppress(OSError):
                await self._connection.stream.write(http_relay.refusal(error.status, str(error)))
            self._connection.close()
        else:
            routing = Routing.of(self._request)
            routing.may_move, routing.refusal = False, error
            await self._begin(here)

    async def _begin(self, here: Delegate) -> None:
        self._target, request = here, self._request
        line = httputil.RequestStartLine(request.method or "", request.uri or "", request.version)
        await aio.resolved(here.headers_received(line, request.headers))

    def _answer(self, status: http.HTTPStatus) -> None:
        """At once, so that no body is asked for. That ends the connection."""
        self._target = Delegate()
        _Answer(self._connection, status, {}).finish()


class _Answer(Delegate):
    """One with no body, which is sent once the request is over."""

    def __init__(self, connection: HTTP1Connection, status: http.HTTPStatus, headers: dict[str, str]) -> None:
        self._connection = connection
        self._line = httputil.ResponseStartLine("HTTP/1.1", status.value, status.phrase)
        self._headers = httputil.HTTPHeaders(headers)

    def finish(self) -> None:
        self._connection.write_headers(self._line, self._headers)
        self._connection.finish()
