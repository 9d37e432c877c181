"""The Connect protocol with its JSON codec, in which envd's services are called.

A stream is a run of envelopes, each of which is a byte of flags, a length and a message. The last has the
flag END, and says how the call went.
"""

import asyncio
import contextlib
import struct
from collections.abc import AsyncIterable, AsyncIterator, Coroutine
from typing import Any, TypeVar

import msgspec
from tornado.iostream import StreamClosedError

from warmcell._util import aio
from warmcell._util.units import MIB
from warmcell.errors import InvalidInput, TimedOut, TooLarge, Unavailable, Unsupported, WarmcellError
from warmcell.models import Problem
from warmcell.protocol.message import decode
from warmcell.server.e2b.base import InSandbox, NotRunning
from warmcell.server.streaming import Sending

T = TypeVar("T")

END = 2
MAX_MESSAGE = 16 * MIB

_ENVELOPE = struct.Struct("!BI")
_KEEPALIVE = 50  # seconds, unless the caller asks for less
_INTERNAL = "internal", 500
_CODES = {  # by our status: Connect's code, and the status that goes with that
    400: ("invalid_argument", 400),
    401: ("unauthenticated", 401),
    403: ("permission_denied", 403),
    404: ("not_found", 404),
    408: ("deadline_exceeded", 504),
    409: ("failed_precondition", 400),
    413: ("resource_exhausted", 429),
    429: ("resource_exhausted", 429),
    501: ("unimplemented", 501),
    503: ("unavailable", 503),
}


def envelope(message: object, flags: int = 0) -> bytes:
    data = msgspec.json.encode(message)
    return _ENVELOPE.pack(flags, len(data)) + data


async def messages(chunks: AsyncIterable[bytes], shape: type[T]) -> AsyncIterator[T]:
    """What is in the envelopes of a request."""
    buffer = bytearray()
    async for chunk in chunks:
        buffer += chunk
        while len(buffer) >= _ENVELOPE.size:
            flags, length = _ENVELOPE.unpack_from(buffer)
            if flags:
                raise Unsupported("this gateway reads no compressed messages")
            if length > MAX_MESSAGE:
                raise TooLarge(f"a message may hold {MAX_MESSAGE // MIB} MiB", "body")
            if len(buffer) < (end := _ENVELOPE.size + length):
                break
            yield decode(bytes(buffer[_ENVELOPE.size : end]), shape, "the request's message")
            del buffer[:end]
    if buffer:
        raise InvalidInput("the request ends in the middle of a message")


async def once(data: bytes) -> AsyncIterator[bytes]:
    yield data


class Unary(InSandbox):
    """A call with one message each way, and no envelopes."""

    async def find_kernel(self) -> None:
        await super().find_kernel()
        if "json" not in self.request.headers.get("Content-Type", ""):
            raise Unsupported("this gateway speaks Connect only with its JSON codec")

    def refuse_as_envd(self, status: int, problem: Problem) -> None:
        if _is_from_the_proxy(status, problem):
            super().refuse_as_envd(status, problem)
        else:
            code, status = _CODES.get(status, _INTERNAL)
            self.send_failure(status, {"code": code, "message": problem.message})

    def send_failure(self, status: int, error: dict[str, str]) -> None:
        self.send(status, error)


class Streaming(Unary, Sending):
    """A call that is answered with envelopes."""

    keepalive: object = None  # the message that says nothing, if the call has one

    @property
    def timeout(self) -> float | None:
        """The seconds that the caller allows, from the start of its request."""
        milliseconds = self._number_in("Connect-Timeout-Ms")
        return milliseconds / 1000 if milliseconds else None

    async def message(self, shape: type[T]) -> T:
        """The request, if it is one message."""
        async for found in messages(once(bytes(self.content)), shape):
            return found
        raise InvalidInput("the request has no message")

    async def answer(self, work: Coroutine[Any, Any, None]) -> None:
        """Do `work`, which may `say` things, and end the stream."""
        self._saying = asyncio.Lock()  # Tornado lets only one task wait for a write
        self.set_header("Content-Type", "application/connect+json")
        try:
            await self.unless_hung_up(self._in_time(work))
        except WarmcellError as error:
            if not self.has_begun:
                raise
            cause = Unavailable("the sandbox was killed during this call") if self.has_gone else error
            code, status = _CODES.get(cause.status, _INTERNAL)
            self.send_failure(status, {"code": code, "message": str(cause)})
        else:
            self.finish(envelope({}, END))

    async def say(self, message: object) -> None:
        async with self._saying:
            with contextlib.suppress(StreamClosedError):  # the hang-up is about to cancel us
                await self.send_piece(envelope(message))

    def send_failure(self, status: int, error: dict[str, str]) -> None:
        self.details["error"] = error["code"]
        self.set_status(200)
        self.set_header("Content-Type", "application/connect+json")
        self.finish(envelope({"error": error}, END))

    async def _in_time(self, work: Coroutine[Any, Any, None]) -> None:
        keeping_alive = aio.spawn(self._keep_alive())
        try:
            async with asyncio.timeout(self.timeout and self.timeout - self.request.request_time()):
                await work
        except TimeoutError:
            raise TimedOut("the call's `timeout` ran out") from None
        finally:
            keeping_alive.cancel()

    async def _keep_alive(self) -> None:
        while self.keepalive:
            await asyncio.sleep(min(self._number_in("Keepalive-Ping-Interval") or _KEEPALIVE, _KEEPALIVE))
            if self.has_begun:
                await self.say(self.keepalive)

    def _number_in(self, header: str) -> int | None:
        text = self.request.headers.get(header, "")
        return int(text) if text.isascii() and text.isdigit() and len(text) <= 10 else None


def _is_from_the_proxy(status: int, problem: Problem) -> bool:
    """Whether at E2B the request would not have reached envd."""
    return status == 401 or (status == NotRunning.status and problem.code != "GuestError")
