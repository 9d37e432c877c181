"""Makes running processes cheap for gVisor to restore. A template runs this once, as root:

    python -m warmcell_guest.gvisor.remap_heaps OFFSET PID...

gVisor copies all anonymous memory into every checkpoint, and out again for every clone. So heaps are
moved into the memory file, from OFFSET on, and mapped copy-on-write: clones then share them. Only memory
whose owner we know is moved: malloc's heap, Python's pools and libraries' data. Other allocators count
on MADV_DONTNEED to give them zeros, and from a file it would give old content.

gVisor also saves every name that was ever looked up in the image, and loading those would take most of a
start. So a template imports from a second mount of the image, which is dropped here, once all that is
still mapped or open has been taken from the first instead.
"""

import contextlib
import itertools
import os
import re
import struct
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from warmcell_guest.agent import linux
from warmcell_guest.gvisor import ptrace
from warmcell_guest.gvisor.ptrace import Process
from warmcell_guest.shared.gvisor_abi import IMPORTED_FROM, MEMORY, MEMORY_TO_MAP, SECOND_ROOT
from warmcell_guest.shared.wire import KIB

_PAGE, _POOL = 4 * KIB, 16 * KIB
_PIECE = 256 * KIB  # gVisor copies a whole mapping, up to 2 MiB, when one byte of it is written

_POOL_HEADER = struct.Struct("<36xI4xI")  # its size class, and the offset of its last block
_MAPPING = re.compile(r"^(\w+)-(\w+) (\S{4}) (\w+) \S+ \d+ *(.*)\n(?:.*\n)*?Anonymous: +(\d+)", re.MULTILINE)


class Mapping(NamedTuple):
    start: int
    end: int
    mode: str  # as in "rw-p"
    offset: int
    name: str
    written: int  # bytes


def main(offset: int, *pids: int) -> None:
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(ptrace.stopped(pid)) for pid in pids]
        found = [(process, list(_mappings(process)), _imported_files(process)) for process in processes]
        for folder in (*IMPORTED_FROM, SECOND_ROOT):
            linux.detach(folder)
        for process, mappings, files in found:
            for descriptor, path in files.items():
                process.reopen(descriptor, path)
            imported = (one for one in mappings if one.name.startswith(IMPORTED_FROM) and not one.written)
            for name, parts in itertools.groupby(imported, lambda mapping: mapping.name):
                with process.opened(name) as file:
                    for part in _joined(parts):
                        process.map(part.start, part.end, part.mode, file, part.offset)
            with process.opened(MEMORY_TO_MAP) as file:
                for start, end, mode in _pieces(process, mappings):
                    if os.pwrite(MEMORY, process.read(start, end - start), offset) != end - start:
                        raise OSError("the host's disk is full")
                    process.map(start, end, mode, file, offset)
                    offset += end - start + _PAGE  # the gap keeps gVisor from joining the pieces again


def _mappings(process: Process) -> Iterator[Mapping]:
    table = Path(f"/proc/{process.pid}/smaps").read_text()
    for start, end, mode, offset, name, own_kib in _MAPPING.findall(table):
        yield Mapping(int(start, 16), int(end, 16), mode, int(offset, 16), name, int(own_kib) * KIB)


def _joined(parts: Iterable[Mapping]) -> list[Mapping]:
    """A library's code and constants as one mapping, since each costs time to restore and to first touch."""
    joined: list[Mapping] = []
    for part in parts:
        last = joined[-1] if joined else None
        follows = last and (part.start, part.offset - last.offset) == (last.end, last.end - last.start)
        if last and follows and {last.mode, part.mode} == {"r--p", "r-xp"}:
            joined[-1] = last._replace(end=part.end, mode="r-xp")
        else:
            joined.append(part)
    return joined


def _imported_files(process: Process) -> dict[int, str]:
    paths = {int(link.name): os.readlink(link) for link in Path(f"/proc/{process.pid}/fd").iterdir()}
    return {descriptor: path for descriptor, path in paths.items() if path.startswith(IMPORTED_FROM)}


def _pieces(process: Process, mappings: list[Mapping]) -> Iterator[tuple[int, int, str]]:
    for mapping in mappings:
        if mapping.written and (mapping.name == "[heap]" or mapping.name.startswith("/usr/")):
            runs = [(mapping.start, mapping.end)]
        elif (mapping.name, mapping.mode) == (
            "",
            "rw-p",
        ) and 2 * mapping.written > mapping.end - mapping.start:
            # Looking at address space that is only reserved would give every checkpoint more to scan.
            runs = _pools(process, mapping)
        else:
            continue
        for start, end in runs:
            step = _PIECE if "w" in mapping.mode else end - start
            yield from ((at, min(at + step, end), mapping.mode) for at in range(start, end, step))


def _pools(process: Process, mapping: Mapping) -> list[tuple[int, int]]:
    """Each run of pymalloc's pools, known by their headers."""
    first = -(-mapping.start // _POOL) * _POOL
    marks = bytearray()
    for address in range(first, mapping.end - _POOL + 1, _POOL):
        size_class, last_block = _POOL_HEADER.unpack(process.read(address, _POOL_HEADER.size))
        marks.append(size_class < 32 and last_block == _POOL - 16 * (size_class + 1))
    return [(first + run.start() * _POOL, first + run.end() * _POOL) for run in re.finditer(b"\x01+", marks)]


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
