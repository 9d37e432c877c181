"""Keeps a file that a cell has written from being stored twice: on the disk, and in the checkpoint.

A page of the checkpoint that a disk also has is left out, and a list says where to find it again. The list
follows its length, and ends with a digest of those pages, since a disk is not authenticated.

The guest wrote the disk's index, so it is only a hint of where to look. The functions here block.
"""

import contextlib
import hashlib
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from warmcell._util.sparse import MAX_EXTENT, PAGE, Extent
from warmcell._util.units import MIB
from warmcell.errors import IntegrityError
from warmcell.machine.gvisor.save_restore import Layout
from warmcell_guest.shared.gvisor_abi import ARCHIVE_HEADER, CHUNK_MAP

_STRIDE = 8 * PAGE  # between the pages of a disk that are looked for. The rest are found by following on
_MAX_INDEX = 32 * MIB
_LENGTH = 8


class _Place(NamedTuple):
    disk: int  # its number
    offset: int


class _Run(msgspec.Struct, array_like=True):
    position: int  # in the checkpoint
    length: int
    place: _Place


class _List(msgspec.Struct):
    runs: list[_Run]
    sha256: bytes


class _Node(msgspec.Struct, array_like=True):
    id: int
    mode: int
    size: int
    modified_ns: int
    chunks: list[tuple[int, int]]


class _Segment(msgspec.Struct):
    previous: tuple[int, int, str] | None
    nodes: list[_Node]


def leave_out(checkpoint: Iterable[Extent], layout: Layout, disks: Sequence[Path]) -> Iterator[Extent]:
    with _opened(disks) as files:
        samples = _samples(files, layout.span // _STRIDE)
        runs, digest = [], hashlib.sha256()
        for position, data in checkpoint:
            kept = at = 0  # in `data`: where what is not yet yielded begins, and where we are looking
            while samples and position < layout.span and at < len(data):
                at += -(position + at) % PAGE
                place = samples.get(zlib.crc32(data[at : at + PAGE]))
                if not place or not (length := _common_length(data[at:], files[place.disk], place.offset)):
                    at += PAGE
                    continue
                if kept < at:
                    yield position + kept, data[kept:at]
                runs.append(_Run(position + at, length, place))
                digest.update(data[at : at + length])
                kept = at = at + length
            if kept < len(data):
                yield position + kept, data[kept:]
    if runs:
        listed = msgspec.msgpack.encode(_List(runs, digest.digest()))
        listed = len(listed).to_bytes(_LENGTH) + listed
        for at in range(0, len(listed), MAX_EXTENT):
            yield layout.left_out + at, listed[at : at + MAX_EXTENT]


def put_back(checkpoint: int, layout: Layout, disks: Sequence[Path]) -> None:
    for position, data in _left_out(checkpoint, layout, disks):
        os.pwrite(checkpoint, data, position)


def check(checkpoint: int, layout: Layout, disks: Sequence[Path]) -> None:
    for _ in _left_out(checkpoint, layout, disks):
        pass


def _left_out(checkpoint: int, layout: Layout, disks: Sequence[Path]) -> Iterator[Extent]:
    if not (length := int.from_bytes(os.pread(checkpoint, _LENGTH, layout.left_out))):
        return
    listed = msgspec.msgpack.decode(os.pread(checkpoint, length, layout.left_out + _LENGTH), type=_List)
    digest = hashlib.sha256()
    with _opened(disks) as files:
        for run in listed.runs:
            data = os.pread(files[run.place.disk], run.length, run.place.offset)
            digest.update(data)
            yield run.position, data
    if digest.digest() != listed.sha256:
        raise IntegrityError(
            f"a disk in {disks[0].parent} has changed since its kernel was suspended. "
            "Put the original back, or restart the kernel"
        )


@contextlib.contextmanager
def _opened(disks: Sequence[Path]) -> Iterator[list[int]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(disk.open("rb")).fileno() for disk in disks]


def _samples(disks: Sequence[int], most: int) -> dict[int, _Place]:
    """Some of the pages of the files on the disks, by their checksums."""
    places = (
        (number, at)
        for number, disk in enumerate(disks)
        for offset, length in _chunks(disk)
        for at in range(offset + CHUNK_MAP, offset + length - PAGE + 1, _STRIDE)
    )
    samples: dict[int, _Place] = {}
    with contextlib.suppress(OSError, OverflowError, ValueError, RecursionError, msgspec.DecodeError):
        for (number, at), _ in zip(places, range(most), strict=False):
            samples.setdefault(zlib.crc32(os.pread(disks[number], PAGE, at)), _Place(number, at))
    return samples


def _chunks(disk: int) -> Iterator[tuple[int, int]]:
    header = os.pread(disk, ARCHIVE_HEADER.size, 0).ljust(ARCHIVE_HEADER.size, b"\0")
    pointer: Any = ARCHIVE_HEADER.unpack(header)[1:]
    room = _MAX_INDEX
    while pointer and 0 < pointer[1] <= room:
        room -= max(pointer[1], PAGE)
        try:
            segment = msgspec.json.decode(os.pread(disk, pointer[1], pointer[0]), type=_Segment)
        except msgspec.DecodeError:  # as on the disk that is not in use
            return
        yield from (chunk for node in segment.nodes for chunk in node.chunks)
        pointer = segment.previous


def _common_length(data: bytes, disk: int, offset: int) -> int:
    """How many bytes of whole pages the data and the disk begin with alike."""
    length, step = 0, PAGE
    while step >= PAGE:
        piece = data[length : length + step]
        if len(piece) == step and os.pread(disk, step, offset + length) == piece:
            length, step = length + step, 2 * step
        else:
            step //= 2
    return length
