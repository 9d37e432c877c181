"""Moves the heaps of running processes into a file, which they then map copy-on-write.

gVisor copies all anonymous memory into every checkpoint, and out again for every clone. What is mapped
from a file is left where it is, and shared through the host's page cache. So a template runs this once,
as root:  python -m warmcell_guest.heap OFFSET DESCRIPTOR PID...

Only memory whose owner we know is moved: malloc's heap, Python's pools and libraries' data. Other
allocators count on MADV_DONTNEED to give them zeros, and from a file it would give old content.
"""

import os
import re
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from warmcell_guest import tracing
from warmcell_guest.sentry import MEMORY
from warmcell_guest.wire import KIB

_PAGE, _POOL = 4 * KIB, 16 * KIB
_PIECE = 64 * KIB  # gVisor copies a whole mapping, up to 2 MiB, when one byte of it is written

_POOL_HEADER = struct.Struct("<36xI4xI")  # its size class, and the offset of its last block
_MAPPING = re.compile(r"^(\w+)-(\w+) r([w-])-p \S+ \S+ \d+ *(.*)\n(?:.*\n)*?Anonymous: +(\d+)", re.MULTILINE)
_MMAP, _CLOSE = 9, 3
_READ, _WRITE, _PRIVATE_AND_FIXED = 1, 2, 0x12


class Region(NamedTuple):
    start: int
    end: int
    protection: int


def move(pid: int, descriptor: int, offset: int) -> int:
    """`descriptor` is the process's own for the file, and is closed. Returns the next free offset."""
    with tracing.stopped(pid) as process:
        for region in list(_regions(process)):
            step = _PIECE if region.protection & _WRITE else region.end - region.start
            for start in range(region.start, region.end, step):
                data = process.read(start, min(step, region.end - start))
                if os.pwrite(MEMORY, data, offset) != len(data):
                    raise OSError("the host's disk is full")
                process.call(
                    _MMAP, start, len(data), region.protection, _PRIVATE_AND_FIXED, descriptor, offset
                )
                offset += len(data) + _PAGE  # the gap keeps gVisor from joining the pieces again
        process.call(_CLOSE, descriptor)
    return offset


def _regions(process: tracing.Process) -> Iterator[Region]:
    for start, end, writable, name, own in _MAPPING.findall(Path(f"/proc/{process.pid}/smaps").read_text()):
        region = Region(int(start, 16), int(end, 16), _READ | _WRITE * (writable == "w"))
        if int(own) and (name == "[heap]" or name.startswith("/usr/")):
            yield region
        elif int(own) and not name and writable == "w":
            yield from _pools(process, region)


def _pools(process: tracing.Process, region: Region) -> Iterator[Region]:
    """Each run of pymalloc's pools, known by their headers."""
    first = -(-region.start // _POOL) * _POOL
    marks = bytearray()
    for address in range(first, region.end - _POOL + 1, _POOL):
        size_class, last_block = _POOL_HEADER.unpack(process.read(address, _POOL_HEADER.size))
        marks.append(size_class < 32 and last_block == _POOL - 16 * (size_class + 1))
    for run in re.finditer(b"\x01+", marks):
        yield Region(first + run.start() * _POOL, first + run.end() * _POOL, region.protection)


def main(offset: int, descriptor: int, *pids: int) -> None:
    for pid in pids:
        offset = move(pid, descriptor, offset)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
