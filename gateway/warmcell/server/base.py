"""What every route shares: who may call it, the limits on a request, JSON bodies and JSON errors."""

import asyncio
import contextlib
import dataclasses
import http
import logging
import urllib.parse
from collections.abc import Awaitable, Coroutine
from types import TracebackType
from typing import Any, TypeVar, cast

import msgspec
from tornado import web
from tornado.http1connection import HTTP1Connection
from tornado.httputil import HTTPServerRequest
from tornado.iostream import IOStream

from warmcell import errors, models
from warmcell._util.units import MIB
from warmcell.protocol.message import decode
from warmcell.protocol.workers import MOVING
from warmcell.server import origins, sockets
from warmcell.server.gateway import Gateway
from warmcell.server.inflight import Transit
from warmcell.server.operations import Access, Operation, Place, operations_of
from warmcell.server.tokens import Token
from warmcell.service import KernelHandle, KernelService

T = TypeVar("T")

log = logging.getLogger(__name__)

MAX_BODY = 16 * MIB
RETRY_AFTER = 2

UNLIMITED = 1 << 62
_AUDITED_PARTS = ("path", "name", "process")
_TOKEN_PROTOCOL = "v1.token.websocket.jupyter.org."
_HUNG_UP = 499, "Client Closed Request"  # as nginx logs it


@dataclasses.dataclass
class Routing:
    """What a route and a cluster's routing tell each other about a request."""

    may_move: bool = False  # to another worker. Then the route sets `refusal`, and sends nothing
    refusal: errors.WarmcellError | None = None  # otherwise, one for the route to send

    @classmethod
    def of(cls, request: HTTPServerRequest) -> "Routing":
        found: Routing = vars(request).setdefault("routing", cls())
        return found


@web.stream_request_body  # so that a request is refused before its body is read
class Handler(web.RequestHandler):
    """The base of every route. Its method runs only once the caller has been found to reach `kernel`."""

    caller: Token
    service: KernelService  # the caller's
    kernel: KernelHandle  # the one that the path names
    transit: Transit
    operation: Operation | None = None
    body_timeout: float | None = 60.0
    max_body = 0  # until the caller is known
    is_for_any_page = False  # whatever its origin

    def initialize(self, gateway: Gateway) -> None:
        self.gateway = gateway
        self.details: dict[str, object] = {}  # for the audit log
        self.kernel_id: str | None = None  # for the audit log, where the path names none
        self.content = bytearray()
        self._received = 0
        self._work: asyncio.Task[Any] | None = None
        self._origin: str | None = None
        self._admitted = False
        self.pins = contextlib.ExitStack()  # which keep its kernel on this worker

    @classmethod
    async def kernel_in(
        cls, request: HTTPServerRequest, names: dict[str, str], gateway: Gateway, **_: Any
    ) -> str | None:
        """The kernel that a request is about, before its caller is known. `names` are from its path."""
        return names.get("id")

    @property
    def has_whole_body(self) -> bool:
        return self.request._body_future.done()

    @property
    def _stream(self) -> IOStream | None:
        return cast(HTTP1Connection, self.request.connection).stream

    def set_default_headers(self) -> None:
        self.clear_header("Server")
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("Content-Security-Policy", "default-src 'none'; sandbox")
        self.set_header("Cache-Control", "no-store")
        self.set_header("Referrer-Policy", "no-referrer")
        origin = getattr(self, "_origin", None)  # Tornado calls this before `initialize`
        if origin:
            self.set_header("Access-Control-Allow-Origin", origin)
            self.set_header("Access-Control-Expose-Headers", "Location, Retry-After")

    def compute_etag(self) -> None:
        return None

    async def prepare(self) -> None:
        routing = Routing.of(self.request)
        try:
            await self._prepare(routing.refusal)
        except errors.Unavailable as error:
            if not (routing.may_move and error.limit == MOVING):
                raise
            routing.refusal, self.operation, self._finished = error, None, True
            self.depart()

    async def _prepare(self, refusal: errors.WarmcellError | None) -> None:
        origins.check_host(self.request, self.gateway.settings)
        if not self.is_for_any_page:
            self._origin = origins.foreign_origin(self.request, self.gateway.settings)
        self.set_default_headers()
        if refusal:
            raise refusal
        if self.request.method == "OPTIONS" and self._origin:
            self._answer_preflight()
            return
        served = operations_of(type(self))
        if not served:
            raise web.HTTPError(404)
        if self.request.method not in served:
            raise web.HTTPError(405)
        self.operation = served[self.request.method]
        if self.operation.access > Access.ANYONE:
            await self._authorise(self.operation.access)
            self.max_body = await self.body_limit()
        self._limit_body()
        await self.begin()

    async def body_limit(self) -> int:
        return MAX_BODY

    async def begin(self) -> None:
        """Called once the caller is known, before the body is read."""

    def data_received(self, chunk: bytes) -> Awaitable[None] | None:
        self._received += len(chunk)
        try:
            self._check_size(self._received)  # a chunked body does not say it beforehand
            return self.take(chunk)
        except errors.LimitExceeded as error:
            self.send_error(error.status, exc_info=(type(error), error, None))
            return None

    def take(self, chunk: bytes) -> Awaitable[None] | None:
        """Called with each piece of the body."""
        if self.operation and self.operation.takes:
            self.transit.admit(len(chunk))
            self.content += chunk
        return None

    async def unless_hung_up(self, work: Coroutine[Any, Any, T]) -> T:
        """Do `work`, which is cancelled if the caller hangs up."""
        self._work = task = asyncio.create_task(work)
        if self.details.get("hung_up"):
            task.cancel()
        await asyncio.wait([task])
        if task.cancelled():
            self.set_status(*_HUNG_UP)
            raise web.Finish
        return task.result()

    def body(self, shape: type[T]) -> T:
        return decode(bytes(self.content).strip() or b"{}", shape, "the request's body")

    def query(self, shape: type[T]) -> T:
        """A field that is a list takes each time that its name is given, and any other the last."""
        fields = cast(msgspec.inspect.StructType, msgspec.inspect.type_info(shape)).fields
        given = {
            field.name: values if isinstance(field.type, msgspec.inspect.ListType) else values[-1]
            for field in fields
            if (values := self.get_query_arguments(field.name, strip=False))
        }
        try:
            return msgspec.convert(given, shape, strict=False)
        except msgspec.ValidationError as error:
            raise errors.InvalidInput(f"the request's query is wrong: {error}") from None

    def reply(self, value: object = None, status: int | None = None) -> None:
        assert self.operation is not None
        self.send(status or self.operation.status, value)

    def cut_off(self) -> None:
        """Called when the caller's token has ended in the middle of the request."""
        if self._stream:
            self._stream.close()

    def audit(self, action: str, **fields: object) -> None:
        kernel = self.kernel_id or self.path_kwargs.get("id", "")[:64] or None
        who = {"owner": self.caller.owner, "token": self.caller.id, "address": self.request.remote_ip}
        self.gateway.audit.record(action, kernel, **who, **fields)

    def on_finish(self) -> None:
        self.depart()

    def on_connection_close(self) -> None:
        """Once its body has come, a request counts until it ends. Only `unless_hung_up` cuts that short."""
        if self.has_whole_body:
            self.details["hung_up"] = True
            if self._work:
                self._work.cancel()
        else:
            self.depart()
        super().on_connection_close()

    def depart(self) -> None:
        """The request is over, one way or another. Idempotent."""
        self.pins.close()
        if self._admitted:
            self._admitted = False
            self.gateway.in_flight.leave(self)
            self.transit.release()
            if self.operation and self.operation.action:
                about = {
                    name: value[:200] for name, value in self.path_kwargs.items() if name in _AUDITED_PARTS
                }
                self.audit(
                    self.operation.action,
                    status=self.get_status() if self._finished else None,
                    **about,
                    **self.details,
                )

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        error = kwargs["exc_info"][1] if "exc_info" in kwargs else None
        if isinstance(error, OSError) and errors.is_shortage(error):
            error = errors.Unavailable(f"the host is short of something ({error.strerror}); try again")
        if isinstance(error, errors.WarmcellError):
            status_code, problem = error.status, models.Problem.of(error)
        else:
            status = http.HTTPStatus(status_code)
            message = models.NO_SUCH_ROUTE if status is http.HTTPStatus.NOT_FOUND else status.description
            problem = models.Problem(status.phrase, message)
        if status_code in (401, 403, 413, 429, 503):
            self.gateway.metrics.refusals.labels(getattr(error, "limit", str(status_code))).inc()
        headers = {
            401: ("WWW-Authenticate", "Bearer"),
            405: ("Allow", ", ".join(operations_of(type(self)))),
            503: ("Retry-After", str(RETRY_AFTER)),
        }
        if not self.has_whole_body:
            self.set_header("Connection", "close")  # Tornado will, and would not say so
            if self._stream:
                sockets.linger(self._stream)
        if status_code in headers:
            self.set_header(*headers[status_code])
        self.refuse(status_code, problem)

    def refuse(self, status: int, problem: models.Problem) -> None:
        self.send(status, problem)

    def log_exception(
        self, typ: type[BaseException] | None, value: BaseException | None, tb: TracebackType | None
    ) -> None:
        """Tornado's own would log the query and the headers, either of which may hold the token."""
        if isinstance(value, errors.WarmcellError):
            if value.status == 500:
                log.error("%s", value, extra=_fields(self))
        elif value and errors.is_shortage(value):
            log.error("%s", value, extra=_fields(self))
        elif not isinstance(value, web.HTTPError):
            log.error("a request failed", exc_info=value, extra=_fields(self))

    def send(self, status: int, value: object) -> None:
        self.set_status(status)
        body, stream = b"" if status == 204 else msgspec.json.encode(value), self._stream
        if body:
            self.set_header("Content-Type", "application/json")
            self.write(body)
        self.finish()
        if hasattr(self, "caller") and stream and not stream.closed() and stream.writing():
            unsent = self.gateway.in_flight.transit(self.caller)  # it counts until the client has read it
            unsent.add(len(body))
            stream.write(b"").add_done_callback(lambda _: unsent.release())

    async def identify(self) -> Token:
        scheme, _, credentials = self.request.headers.get("Authorization", "").partition(" ")
        offers = [credentials.strip()] if scheme.lower() in ("token", "bearer") else []
        # A browser's WebSocket has no other header.
        protocols = map(str.strip, self.request.headers.get("Sec-WebSocket-Protocol", "").split(","))
        tokens = [one.removeprefix(_TOKEN_PROTOCOL) for one in protocols if one.startswith(_TOKEN_PROTOCOL)]
        offers += map(urllib.parse.unquote, tokens[:1])
        offers += [
            offer.decode(errors="replace") for offer in self.request.query_arguments.get("token", [])[:1]
        ]
        for offer in offers:
            if caller := await self.gateway.callers.identify(offer):
                return caller
        raise errors.Unauthorized(
            "the token is missing, wrong or no longer valid; send 'Authorization: token ...'"
        )

    async def find_kernel(self) -> None:
        if "id" in self.path_kwargs:
            await self.reach(self.path_kwargs["id"])

    async def reach(self, id: str) -> None:
        self.kernel = await self.service.get(id)
        if self.operation and self.operation.place is Place.HOLDER:
            self.pins.enter_context(await self.gateway.hold(id))

    async def _authorise(self, needed: Access) -> None:
        self.caller = caller = await self.identify()
        self.transit = self.gateway.in_flight.transit(caller)
        self.gateway.in_flight.enter(self, caller, self.cut_off)
        self._admitted = True
        self.service = self.gateway.service_for(caller)
        await self.find_kernel()
        if needed > (Access.KERNEL if caller.kernel else Access.ADMIN if caller.admin else Access.OWNER):
            raise errors.Forbidden(f"this needs an {needed.name.lower()}'s token")
        if self.operation and self.operation.place is Place.ROOM:
            self.pins.enter_context(await self.gateway.hold(None))

    def _limit_body(self) -> None:
        length = self.request.headers.get("Content-Length", "")
        if length.isascii() and length.isdigit():
            self._check_size(int(length) if len(length) <= 20 else UNLIMITED)
        connection = cast(HTTP1Connection, self.request.connection)
        connection.set_max_body_size(UNLIMITED)  # Tornado would only hang up
        if self.body_timeout:
            connection.set_body_timeout(self.body_timeout)

    def _check_size(self, size: int) -> None:
        if size > self.max_body:
            raise errors.TooLarge(f"this request's body may hold {self.max_body // MIB} MiB", "body")

    def _answer_preflight(self) -> None:
        self.set_header("Access-Control-Allow-Methods", ", ".join(operations_of(type(self))))
        self.set_header(
            "Access-Control-Allow-Headers", "Authorization, Content-Type, Accept, Cache-Control, Pragma"
        )
        self.set_status(204)
        self.finish()


def log_request(handler: web.RequestHandler) -> None:
    status, method = handler.get_status(), handler.request.method
    level = logging.DEBUG if status < 400 and method == "GET" else logging.INFO
    log.log(
        level,
        "request",
        extra=_fields(handler, status=status, seconds=round(handler.request.request_time(), 3)),
    )


def _fields(handler: web.RequestHandler, **more: object) -> dict[str, object]:
    owner = handler.caller.owner if isinstance(handler, Handler) and hasattr(handler, "caller") else None
    return {
        "fields": {
            "method": handler.request.method,
            "path": handler.request.path[:200],
            "owner": owner,
            **more,
        }
    }
