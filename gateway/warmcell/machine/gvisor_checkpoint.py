"""gVisor's checkpoint as one sparse range of bytes, which is what a template or a snapshot stores.

    0          pages      all anonymous memory, and the content of /workspace
    span       state      the Sentry's objects
    2 * span   metadata   where the pages belong
    3 * span   heaps      in a template, what clones map and do not copy
    4 * span   the lengths of the state and the metadata

The pages come first since gVisor reads them from the start of whatever file it is given.
"""

import contextlib
import os
import select
import struct
from collections.abc import Generator, Iterable
from typing import NamedTuple

from warmcell.machine.base import PATIENCE, Size
from warmcell.machine.gvisor_control import Control
from warmcell.machine.jail import pipe
from warmcell.machine.link import Pipes
from warmcell.machine.sparse import MAX_EXTENT, Extent
from warmcell_guest.wire import MIB

_LENGTHS = struct.Struct("!QQ")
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


def save(control: Control, layout: Layout) -> Generator[Extent, None, None]:
    """Through pipes, so that it is never whole in memory, nor on a disk in the clear."""
    with contextlib.ExitStack() as ours:
        with contextlib.ExitStack() as theirs:
            pages, state, metadata = pipes = [Pipes(*pipe(ours, theirs)) for _ in range(3)]
            ends = [state.writer, metadata.writer, pages.writer]
            connection = ours.enter_context(control.send("containerManager.Checkpoint", _OPTIONS, ends))
        buffers = {reader: bytearray() for reader, _ in pipes}
        starts = {reader: number * layout.span for number, reader in enumerate(buffers)}
        lengths = dict.fromkeys(starts, 0)
        poller = select.poll()
        for reader in buffers:
            poller.register(reader, select.POLLIN)
        while buffers:
            if not (ready := poller.poll(PATIENCE * 1000)):
                raise TimeoutError("its checkpoint stalled")
            for reader, _ in ready:
                buffer = buffers[reader]
                buffer += (more := os.read(reader, MAX_EXTENT - len(buffer)))
                if lengths[reader] + len(buffer) > layout.span:
                    raise OSError("its checkpoint is larger than its memory and disk")
                if buffer and (not more or len(buffer) == MAX_EXTENT):
                    yield starts[reader] + lengths[reader], bytes(buffer)
                    lengths[reader] += len(buffer)
                    buffer.clear()
                if not more:
                    poller.unregister(reader)
                    del buffers[reader]
        control.conclude(connection)
    yield 4 * layout.span, _LENGTHS.pack(lengths[state.reader], lengths[metadata.reader])


def in_memory(extents: Iterable[Extent], owner: contextlib.ExitStack) -> int:
    """A file with no name."""
    file = owner.enter_context(open(os.memfd_create("checkpoint"), "r+b"))  # noqa: SIM115
    for offset, data in extents:
        file.seek(offset)
        file.write(data)
    file.flush()
    file.seek(0)
    return file.fileno()


def load(control: Control, layout: Layout, checkpoint: int) -> None:
    """The guest runs from here on."""
    lengths = _LENGTHS.unpack(
        os.pread(checkpoint, _LENGTHS.size, 4 * layout.span).ljust(_LENGTHS.size, b"\0")
    )
    with contextlib.ExitStack() as stack:
        parts = [
            in_memory([(0, os.pread(checkpoint, min(length, layout.span), number * layout.span))], stack)
            for number, length in enumerate(lengths, start=1)
        ]
        control.call("containerManager.Restore", {"HavePagesFile": True}, [*parts, checkpoint])
