"""The format of an Archive's disk.

    block 0    "warmcell files 2\\n", then the offset, length and SHA-256 of the index's last segment
    the rest   segments of the index, and chunks of files
    a chunk    a bit for each block in 1 MiB of a file, then the blocks that are not zeros
    a segment  JSON: {"previous": [offset, length, SHA-256] or null,
                      "nodes": [[id, mode, size, modified_ns, [[offset, length], ...], link's target], ...],
                      "names": [[folder's id, name, id or 0 for none], ...]}

A later segment overrides an earlier one. The root's id is 1, and a node that it does not lead to is unused.

Version 1, which is still read, has the same chunks, and its whole index in one piece:
{path: [mode, size, modified_ns, chunks, a link's target or an earlier path of the same file]}.
"""

import dataclasses
import errno
import hashlib
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

from warmcell_guest.gvisor.space import Span
from warmcell_guest.shared.gvisor_abi import ARCHIVE_HEADER, CHUNK_MAP
from warmcell_guest.shared.wire import KIB, MIB

FORMAT = b"warmcell files 2\n"
BLOCK = 4 * KIB
CHUNK = MIB
ROOT, NOTHING = 1, 0  # ids

_FORMAT_1 = b"warmcell files 1\n"
_ZEROS = bytes(CHUNK)
_ZERO_BLOCK = bytes(BLOCK)
_encode = json.JSONEncoder(separators=(",", ":")).encode

Name = tuple[int, str, int]  # a folder's id, a name in it, and the id that it stands for


class Record(NamedTuple):
    """What the index says of one node."""

    id: int
    mode: int
    size: int
    modified_ns: int
    chunks: list[Span]  # one with no length is all zeros
    target: str

    def encode(self) -> str:
        return _encode(self)

    @classmethod
    def decode(cls, text: str) -> Self:
        return cls.of(*json.loads(text))

    @classmethod
    def of(cls, id: int, mode: int, size: int, modified_ns: int, chunks: Any, target: str) -> Self:
        """From JSON's values."""
        return cls(id, mode, size, modified_ns, [(offset, length) for offset, length in chunks], target)


class Pointer(NamedTuple):
    """Where a segment is, and what must be found there."""

    offset: int
    length: int
    sha256: str

    @classmethod
    def to(cls, segment: bytes, offset: int) -> Self:
        return cls(offset, len(segment), hashlib.sha256(segment).hexdigest())


@dataclasses.dataclass
class Index:
    """All that a disk's index says."""

    records: dict[int, Record] = dataclasses.field(default_factory=dict)
    children: dict[int, dict[str, int]] = dataclasses.field(default_factory=dict)  # ids, by folder and name
    segments: list[Pointer] = dataclasses.field(default_factory=list)  # oldest first
    is_version_1: bool = False


def encode_header(last: Pointer) -> bytes:
    return ARCHIVE_HEADER.pack(FORMAT, last.offset, last.length, bytes.fromhex(last.sha256))


def encode_segment(previous: Pointer | None, records: Iterable[str], names: list[Name]) -> bytes:
    """The records are encoded already."""
    return (
        f'{{"previous":{_encode(previous)},"nodes":[{",".join(records)}],"names":{_encode(names)}}}'.encode()
    )


def read_index(disk: int) -> Index:
    header = os.pread(disk, ARCHIVE_HEADER.size, 0).ljust(ARCHIVE_HEADER.size)
    version, offset, length, digest = ARCHIVE_HEADER.unpack(header)
    pointer = Pointer(offset, length, digest.hex())
    if version == _FORMAT_1:
        return _read_version_1(disk, pointer)
    if version != FORMAT:
        raise _damaged()
    index = Index()
    while True:  # from the newest back, so the first word on anything stands
        index.segments.append(pointer)
        segment = _read_segment(disk, pointer)
        for values in segment["nodes"]:
            index.records.setdefault(values[0], Record.of(*values))
        for folder, name, id in segment["names"]:
            index.children.setdefault(folder, {}).setdefault(name, id)
        if not segment["previous"]:
            index.segments.reverse()
            return index
        pointer = Pointer(*segment["previous"])


def encode_chunk(data: bytes) -> bytes:
    """Leave out the blocks of zeros, so that holes take no more of the disk than of the workspace."""
    if data == _ZEROS:
        return b""
    kept = "".join("10"[data.startswith(_ZERO_BLOCK, at)] for at in range(0, len(data), BLOCK))
    runs = (data[run.start() * BLOCK : run.end() * BLOCK] for run in re.finditer("1+", kept))
    return b"".join([int(kept.ljust(8 * CHUNK_MAP, "0"), 2).to_bytes(CHUNK_MAP), *runs])


def decode_chunk(chunk: bytes) -> Iterator[tuple[int, bytes]]:
    """Each run of data, with its offset in the chunk's MiB."""
    start = CHUNK_MAP
    for run in re.finditer("1+", f"{int.from_bytes(chunk[:CHUNK_MAP]):0{8 * CHUNK_MAP}b}"):
        end = start + len(run[0]) * BLOCK
        yield run.start() * BLOCK, chunk[start:end]
        start = end


def _read_segment(disk: int, pointer: Pointer) -> Any:
    if pointer.offset + pointer.length > os.fstat(disk).st_size:
        raise _damaged()
    segment = os.pread(disk, pointer.length, pointer.offset)
    if Pointer.to(segment, pointer.offset) != pointer:
        raise _damaged()
    return json.loads(segment)


def _read_version_1(disk: int, pointer: Pointer) -> Index:
    index, ids = Index(segments=[pointer], is_version_1=True), {"": ROOT}
    for id, (path, entry) in enumerate(_read_segment(disk, pointer).items(), start=ROOT + 1):
        record = Record.of(id, *entry)
        if stat.S_ISREG(record.mode) and record.target:
            ids[path] = ids[record.target]
        else:
            ids[path], index.records[id] = id, record
        folder, _, name = path.rpartition("/")
        index.children.setdefault(ids[folder], {})[name] = ids[path]
    return index


def _damaged() -> OSError:
    return OSError(errno.EINVAL, "The disk is damaged, or was written by another backend or a later warmcell")
