"""Jupyter's two ways to put a message in a WebSocket frame. Neither carries a signature.

A frame is given as pieces, most of which are the message's own parts, so that sending it copies nothing.
"""

import itertools
import struct

import msgspec

from warmcell.errors import InvalidInput
from warmcell.protocol.message import Message, decode
from warmcell_guest.shared.wire import MAX_PARTS, Lane, Parts

V1 = "v1.kernel.websocket.jupyter.org"

_CLIENT_LANES = {"shell": Lane.SHELL, "control": Lane.CONTROL, "stdin": Lane.STDIN}
_EMPTY = msgspec.Raw(b"{}")


class _Legacy(msgspec.Struct):
    header: msgspec.Raw
    parent_header: msgspec.Raw = _EMPTY
    metadata: msgspec.Raw = _EMPTY
    content: msgspec.Raw = _EMPTY
    channel: str | None = None


def encode_v1(message: Message) -> bytes:
    return b"".join(v1_pieces(message))


def v1_pieces(message: Message) -> Parts:
    """A count, that many offsets (the last is the end), then the channel, the JSON parts and the buffers."""
    parts = [message.lane.name.lower().encode(), *message.signed_parts, *message.buffers]
    count = len(parts) + 1
    offsets = itertools.accumulate(map(len, parts), initial=8 * (count + 1))
    return [struct.pack(f"<{count + 1}Q", count, *offsets), *parts]


def decode_v1(frame: bytes | str, *, from_kernel: bool = False) -> Message:
    if isinstance(frame, str):
        raise InvalidInput(f"{V1} has only binary frames")
    parts = _cut(frame, _offsets(frame, "<Q"))
    channel = b"".join(parts[:1]).decode(errors="replace")
    return Message.parse(Lane.IOPUB if from_kernel and channel == "iopub" else _lane(channel), [], parts[1:])


def legacy_pieces(message: Message) -> tuple[Parts, bool]:
    """A frame's pieces, and whether it is binary: JSON alone, or a count, offsets, JSON and buffers."""
    extras = {"msg_id": message.id, "msg_type": message.type, "channel": message.lane.name.lower()}
    json = [msgspec.json.encode(extras if message.buffers else {**extras, "buffers": []}).removesuffix(b"}")]
    for name, part in zip(_Legacy.__struct_fields__, message.signed_parts, strict=False):
        json += [f',"{name}":'.encode(), part]
    json.append(b"}")
    if not message.buffers:
        return json, False
    lengths = [sum(map(len, json)), *map(len, message.buffers)]
    offsets = itertools.accumulate(lengths[:-1], initial=4 * (len(lengths) + 1))
    return [struct.pack(f"!{len(lengths) + 1}I", len(lengths), *offsets), *json, *message.buffers], True


def decode_legacy(frame: bytes | str) -> Message:
    parts = [frame.encode()] if isinstance(frame, str) else _cut(frame, [*_offsets(frame, "!I"), len(frame)])
    body = decode(parts[0], _Legacy, "a message")
    optional = (bytes(part) for part in (body.parent_header, body.metadata, body.content))
    json_parts = [bytes(body.header), *(b"{}" if part == b"null" else part for part in optional)]
    return Message.parse(_lane(body.channel or "shell"), [], [*json_parts, *parts[1:]])


def _lane(channel: str) -> Lane:
    if channel not in _CLIENT_LANES:
        raise InvalidInput(f"a client can send on shell, control or stdin, not on {channel[:20]!r}")
    return _CLIENT_LANES[channel]


def _offsets(frame: bytes, word: str) -> list[int]:
    size = struct.calcsize(word)
    count = struct.unpack_from(word, frame)[0] if len(frame) >= size else 0
    if not 0 < count <= min(MAX_PARTS, len(frame) // size - 1):
        raise InvalidInput("a binary frame does not start with a table of its parts")
    return [offset for (offset,) in struct.iter_unpack(word, frame[size : size * (count + 1)])]


def _cut(frame: bytes, offsets: list[int]) -> Parts:
    if offsets != sorted(offsets) or offsets[-1] > len(frame):
        raise InvalidInput("a binary frame's offsets are out of order or past its end")
    return [frame[start:end] for start, end in itertools.pairwise(offsets)]
