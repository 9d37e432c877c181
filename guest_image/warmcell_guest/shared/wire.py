"""The Link's codec: framing, flow control and the pause handshake, with no I/O.

Host and guest each hold an `Endpoint`. A frame is a six-byte header (kind, lane, payload length) and
a payload. A message is a list of byte strings, cut into frames so that a large one on one lane never
holds up another lane.

    host                          guest
    HELLO, CREDIT...     ->
                         <-       HELLO, CAPABILITIES, CREDIT...
    CAPABILITIES         ->
    MORE..., LAST       <->       MORE..., LAST       one credit for each frame
    STREAM              <->       STREAM              see `streams`
    PAUSE                ->
                         <-       PAUSE               the connection is empty: snapshot, then HELLO again

The guest answers with the lower of the two versions. An agent of version 1 dies of any frame that it does
not know, and has no capabilities. So the host sends nothing new until it has heard the guest's.

A message is delivered when its LAST frame is. One that a PAUSE cuts short is dropped by its receiver
and sent again from its start on the next connection, so nothing is lost or repeated, and neither side
has to remember anything about the other across a snapshot.
"""

import enum
import struct
from collections import deque
from collections.abc import Iterable, Sequence

from warmcell_guest.shared import streams

VERSION = 2
KIB, MIB = 1 << 10, 1 << 20
CHUNK = 64 * KIB
BATCH = 4 * CHUNK  # of frames, in one write
WINDOW = 64  # frames that may be in flight on a lane, or waiting to be popped
MAX_PARTS = 65_536
FILE_CHUNK = MIB

# On vsock, before any frame: the host dials this port, presents a ticket if need be, and is admitted.
VSOCK_PORT = 1024
TICKET_SIZE = 32
VSOCK_ADMITTED = b"+"

Parts = list[bytes]


class Capability(enum.StrEnum):
    """What one side can do that version 1 could not. A name that we do not know is ignored."""

    DURABLE_FILES = "durable-files"  # an upload or a removal is on the disk when it is answered
    STREAMS = "streams"
    PROCESSES = "processes"
    PROJECTS = "projects"
    PACKAGES = "packages"
    PATHS = "full-file-api"  # stat, mkdir, move, ranges and absolute paths
    CELLS = "per-cell-env"  # `env` for one cell, and an interrupt that spares earlier cells' processes
    DOORS = "doors"  # services, the proxy, and connections to the guest's ports
    SHARED_DATA = "saved-states-or-datasets"
    E2B = "kept-home-or-process-timeouts"  # and the helpers in `python.e2b`


class Lane(enum.IntEnum):
    """Lanes in order of priority. AGENT carries calls to the agent; the rest are Jupyter's channels."""

    AGENT = 0
    CONTROL = 1
    STDIN = 2
    SHELL = 3
    IOPUB = 4


MAX_MESSAGE = {
    Lane.AGENT: 2 * FILE_CHUNK,
    Lane.CONTROL: 16 * MIB,
    Lane.STDIN: 16 * MIB,
    Lane.SHELL: 128 * MIB,
    Lane.IOPUB: 128 * MIB,
}


class Kind(enum.IntEnum):
    HELLO = 1
    CREDIT = 2
    MORE = 3
    LAST = 4
    PAUSE = 5
    CAPABILITIES = 6  # names, with spaces between them
    STREAM = 7


class Phase(enum.Enum):
    PAUSED = "paused"
    DIALLING = "dialling"  # the host has sent HELLO, and waits for the guest's and its capabilities
    OPEN = "open"
    PAUSING = "pausing"  # the host has sent PAUSE and waits for the guest's


HEADER = struct.Struct("!BBI")
MAGIC = b"warmcell"
_HELLO = struct.Struct("!8sI")
_COUNT = struct.Struct("!I")
_LENGTHS = {
    Kind.HELLO: range(_HELLO.size, _HELLO.size + 1),
    Kind.CREDIT: range(_COUNT.size, _COUNT.size + 1),
    Kind.MORE: range(CHUNK, CHUNK + 1),  # always full, so that a message cannot be dripped for ever
    Kind.LAST: range(1, CHUNK + 1),
    Kind.PAUSE: range(1),
    Kind.CAPABILITIES: range(4 * KIB),
    Kind.STREAM: range(streams.HEADER.size, streams.HEADER.size + streams.MAX_DATA + 1),
}


class ProtocolError(Exception):
    """The peer broke the protocol. The endpoint must not be used again."""


def frame(kind: Kind, lane: Lane = Lane.AGENT, payload: bytes = b"") -> bytes:
    return HEADER.pack(kind, lane, len(payload)) + payload


def fits(lane: Lane, parts: Sequence[bytes]) -> bool:
    size = _COUNT.size * (len(parts) + 1) + sum(map(len, parts))
    return len(parts) <= MAX_PARTS and size <= MAX_MESSAGE[lane]


def pack(parts: Sequence[bytes]) -> bytes:
    """A message's bytes: the number of parts, the length of each, then the parts."""
    return b"".join([struct.pack(f"!{len(parts) + 1}I", len(parts), *map(len, parts)), *parts])


def unpack(data: bytes | bytearray, max_parts: int = MAX_PARTS) -> Parts:
    count = int.from_bytes(data[: _COUNT.size])
    offset = _COUNT.size * (count + 1)
    if count > max_parts or offset > len(data):
        raise ProtocolError(f"a message of {len(data)} bytes claims {count} parts")
    lengths = struct.unpack_from(f"!{count}I", data, _COUNT.size)
    if offset + sum(lengths) != len(data):
        raise ProtocolError("a message's parts do not add up to its size")
    view, parts = memoryview(data), []
    for length in lengths:
        parts.append(bytes(view[offset : offset + length]))
        offset += length
    return parts


def _frames_in(size: int) -> int:
    return -(-size // CHUNK)


class _Outbound:
    """One lane's messages that have not yet been sent whole."""

    def __init__(self) -> None:
        self.messages: deque[bytes] = deque()
        self.frames = 0
        self.offset = 0  # into the first message
        self.credit = 0

    def next_frame(self, lane: Lane) -> tuple[bytes, memoryview]:
        """Its header and its payload."""
        message = self.messages[0]
        chunk = memoryview(message)[self.offset : self.offset + CHUNK]
        self.credit -= 1
        self.offset += len(chunk)
        if self.offset < len(message):
            return HEADER.pack(Kind.MORE, lane, len(chunk)), chunk
        self.messages.popleft()
        self.frames -= _frames_in(len(message))
        self.offset = 0
        return HEADER.pack(Kind.LAST, lane, len(chunk)), chunk


class _Inbound:
    """One lane's messages that have not yet been popped."""

    def __init__(self) -> None:
        self.messages: deque[tuple[Parts, int]] = deque()
        self.frames = 0
        self.partial = bytearray()
        self.granted = 0

    def top_up(self, lane: Lane) -> bytes:
        """A CREDIT frame once half of the peer's is spent, unless messages are waiting to be popped."""
        credit = WINDOW - self.granted - self.frames
        if credit < WINDOW // 2:
            return b""
        self.granted += credit
        return frame(Kind.CREDIT, lane, _COUNT.pack(credit))


class Endpoint:
    """One end of a Link. It outlives connections.

    After any call that changes it, write what `data_to_send` returns until that is empty.
    """

    def __init__(self, *, host: bool, capabilities: Iterable[str] = Capability) -> None:
        self.phase = Phase.PAUSED
        self.capabilities: frozenset[str] = frozenset()  # those that both sides have
        self.streams = streams.Streams(host=host)
        self._offered = frozenset(capabilities)
        self._awaits_capabilities = False
        self.frames_received = 0
        self._host = host
        self._outbound = {lane: _Outbound() for lane in Lane}
        self._inbound = {lane: _Inbound() for lane in Lane}
        self._buffer = bytearray()
        self._urgent = bytearray()

    def dial(self) -> None:
        """Host only: begin a new connection."""
        self._greet(VERSION)
        self.phase = Phase.DIALLING

    def pause(self) -> None:
        """Host only: ask for silence. The connection is empty once `phase` is PAUSED."""
        self._fall_silent()
        self.phase = Phase.PAUSING

    def send(self, lane: Lane, parts: Sequence[bytes]) -> None:
        """Queue a message, in any phase. Check `has_room` first to keep the queue bounded."""
        if not fits(lane, parts):
            raise ValueError(f"a {lane.name.lower()} message may hold {MAX_MESSAGE[lane] // MIB} MiB")
        outbound, message = self._outbound[lane], pack(parts)
        outbound.messages.append(message)
        outbound.frames += _frames_in(len(message))

    def has_room(self, lane: Lane) -> bool:
        return self._outbound[lane].frames < WINDOW

    def unsent(self, lane: Lane) -> list[Parts]:
        """The lane's messages that have not been sent whole."""
        return [unpack(message) for message in self._outbound[lane].messages]

    def has_message(self, lane: Lane) -> bool:
        return bool(self._inbound[lane].messages)

    def pop(self, lane: Lane) -> Parts:
        """Take the lane's next message, which lets the peer send more."""
        inbound = self._inbound[lane]
        parts, frames = inbound.messages.popleft()
        inbound.frames -= frames
        return parts

    @property
    def owed_data(self) -> bool:
        """Whether the peer has begun a frame or a message and is free to go on with it."""
        return bool(self._buffer) or any(lane.partial and lane.granted for lane in self._inbound.values())

    def data_to_send(self) -> bytes:
        pieces: list[bytes | bytearray | memoryview] = [self._urgent]
        size, self._urgent = len(self._urgent), bytearray()
        # Credit is given only here, so a peer that does not read gets none.
        if self.phase in (Phase.OPEN, Phase.DIALLING):
            for lane, inbound in self._inbound.items():
                pieces.append(inbound.top_up(lane))
        if self.phase is Phase.OPEN:
            for lane, outbound in self._outbound.items():
                while outbound.messages and outbound.credit and size < BATCH:
                    pieces += outbound.next_frame(lane)
                    size += HEADER.size + len(pieces[-1])
            # Their turn comes even behind a lane that is never empty.
            while size < 2 * BATCH and (payload := self.streams.next_payload()):
                pieces += HEADER.pack(Kind.STREAM, Lane.AGENT, len(payload)), payload
                size += HEADER.size + len(payload)
        return b"".join(pieces)

    def receive_data(self, data: bytes) -> None:
        """Take bytes from the connection. A bad header is refused before its payload is waited for."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= HEADER.size:
            kind, lane, length = HEADER.unpack_from(buffer)
            if kind not in _LENGTHS or lane not in MAX_MESSAGE:
                raise ProtocolError(f"a frame has the unknown kind {kind} or lane {lane}")
            if length not in _LENGTHS[kind]:
                raise ProtocolError(f"a {Kind(kind).name} frame claims {length} bytes")
            end = HEADER.size + length
            if len(buffer) < end:
                return
            payload = buffer[HEADER.size : end]
            del buffer[:end]
            self.frames_received += 1
            self._on_frame(Kind(kind), Lane(lane), payload)

    def _on_frame(self, kind: Kind, lane: Lane, payload: bytearray) -> None:
        if not self._expects(kind):
            raise ProtocolError(
                f"an unasked-for {kind.name} frame came while the link was {self.phase.value}"
            )
        if kind is Kind.HELLO:
            self._on_hello(*_HELLO.unpack(payload))
        elif kind is Kind.CAPABILITIES:
            self._on_capabilities(payload.decode(errors="replace").split())
        elif kind is Kind.PAUSE:
            self._on_pause()
        elif kind is Kind.CREDIT:
            self._on_credit(lane, int.from_bytes(payload))
        elif kind is Kind.STREAM:
            try:
                self.streams.receive(bytes(payload))
            except streams.Violation as error:
                raise ProtocolError(str(error)) from None
        else:
            self._on_chunk(lane, payload, last=kind is Kind.LAST)

    def _expects(self, kind: Kind) -> bool:
        if kind is Kind.CAPABILITIES:
            return self._awaits_capabilities
        if kind is Kind.HELLO:
            is_new = self.phase is (Phase.DIALLING if self._host else Phase.PAUSED)
            return is_new and not self._awaits_capabilities
        if kind is Kind.PAUSE:
            return self.phase is (Phase.PAUSING if self._host else Phase.OPEN)
        is_agreed = kind is not Kind.STREAM or Capability.STREAMS in self.capabilities
        return is_agreed and self.phase in (Phase.OPEN, Phase.PAUSING)

    def _on_hello(self, magic: bytes, version: int) -> None:
        if magic != MAGIC:
            raise ProtocolError("the peer does not speak warmcell's protocol")
        if not self._host:
            version = min(version, VERSION)
            self._greet(version)
        elif not 1 <= version <= VERSION:
            raise ProtocolError(f"the guest speaks version {version} of the link, and this host {VERSION}")
        self.capabilities, self._awaits_capabilities = frozenset(), version > 1
        if self._awaits_capabilities:
            self._urgent += frame(Kind.CAPABILITIES, payload=" ".join(sorted(self._offered)).encode())
        if not (self._host and self._awaits_capabilities):
            self.phase = Phase.OPEN

    def _on_capabilities(self, names: list[str]) -> None:
        self.capabilities, self._awaits_capabilities = self._offered.intersection(names), False
        self.streams.is_open = Capability.STREAMS in self.capabilities
        self.phase = Phase.OPEN

    def _fall_silent(self) -> None:
        """Send all that streams have been given, and then PAUSE."""
        while payload := self.streams.next_payload():
            self._urgent += frame(Kind.STREAM, payload=payload)
        self.streams.is_open = False
        self._urgent += frame(Kind.PAUSE)

    def _on_pause(self) -> None:
        if not self._host:
            self._fall_silent()
        self.phase, self._awaits_capabilities = Phase.PAUSED, False
        self.streams.reset_all(streams.PAUSED)
        for outbound in self._outbound.values():
            outbound.offset = outbound.credit = 0
        for inbound in self._inbound.values():
            inbound.partial, inbound.granted = bytearray(), 0

    def _on_credit(self, lane: Lane, credit: int) -> None:
        outbound = self._outbound[lane]
        if not 0 < credit <= WINDOW - outbound.credit:
            raise ProtocolError(f"an unasked-for credit of {credit} frames came on {lane.name.lower()}")
        outbound.credit += credit

    def _on_chunk(self, lane: Lane, chunk: bytearray, *, last: bool) -> None:
        inbound, name = self._inbound[lane], lane.name.lower()
        if not inbound.granted:
            raise ProtocolError(f"a frame came on {name} without credit")
        if len(inbound.partial) + len(chunk) > MAX_MESSAGE[lane]:
            raise ProtocolError(f"a message on {name} is over the limit of {MAX_MESSAGE[lane] // MIB} MiB")
        inbound.granted -= 1
        inbound.partial += chunk
        if last:
            frames = _frames_in(len(inbound.partial))
            inbound.messages.append((unpack(inbound.partial), frames))
            inbound.frames += frames
            inbound.partial = bytearray()

    def _greet(self, version: int) -> None:
        self._urgent += frame(Kind.HELLO, payload=_HELLO.pack(MAGIC, version))
