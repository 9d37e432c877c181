"""Takes the host's calls and streams to the methods that serve them, and sends back the answers.

Quick calls are answered by the agent's loop, at once. All others go to its Worker, and so are done and
answered in the order that they came.
"""

import errno
import json
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, cast

from warmcell_guest.agent.worker import Worker
from warmcell_guest.shared import wire
from warmcell_guest.shared.requests import Call, Request, StreamRequest
from warmcell_guest.shared.streams import Reset, Stream
from warmcell_guest.shared.wire import Lane, Parts

P = ParamSpec("P")
R = TypeVar("R")
Self = TypeVar("Self")


class _Route(NamedTuple):
    request: type[Request]
    quick: bool


def serves(
    call: Callable[P, Call[R]], *, quick: bool = False
) -> Callable[[Callable[Concatenate[Self, P], R | Future[R]]], Callable[Concatenate[Self, P], object]]:
    """Mark the method that serves a call. It takes the call's fields, and gives its result, now or later."""
    return partial(_mark, _Route(cast(type[Request], call), quick))


def accepts(
    request: Callable[P, StreamRequest],
) -> Callable[[Callable[Concatenate[Self, Stream, P], None]], Callable[Concatenate[Self, Stream, P], None]]:
    """Mark the method that takes over the streams that are opened with a request."""
    return partial(_mark, _Route(cast(type[Request], request), True))


def _mark(route: _Route, method: Any) -> Any:
    method.route = route
    return method


class Dispatcher:
    def __init__(self, handlers: list[object], worker: Worker, to_host: Callable[[Parts], None]) -> None:
        """`to_host` is called only in the loop's thread."""
        methods = (getattr(handler, name) for handler in handlers for name in vars(type(handler)))
        self._methods = {
            method.route.request.wire_name: method for method in methods if hasattr(method, "route")
        }
        self._worker = worker
        self._to_host = to_host

    def receive(self, parts: Parts) -> None:
        """Take a message from the AGENT lane."""
        request = json.loads(parts[0])
        method = self._methods.get(request["call"])
        mounts_a_disk = request["args"].get("used_disk")
        if not method or (method.route.quick and not mounts_a_disk):
            self._serve(request, parts[1:], self._to_host)
        else:
            self._worker.submit(partial(self._serve, request, parts[1:], self.post))

    def accept(self, stream: Stream) -> None:
        try:
            request = json.loads(stream.request)
            self._method(request["call"])(stream, **request["args"])
        except Exception as error:
            cause, number = _describe(error)
            stream.close(Reset(number or errno.EINVAL, cause))

    def post(self, message: Parts) -> None:
        """Send a message to the host, from the Worker's thread."""
        self._worker.post(partial(self._to_host, message))

    def _method(self, name: str) -> Any:
        if name not in self._methods:
            raise OSError(errno.ENOSYS, f"this agent has no `{name}`")
        return self._methods[name]

    def _serve(self, request: dict[str, Any], data: Parts, send: Callable[[Parts], None]) -> None:
        def call() -> object:
            method = self._method(request["call"])
            binary = dict(zip(method.route.request.binary_fields, data, strict=True))
            return method(**binary, **request["args"])

        _answer(request["id"], call, send)


def _answer(id: int, outcome: Callable[[], object], send: Callable[[Parts], None]) -> None:
    try:
        result = outcome()
        if isinstance(result, Future):
            result.add_done_callback(lambda done: _answer(id, done.result, send))
            return
        if isinstance(result, bytes):
            answer = [json.dumps({"id": id}).encode(), result]
        else:
            answer = [json.dumps({"id": id, "result": result}, ensure_ascii=False).encode()]
        if not wire.fits(Lane.AGENT, answer):
            raise ValueError("the answer is too large")
    except Exception as error:  # every call gets an answer
        cause, number = _describe(error)
        answer = [json.dumps({"id": id, "error": cause, "errno": number}).encode()]
    send(answer)


def _describe(error: Exception) -> tuple[str, int | None]:
    return getattr(error, "strerror", None) or repr(error), getattr(error, "errno", None)
