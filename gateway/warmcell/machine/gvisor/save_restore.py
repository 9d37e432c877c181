"""gVisor's checkpoint as one sparse range of bytes, which is what a template or a snapshot stores.

    0          pages      all anonymous memory, and the content of /workspace
    span       state      the Sentry's objects
    2 * span   metadata   where the pages belong
    3 * span   heaps      in a template, what clones map and do not copy
    4 * span   the lengths of the state and the metadata
    5 * span   the pages that were left out, since a disk has them; see `disk_pages`

The pages come first since gVisor reads them from the start of whatever file it is given.
"""

import contextlib
import os
import select
import struct
import time
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

from warmcell._util import sparse
from warmcell._util.sparse import MAX_EXTENT, Extent
from warmcell._util.units import MIB
from warmcell.machine.base import TIMEOUT, Size
from warmcell.machine.gvisor.control import Control
from warmcell.machine.jail import pipe

_LENGTHS = struct.Struct("!QQ")
_SLOWEST = 4 * MIB  # in a second
_MAX_PART = 512 * MIB  # of the state, or the metadata, which we hold in memory
_OPTIONS = {
    "metadata": {"compression": "none"},
    "have_pages_file": True,
    "MemoryFileSaveOpts": {"ExcludeCommittedZeroPages": True},
    "Resume": True,
}


class Layout(NamedTuple):
    span: int

    @classmethod
    def of(cls, size: Size) -> "Layout":
        return cls((size.memory_mib + size.disk_mib + 512) * MIB)

    @property
    def heaps(self) -> int:
        return 3 * self.span

    @property
    def left_out(self) -> int:
        return 5 * self.span


def save(control: Control, layout: Layout, *, for_template: bool) -> Generator[Extent, None, None]:
    """The pages come through a pipe, so that they are never whole in memory, nor on a disk in the clear."""
    with contextlib.ExitStack() as ours:
        state, metadata = in_memory([], ours), in_memory([], ours)
        with contextlib.ExitStack() as theirs:
            pages, their_pages = pipe(ours, theirs, capacity=MAX_EXTENT)
            call = control.send("containerManager.Checkpoint", _OPTIONS, [state, metadata, their_pages])
            ours.enter_context(call)
        yield from _extents(pages, 0, layout.span)
        control.conclude(call)
        if for_template:
            state = in_memory([(0, _in_one_chunk(os.pread(state, os.fstat(state).st_size, 0)))], ours)
        for number, file in enumerate((state, metadata), start=1):
            os.lseek(file, 0, os.SEEK_SET)
            yield from _extents(file, number * layout.span, _MAX_PART)
        yield 4 * layout.span, _LENGTHS.pack(os.fstat(state).st_size, os.fstat(metadata).st_size)


def _in_one_chunk(state: bytes) -> bytes:
    """gVisor makes a chunk of nearly every byte, each with its length, which slows a restore by a seventh.

    Before the chunks come 8 bytes of magic, metadata with its length in 8 more, and a digest of 32.
    """
    start = at = 16 + int.from_bytes(state[8:16]) + 32
    content = bytearray()
    while at < len(state):
        end = at + 4 + int.from_bytes(state[at : at + 4])
        content += state[at + 4 : end]
        at = end
    return state[:start] + len(content).to_bytes(4) + content


def _extents(source: int, start: int, limit: int) -> Iterator[Extent]:
    """A source earns time with what it gives, so that it cannot keep us waiting with a trickle."""
    poller, length, waited = select.poll(), 0, 0.0
    poller.register(source, select.POLLIN)
    while (left := TIMEOUT + length / _SLOWEST - waited) > 0:
        began = time.monotonic()
        if not poller.poll(min(left, TIMEOUT) * 1000):
            break
        waited += time.monotonic() - began
        data = os.read(source, MAX_EXTENT)
        if not data:
            return
        if length + len(data) > limit:
            raise OSError(f"a part of it is over {limit // MIB} MiB")
        yield start + length, data
        length += len(data)
    raise TimeoutError("it has stalled")


def in_memory(extents: Iterable[Extent], owner: contextlib.ExitStack) -> int:
    """A file with no name."""
    file = owner.enter_context(open(os.memfd_create("checkpoint"), "r+b"))  # noqa: SIM115
    sparse.write(file, extents)
    file.seek(0)
    return file.fileno()


def load(control: Control, layout: Layout, checkpoint: int) -> None:
    """The guest runs from here on."""
    lengths = _LENGTHS.unpack(
        os.pread(checkpoint, _LENGTHS.size, 4 * layout.span).ljust(_LENGTHS.size, b"\0")
    )
    with contextlib.ExitStack() as stack:
        parts = [
            in_memory([(0, os.pread(checkpoint, min(length, _MAX_PART), number * layout.span))], stack)
            for number, length in enumerate(lengths, start=1)
        ]
        control.call("containerManager.Restore", {"HavePagesFile": True}, [*parts, checkpoint])
