"""The host's end of the Link: `wire.Endpoint` on a socket or two pipes, and calls to the agent.

A guest that breaks the protocol, or hangs, breaks its Link and nothing else. One that is only slow does not:
a late answer is waited for as long as the agent answers pings or its VM is computing.
"""

import asyncio
import dataclasses
import errno
import io
import itertools
import socket
import time
from collections.abc import Callable, Iterator
from types import NoneType
from typing import Any, NamedTuple, TypeVar, cast, get_args

import msgspec

from warmcell._util import aio, text
from warmcell.errors import GuestError, InvalidInput, LimitExceeded, LinkError, Unavailable, Unsupported
from warmcell.link.stream import Stream
from warmcell.protocol.message import decode
from warmcell_guest.shared import calls, streams, wire
from warmcell_guest.shared.requests import Call, Request, StreamRequest
from warmcell_guest.shared.streams import Reset
from warmcell_guest.shared.wire import Capability, Lane, Parts, Phase

T = TypeVar("T")

TIMEOUT = 60.0  # seconds that a guest may show no sign of life while it owes an answer, or a frame
MAX_WAIT = 600.0  # for an answer from a guest that is at work. Then the call fails, and the guest lives
MAX_CALLS = 256  # that the agent has not answered

_AT_WORK = 0.01  # of one processor; an idle VM uses a fifth of that
_PING = calls.CpuSeconds.wire_name


class Pipes(NamedTuple):
    reader: int
    writer: int


Connection = socket.socket | Pipes


class Exit(msgspec.Struct):
    code: int
    out_of_memory: bool

    @property
    def explanation(self) -> str:
        if self.out_of_memory:
            return "the kernel ran out of memory; raise the `memory_mib` setting, or hold less data at once"
        if self.code < 0:
            return f"the kernel process was ended by signal {-self.code}"
        return f"the kernel process exited with status {self.code}"


class _Answer(msgspec.Struct):
    id: int = 0
    result: msgspec.Raw = msgspec.Raw(b"null")
    error: str | None = None
    errno: int | None = None
    exit: Exit | None = None


@dataclasses.dataclass
class _Call:
    name: str
    answer: tuple[_Answer, Parts] | None = None


class Link(asyncio.Protocol):
    """The connection to one guest's agent. What is queued while it is paused waits for the next `dial`."""

    def __init__(
        self, cpu_seconds: Callable[[], float] = float, is_paused: Callable[[], bool] = bool
    ) -> None:
        """The arguments tell what the guest's VM has used, and whether the host is holding it still."""
        self.fault: str | None = None
        self.exit: Exit | None = None  # how ipykernel ended, once it has
        self.changes = aio.Notifier()
        self.on_stream: Callable[[Stream], None] = Stream.refuse  # takes over each that the guest opens
        self._cpu_seconds = cpu_seconds
        self._is_paused = is_paused
        self._endpoint = wire.Endpoint(host=True)
        self._transport: asyncio.WriteTransport | None = None
        self._reading_pipe: asyncio.ReadTransport | None = None
        self._congested = False
        self._call_ids = itertools.count(1)
        self._streams: set[Stream] = set()  # that someone here holds
        self._calls: dict[int, _Call] = {}  # until they are answered, even if the caller has given up
        self._stall_timer: asyncio.TimerHandle | None = None
        self._frames_at_timer = 0
        self._messages_sent = 0

    @property
    def traffic(self) -> int:
        """A count that grows whenever either side says something."""
        return self._messages_sent + self._endpoint.frames_received

    @property
    def is_serving_calls(self) -> bool:
        """Whether the agent has work from us, pings aside."""
        return not self.fault and any(call.name != _PING for call in self._calls.values())

    @property
    def has_streams(self) -> bool:
        """Whether any is open that counts as work."""
        return any(stream.is_open and stream.is_work for stream in self._streams)

    @property
    def has_connections(self) -> bool:
        """Whether any is open at all, which a snapshot would reset."""
        return any(stream.is_open for stream in self._streams)

    async def dial(self, connection: Connection, timeout: float | None = None) -> None:
        """Take over `connection` and greet the agent."""
        loop = asyncio.get_running_loop()
        if isinstance(connection, Pipes):
            reader, writer = io.FileIO(connection.reader), io.FileIO(connection.writer, "w")
            self._reading_pipe, _ = await loop.connect_read_pipe(lambda: self, reader)
            self._transport, _ = await loop.connect_write_pipe(lambda: self, writer)
        else:
            self._transport, _ = await loop.create_connection(lambda: self, sock=connection)
        self._congested = False
        self._endpoint.dial()
        self._flush()
        await self._expect(lambda: self._endpoint.phase is Phase.OPEN, "the handshake", timeout)

    async def quiesce(self) -> None:
        """Empty the connection both ways and hang up, ready for a snapshot. This resets every stream."""
        await self._wait_while_alive(lambda: not self._calls, "its last calls", TIMEOUT, ping=False)
        self._endpoint.pause()
        self._flush()
        await self._expect(lambda: self._endpoint.phase is Phase.PAUSED, "a pause")
        self._hang_up()

    def close(self, reason: str = "the link was closed") -> None:
        self.fault = self.fault or reason
        self._endpoint.streams.reset_all(Reset(errno.ECONNRESET, self.fault))
        self._hang_up()
        self.changes.notify()

    def reset(self) -> None:
        """Forget all that was sent and heard, for a guest that goes on from a snapshot."""
        self._hang_up()
        self._endpoint.streams.reset_all(streams.PAUSED)
        self._endpoint = wire.Endpoint(host=True)
        self.fault = self.exit = None
        self._calls.clear()
        self.changes.notify()

    def unsent(self, lane: Lane) -> list[Parts]:
        return self._endpoint.unsent(lane)

    def has_room(self, lane: Lane) -> bool:
        return self._endpoint.has_room(lane)

    def send(self, lane: Lane, parts: Parts) -> None:
        self._endpoint.send(lane, parts)
        self._messages_sent += 1
        self._flush()

    async def receive(self, lane: Lane) -> Parts:
        """The lane's next message. What arrived before a fault is still delivered."""
        await self.changes.until(lambda: self._endpoint.has_message(lane) or self.fault)
        if not self._endpoint.has_message(lane):
            raise LinkError(self.fault)
        parts = self._endpoint.pop(lane)
        self._flush()
        return parts

    def drain(self, lane: Lane) -> Iterator[Parts]:
        """The messages that have come, without waiting for more."""
        while self._endpoint.has_message(lane):
            yield self._endpoint.pop(lane)

    def supports(self, capability: Capability | None) -> bool:
        """Whether the agent that was last dialled has it."""
        return capability is None or capability in self._endpoint.capabilities

    async def call(self, request: Call[T], timeout: float | None = None) -> T:
        """Ask the agent, and check its answer. `timeout` is how long it may show no sign of life."""
        if len(self._calls) >= MAX_CALLS and not self.fault:
            raise Unavailable(f"the kernel's agent has {MAX_CALLS} requests waiting; let it catch up")
        call = self._send_call(request)
        await self._wait_while_alive(lambda: call.answer, call.name, timeout or TIMEOUT)
        assert call.answer is not None
        answer, parts = call.answer
        if answer.error is not None:
            raise GuestError(text.one_line(answer.error), answer.errno)
        shape = _result_type(request)
        if shape is bytes:
            return cast(T, b"".join(parts))
        try:
            return decode(bytes(answer.result), cast("type[T]", shape), f"its answer to {call.name}")
        except InvalidInput as error:
            raise self.reject(error) from None

    async def wake(self) -> None:
        """Set the guest's clock. That takes no time, so work in the VM does not excuse a late answer."""
        call = self._send_call(calls.Wake(now_ns=time.time_ns()))
        await self._expect(lambda: call.answer, call.name)

    def open_stream(self, request: StreamRequest) -> Stream:
        """A new stream to the agent, which must be running. Use it in a `with` block."""
        self.require(request.needs)
        if not self._endpoint.streams.can_open:
            raise LimitExceeded(
                f"a kernel may have {streams.MAX_FROM_HOST} streams open at once; close one", "streams"
            )
        return self._stream(self._endpoint.streams.open(msgspec.json.encode(request.encode()[0])))

    def reject(self, cause: object) -> LinkError:
        """Break the Link over something that the guest sent."""
        self.close(f"the guest broke the protocol: {text.one_line(str(cause))}")
        return LinkError(self.fault)

    def require(self, capability: Capability | None) -> None:
        if self.fault:
            raise LinkError(self.fault)
        if not self.supports(capability):
            raise Unsupported(
                f"this kernel began under an earlier warmcell, which had no {capability}; "
                "restart this kernel to use it"
            )

    def _send_call(self, request: Request) -> _Call:
        self.require(request.needs)
        number, (header, data) = next(self._call_ids), request.encode()
        try:
            self.send(Lane.AGENT, [msgspec.json.encode({"id": number, **header}), *data])
        except ValueError as error:
            raise InvalidInput(f"this cannot be sent to the kernel's agent: {error}") from None
        self._calls[number] = _Call(request.wire_name)
        return self._calls[number]

    def _stream(self, end: streams.Stream) -> Stream:
        stream = Stream(end, self.changes, self._flush_stream, self._streams.discard)
        self._streams.add(stream)
        self._flush_stream()
        return stream

    def _flush_stream(self) -> None:
        self._messages_sent += 1
        self._flush()

    async def _wait_while_alive(
        self, condition: Callable[[], object], what: str, timeout: float, *, ping: bool = True
    ) -> None:
        """Halfway through `timeout` we ping the agent, and begin to look for signs of life."""
        give_up_at, interval = time.monotonic() + MAX_WAIT, timeout / 2
        frames, cpu_seconds = None, 0.0
        while not await self.changes.until(lambda: condition() or self.fault, interval):
            if self._is_paused():
                give_up_at, frames = time.monotonic() + MAX_WAIT, None
                continue
            used = self._cpu_seconds()
            if frames == self._endpoint.frames_received and used - cpu_seconds < _AT_WORK * interval:
                self.close(f"the guest stalled: it did not answer {what} in {timeout:g} s")
            elif time.monotonic() > give_up_at:
                raise Unavailable(f"the kernel's agent is still at work on {what}, after {MAX_WAIT:g} s")
            elif ping and all(call.name != _PING for call in self._calls.values()):
                self._send_call(calls.CpuSeconds())
            frames, cpu_seconds = self._endpoint.frames_received, used
        if not condition():
            raise LinkError(self.fault)

    async def _expect(self, condition: Callable[[], object], what: str, timeout: float | None = None) -> None:
        """For what takes a healthy guest no time. Only a pause of our own making is an excuse."""
        timeout, halves = timeout or TIMEOUT, 0
        while not await self.changes.until(lambda: condition() or self.fault, timeout / 2):
            halves = -1 if self._is_paused() else halves + 1
            if halves == 2:
                self.close(f"the guest stalled: it did not answer {what} in {timeout:g} s")
        if not condition():
            raise LinkError(self.fault)

    def data_received(self, data: bytes) -> None:
        try:
            self._endpoint.receive_data(data)
            for parts in self.drain(Lane.AGENT):
                self._on_answer(parts)
            while self._endpoint.streams.incoming:
                self.on_stream(self._stream(self._endpoint.streams.incoming.popleft()))
        except (wire.ProtocolError, InvalidInput) as error:
            self.reject(error)
        self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._endpoint.phase is not Phase.PAUSED:
            self.close("the VM closed its link")

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False
        self._flush()

    def _on_answer(self, parts: Parts) -> None:
        answer = decode(parts[0] if parts else b"", _Answer, "the agent's answer")
        if answer.exit and not self.exit:
            self.exit = answer.exit
        elif answer.id in self._calls:
            self._calls.pop(answer.id).answer = (answer, parts[1:])
        else:
            raise wire.ProtocolError("an unasked-for answer came from the agent")

    def _flush(self) -> None:
        while self._transport and not self._congested and (data := self._endpoint.data_to_send()):
            self._transport.write(data)
        self._watch_for_stall()
        self.changes.notify()

    def _watch_for_stall(self) -> None:
        owed, frames = self._transport and self._endpoint.owed_data, self._endpoint.frames_received
        if self._stall_timer and (not owed or frames != self._frames_at_timer):
            self._stall_timer.cancel()
            self._stall_timer = None
        if owed and not self._stall_timer:
            self._stall_timer = asyncio.get_running_loop().call_later(TIMEOUT, self._on_stall)
            self._frames_at_timer = frames

    def _on_stall(self) -> None:
        self._stall_timer = None
        if self._is_paused() or self.is_serving_calls:  # then that call's own wait is the judge
            self._watch_for_stall()
        else:
            self.close(f"the guest stalled: it left a message unfinished for {TIMEOUT:g} s")

    def _hang_up(self) -> None:
        transport, pipe, self._transport, self._reading_pipe = self._transport, self._reading_pipe, None, None
        for end in filter(None, (transport, pipe)):
            end.set_protocol(asyncio.Protocol())  # its last callbacks are not about the next connection
        if transport and not transport.is_closing():
            transport.abort()
        if pipe:
            pipe.close()
        self._watch_for_stall()


def _result_type(call: Any) -> Any:
    [shape] = get_args(call.__orig_bases__[0])
    return None if shape is NoneType else shape
