"""A VMM's private copies of the pages of a file that it has mapped, read and written from outside.

This is what lets a suspend store only the pages that changed, and a resumed VM share the rest.
"""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from warmcell.errors import HostError, MachineError
from warmcell.machine.sparse import MAX_EXTENT, PAGE, Extent

# The top byte of a pagemap entry says whether the page is present, swapped, and still the file's.
_PRESENT, _SWAPPED, _FILE = 0x80, 0x40, 0x20
_IS_PRIVATE = bytes(bool(top & (_PRESENT | _SWAPPED)) and not top & _FILE for top in range(256))
_PRIVATE_RUN = re.compile(b"\x01{1,%d}" % (MAX_EXTENT // PAGE))
_ENTRY = 8


def check_access() -> None:
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if scope.exists() and scope.read_text().strip() == "3":
        raise HostError(
            "this host forbids reading a child process's memory, which is how snapshots are taken; "
            "set kernel.yama.ptrace_scope to 2 or less, and reboot"
        )


class MappedMemory:
    def __init__(self, pid: int, path_in_jail: str, size: int) -> None:
        self._process = Path(f"/proc/{pid}")
        self._path = path_in_jail
        self._size = size

    def changed_pages(self) -> Iterator[Extent]:
        regions = self._regions()
        with (self._process / "pagemap").open("rb") as pagemap, (self._process / "mem").open("rb") as memory:
            for address, offset, length in regions:
                entries = os.pread(pagemap.fileno(), length // PAGE * _ENTRY, address // PAGE * _ENTRY)
                _require(len(entries) == length // PAGE * _ENTRY)
                for run in _PRIVATE_RUN.finditer(entries[_ENTRY - 1 :: _ENTRY].translate(_IS_PRIVATE)):
                    start, count = run.start() * PAGE, len(run[0]) * PAGE
                    data = os.pread(memory.fileno(), count, address + start)
                    _require(len(data) == count)
                    yield offset + start, data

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
            if line.endswith(" " + self._path):
                addresses, _, offset = line.split()[:3]
                start, end = (int(address, 16) for address in addresses.split("-"))
                regions.append((start, int(offset, 16), end - start))
        _require(sum(length for _, _, length in regions) == self._size)
        return sorted(regions, key=lambda region: region[1])


def _require(condition: bool) -> None:
    if not condition:
        raise MachineError("the VMM's memory is not mapped as it should be, or the VMM has ended")
