"""What every route shares: the token, JSON bodies and JSON errors."""

import hmac
import http
import logging
from types import TracebackType
from typing import Any, TypeVar

import msgspec
from tornado import web

from warmcell import errors, text
from warmcell.message import decode
from warmcell.server.gateway import Gateway

T = TypeVar("T")

log = logging.getLogger(__name__)

_STATUS = {
    errors.InvalidInput: 400,
    errors.NotFound: 404,
    errors.KernelDead: 409,
    errors.IntegrityError: 409,
    errors.LimitExceeded: 429,
}


class Refusal(web.HTTPError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(status)
        self.message = message


class Handler(web.RequestHandler):
    """Every route asks for the token unless it says that it is public."""

    public = False

    @property
    def gateway(self) -> Gateway:
        gateway: Gateway = self.settings["gateway"]
        return gateway

    def set_default_headers(self) -> None:
        self.clear_header("Server")
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("Content-Security-Policy", "default-src 'none'; sandbox")

    def prepare(self) -> None:
        if not self.public and not self._has_token():
            raise Refusal(401, "the token is missing or wrong; send it as 'Authorization: token ...'")

    def body(self, shape: type[T]) -> T:
        return decode(self.request.body.strip() or b"{}", shape, "the request's body")

    def reply(self, value: object, status: int = 200) -> None:
        self.set_status(status)
        self.set_header("Content-Type", "application/json")
        self.finish(msgspec.json.encode(value))

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        error = kwargs["exc_info"][1] if "exc_info" in kwargs else None
        message = http.HTTPStatus(status_code).description
        if isinstance(error, errors.WarmcellError):
            status_code, message = _STATUS.get(type(error), 500), str(error)
        elif isinstance(error, Refusal):
            message = error.message
        if status_code == 401:
            self.set_header("WWW-Authenticate", "Bearer")
        self.reply({"reason": http.HTTPStatus(status_code).phrase, "message": message}, status_code)

    def log_exception(
        self, typ: type[BaseException] | None, value: BaseException | None, tb: TracebackType | None
    ) -> None:
        """Tornado's own would log the query and the headers, either of which may hold the token."""
        if isinstance(value, errors.WarmcellError):
            if type(value) not in _STATUS:
                log.error("%s: %s", _summary(self), value)
        elif not isinstance(value, web.HTTPError):
            log.error("%s failed", _summary(self), exc_info=value)

    def _has_token(self) -> bool:
        scheme, _, credentials = self.request.headers.get("Authorization", "").partition(" ")
        offers = list(self.request.query_arguments.get("token", []))  # a browser's WebSocket has no headers
        if scheme.lower() in ("token", "bearer"):
            offers.append(credentials.strip().encode())
        return any(hmac.compare_digest(offer, self.settings["token"].encode()) for offer in offers)


class Health(Handler):
    public = True

    def get(self) -> None:
        self.reply({"status": "ok"})


class Missing(Handler):
    public = True  # VS Code takes a 404 from /tree to mean that there is no password

    def prepare(self) -> None:
        raise Refusal(404, "there is no such route")


def log_request(handler: web.RequestHandler) -> None:
    status, milliseconds = handler.get_status(), 1000 * handler.request.request_time()
    log.log(
        logging.DEBUG if status < 400 else logging.INFO,
        "%d %s %.0f ms",
        status,
        _summary(handler),
        milliseconds,
    )


def _summary(handler: web.RequestHandler) -> str:
    return text.one_line(f"{handler.request.method} {handler.request.path}", 200)
