"""A VMM's private copies of the pages of a file that it has mapped, read and written from outside.

This is what lets a suspend store only the pages that changed, and a resumed VM share the rest.
"""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from warmcell._util.sparse import MAX_EXTENT, PAGE, ZERO_PAGE, Extent
from warmcell._util.units import MIB
from warmcell.errors import HostError, MachineError
from warmcell.machine.base import MEMORY, Hardware

SEALED_NAME = "warmcell-state"  # of a file in memory that VMMs map

# The top byte of a pagemap entry says whether the page is present, swapped, and still the file's.
_PRESENT, _SWAPPED, _FILE = 0x80, 0x40, 0x20
_IS_PRIVATE = bytes(bool(top & (_PRESENT | _SWAPPED)) and not top & _FILE for top in range(256))
_RUN = re.compile(b"\x01{1,%d}" % (MAX_EXTENT // PAGE))
_ENTRY = 8
_STRIDE = 61 * PAGE  # between samples


def ptrace_scope() -> int:
    path = Path("/proc/sys/kernel/yama/ptrace_scope")
    return int(path.read_text()) if path.exists() else 0


def check_access() -> None:
    if ptrace_scope() == 3:
        raise HostError(
            "this host forbids reading a child process's memory, which is how snapshots are taken; "
            "set kernel.yama.ptrace_scope to 2 or less, and reboot"
        )


class MappedMemory:
    def __init__(self, pid: int, hardware: Hardware) -> None:
        self._process = Path(f"/proc/{pid}")
        self._file = hardware.memory
        self._name = MEMORY if hardware.sealed_memory is None else f"/memfd:{SEALED_NAME} (deleted)"
        self._size = hardware.size.memory_mib * MIB

    def changed_pages(self) -> Iterator[Extent]:
        """Without those that the guest has cleared again, where the file has zeros too."""
        with (self._process / "mem").open("rb") as memory, self._file.open("rb") as file:
            for address, offset, length in self._private_runs():
                data = os.pread(memory.fileno(), length, address)
                _require(len(data) == length)
                needed = bytes(not _is_clear(data, at, file, offset) for at in range(0, length, PAGE))
                for run in _RUN.finditer(needed):
                    yield offset + run.start() * PAGE, data[run.start() * PAGE : run.end() * PAGE]

    def changed_bytes(self) -> int:
        return sum(length for _, _, length in self._private_runs())

    def freed_bytes(self) -> int:
        """What `changed_pages` would leave out, judged by a sample. The guest may be running."""
        freed = skip = 0
        with (self._process / "mem").open("rb") as memory, self._file.open("rb") as file:
            for address, offset, length in self._private_runs():
                for at in range(skip, length, _STRIDE):
                    freed += _is_clear(os.pread(memory.fileno(), PAGE, address + at), 0, file, offset + at)
                skip = (skip - length) % _STRIDE
        return freed * _STRIDE

    def _private_runs(self) -> Iterator[tuple[int, int, int]]:
        """The address, file offset and length of each."""
        regions = self._regions()
        with (self._process / "pagemap").open("rb") as pagemap:
            for address, offset, length in regions:
                entries = os.pread(pagemap.fileno(), length // PAGE * _ENTRY, address // PAGE * _ENTRY)
                _require(len(entries) == length // PAGE * _ENTRY)
                for run in _RUN.finditer(entries[_ENTRY - 1 :: _ENTRY].translate(_IS_PRIVATE)):
                    yield address + run.start() * PAGE, offset + run.start() * PAGE, len(run[0]) * PAGE

    def write(self, pages: Iterable[Extent]) -> None:
        regions = self._regions()
        with (self._process / "mem").open("r+b") as memory:
            for position, data in pages:
                for address, offset, length in regions:
                    if offset <= position < offset + length:
                        piece = data[: offset + length - position]
                        _require(os.pwrite(memory.fileno(), piece, address + position - offset) == len(piece))
                        position, data = position + len(piece), data[len(piece) :]
                _require(not data)

    def _regions(self) -> list[tuple[int, int, int]]:
        """The address, file offset and length of each piece of the mapping, in the file's order."""
        regions = []
        for line in (self._process / "maps").read_text(errors="replace").splitlines():
            if line.endswith(" " + self._name):
                addresses, _, offset = line.split()[:3]
                start, end = (int(address, 16) for address in addresses.split("-"))
                regions.append((start, int(offset, 16), end - start))
        _require(sum(length for _, _, length in regions) == self._size)
        return sorted(regions, key=lambda region: region[1])


def _is_clear(data: bytes, at: int, file: BinaryIO, offset: int) -> bool:
    """Whether a page is zeros, both in `data` and in the file, where `data` belongs at `offset`."""
    return data.startswith(ZERO_PAGE, at) and os.pread(file.fileno(), PAGE, offset + at) == ZERO_PAGE


def _require(condition: bool) -> None:
    if not condition:
        raise MachineError("the VMM's memory is not mapped as it should be, or the VMM has ended")
