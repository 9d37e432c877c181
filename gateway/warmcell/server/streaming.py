"""Bases for routes whose request or answer is streamed, at the pace of the slower side."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec
from tornado.iostream import StreamClosedError

from warmcell._util import aio
from warmcell._util.units import MIB
from warmcell.errors import WarmcellError
from warmcell.execution import Event, Listener
from warmcell.models import NDJSON, Problem
from warmcell.server.base import Handler

BYTES = "application/octet-stream"
UPLOAD_TIMEOUT = 60.0  # seconds that an upload may send nothing

ByteSink = Callable[[bytes], Awaitable[None]]


class Sending(Handler):
    """A route that answers a piece at a time."""

    has_begun = False

    @property
    def wants_events(self) -> bool:
        return NDJSON in self.request.headers.get("Accept", "")

    async def send_events(self, run: Callable[[Listener], Awaitable[Event]]) -> None:
        """Answer in NDJSON: each event that `run` hears, and then the one that it returns."""
        self.set_header("Content-Type", NDJSON)
        try:
            last = await run(self.send_event)
        except WarmcellError as error:
            if not self.has_begun:
                raise
            last = {"type": "problem", "status": error.status, **msgspec.to_builtins(Problem.of(error))}
        await self.send_event(last)

    async def send_bytes(self, run: Callable[[ByteSink], Awaitable[None]]) -> None:
        """Answer with the bytes that `run` gives."""
        # Whatever a guest has put in them, a browser must not show them as our page.
        self.set_header("Content-Type", BYTES)
        self.set_header("Content-Disposition", "attachment")
        try:
            await run(self.send_piece)
        except (WarmcellError, StreamClosedError):
            if not self.has_begun:
                raise
            self.abort()

    def abort(self) -> None:
        """Hang up, where it is too late for a status. The client finds the body short."""
        self.cut_off()
        self.depart()
        self.detach()

    async def send_event(self, event: object) -> None:
        line = msgspec.json.encode(event)
        for character in "\x85\u2028\u2029":  # at which httpx and others would end a line
            line = line.replace(character.encode(), b"\\u%04x" % ord(character))
        with contextlib.suppress(StreamClosedError):  # the hang-up is about to cancel us
            await self.send_piece(line + b"\n")

    async def send_piece(self, data: bytes) -> None:
        self.set_header("X-Accel-Buffering", "no")  # or nginx would hold it back
        self.has_begun = True
        self.write(data)
        await asyncio.shield(self.flush())  # Tornado's futures must not be cancelled


class Receiving(Handler):
    """A route whose body of BYTES is used as it comes. Tornado pushes it, and `consume` pulls."""

    body_timeout = None
    _consumer: asyncio.Task[None] | None = None
    _silence: asyncio.TimerHandle | None = None
    _chunk: bytes | None = None
    _wants_more = _has_ended = False

    async def consume(self, chunks: AsyncIterator[bytes]) -> None:
        raise NotImplementedError

    async def consumed(self) -> None:
        """Say that the body has ended, and wait for `consume`."""
        assert self._consumer is not None
        self._has_ended = True
        self._changes.notify()
        await self._consumer

    async def body_limit(self) -> int:
        return (await self.kernel.describe()).warmcell.size["disk_mib"] * MIB

    async def begin(self) -> None:
        self._changes = aio.Notifier()
        if self.operation and self.operation.takes == BYTES:
            self._consumer = aio.spawn(self.consume(self._chunks()), logged=False)
            self._consumer.add_done_callback(lambda _: self._changes.notify())
            await self._until_wanted()
            if self._consumer.done():
                self._consumer.result()
        self._expect_more(True)

    def take(self, chunk: bytes) -> Awaitable[None] | None:
        return self._hand_over(chunk) if self._consumer else super().take(chunk)

    async def _hand_over(self, chunk: bytes) -> None:
        """After a failure the rest is read and dropped, since few clients listen while they send."""
        self._expect_more(False)  # time that the guest takes is not the client's
        self._chunk, self._wants_more = chunk, False
        self._changes.notify()
        await self._until_wanted()
        self._expect_more(True)

    def depart(self) -> None:
        super().depart()
        self._expect_more(False)
        if self._consumer:
            self._consumer.cancel()

    async def _until_wanted(self) -> None:
        await self._changes.until(lambda: self._wants_more or not self._consumer or self._consumer.done())

    async def _chunks(self) -> AsyncIterator[bytes]:
        while True:
            self._wants_more = True
            self._changes.notify()
            await self._changes.until(lambda: self._chunk is not None or self._has_ended)
            chunk, self._chunk = self._chunk, None
            if chunk is None:
                return
            yield chunk

    def _expect_more(self, expecting: bool) -> None:
        if self._silence:
            self._silence.cancel()
        if expecting:
            self._silence = asyncio.get_running_loop().call_later(UPLOAD_TIMEOUT, self._on_silence)

    def _on_silence(self) -> None:
        if not self.has_whole_body:
            self.cut_off()
