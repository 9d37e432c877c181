"""Jupyter messages as they pass through the host.

The four JSON parts are checked, but stay bytes: an output is never built into Python objects unless
something on the host needs to look inside it.
"""

import builtins
import dataclasses
import datetime
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Self, TypeVar

import msgspec

from warmcell._util.units import KIB
from warmcell.errors import InvalidInput
from warmcell_guest.shared.wire import Lane, Parts

T = TypeVar("T")

DELIMITER = b"<IDS|MSG>"
MAX_HEADER = 64 * KIB


class _Object(msgspec.Struct):
    """Decoding into this checks a JSON object and keeps none of it."""


class _Header(msgspec.Struct):
    msg_id: str
    msg_type: str


class _Parent(msgspec.Struct):
    msg_id: str | None = None


def decode(data: bytes, shape: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(data, type=shape)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise InvalidInput(f"{what} is malformed: {error}") from None


def timestamp(unix_time: float | None = None) -> str:
    """Jupyter's gateway client insists on both the fraction and the Z."""
    moment = datetime.datetime.fromtimestamp(time.time() if unix_time is None else unix_time, datetime.UTC)
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def guest_timestamp(unix_time: float) -> str:
    """Format a time that a guest has given, which may be outside any calendar."""
    return timestamp(min(max(unix_time, 0), 2**35))


def _as_utf8(part: bytes) -> bytes:
    # ipykernel writes a lone surrogate as the byte it stands for, and leaves the repair to readers.
    return part if part.isascii() else part.decode(errors="replace").encode()


@dataclasses.dataclass(slots=True)
class Message:
    lane: Lane
    route: Parts  # ZMQ's routing identities; on IOPUB, the topic
    header: bytes
    parent: bytes
    metadata: bytes
    content: bytes
    buffers: Parts
    id: str
    type: str
    parent_id: str | None

    @classmethod
    def parse(cls, lane: Lane, route: Sequence[bytes], body: Sequence[bytes]) -> Self:
        """`body` is the header, parent header, metadata and content, then any buffers."""
        if len(body) < 4:
            raise InvalidInput("a message needs a header, a parent header, metadata and content")
        header, parent, metadata, content = map(_as_utf8, body[:4])
        if max(len(header), len(parent)) > MAX_HEADER:
            raise InvalidInput(f"a message's header is over the limit of {MAX_HEADER // KIB} KiB")
        names = decode(header, _Header, "a message's header")
        parent_id = decode(parent, _Parent, "a message's parent header").msg_id
        decode(metadata, _Object, "a message's metadata")
        decode(content, _Object, "a message's content")
        parts = (header, parent, metadata, content, list(body[4:]))
        return cls(lane, list(route), *parts, names.msg_id, names.msg_type, parent_id)

    @classmethod
    def from_parts(cls, lane: Lane, parts: Parts) -> Self:
        route, _, body = split(parts)
        return cls.parse(lane, route, body)

    @classmethod
    def new(
        cls,
        lane: Lane,
        type: str,
        content: Mapping[str, object],
        *,
        session: str,
        parent: bytes = b"{}",
        route: Sequence[bytes] = (),
        metadata: Mapping[str, object] = {},
    ) -> Self:
        header = {
            "msg_id": uuid.uuid4().hex,
            "msg_type": type,
            "session": session,
            "username": "user",
            "date": timestamp(),
            "version": "5.3",
        }
        return cls.parse(
            lane,
            route,
            [
                msgspec.json.encode(header),
                parent,
                msgspec.json.encode(metadata),
                msgspec.json.encode(content),
            ],
        )

    @property
    def signed_parts(self) -> Parts:
        return [self.header, self.parent, self.metadata, self.content]

    @property
    def size(self) -> int:
        return sum(8 + len(part) for part in self.to_parts())

    def to_parts(self, signature: bytes = b"") -> Parts:
        return [*self.route, DELIMITER, signature, *self.signed_parts, *self.buffers]

    def read(self, shape: builtins.type[T]) -> T:
        """The content, or as much of it as `shape` asks for."""
        return decode(self.content, shape, "a message's content")


def split(parts: Parts) -> tuple[Parts, bytes, Parts]:
    """A ZMQ message's route, signature and body."""
    if DELIMITER not in parts[:-1]:
        raise InvalidInput("a message has no delimiter and signature")
    at = parts.index(DELIMITER)
    return parts[:at], parts[at + 1], parts[at + 2 :]
