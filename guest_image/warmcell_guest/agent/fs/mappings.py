"""Finds the files that processes have mapped. Of a write through `mmap`, inotify says nothing."""

import contextlib
import ctypes
import fcntl
import os
import re
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

# Linux's PROCMAP_QUERY. The fields that we use: size, flags, address; the mapping's end; its name's buffer.
_QUERY = struct.Struct("QQQ8xQ40xI4xQ8x")
_PROCMAP_QUERY = 0xC0006611 | _QUERY.size << 16
_NEXT_SHARED_WRITABLE_FILE = 0x02 | 0x08 | 0x10 | 0x20
_SHARED_MAPPING = re.compile(rb"^\S+ ...s \S+ (\w+):(\w+) (\d+)", re.MULTILINE)
_FILE_MAPPING = re.compile(rb"^(\w+)-(\w+) \S+ \S+ (\w+):(\w+) [1-9]", re.MULTILINE)
_FLAGS = re.compile(rb"flags:\s*(\d+)")


def mapped_paths(pids: Iterable[int]) -> set[str]:
    """On Linux, the files that are mapped for writing. Its query is far quicker than reading the table."""
    paths: set[str] = set()
    for pid in pids:
        with contextlib.suppress(OSError):  # there are no more, or the process has gone
            table = os.open(f"/proc/{pid}/maps", os.O_RDONLY)
            try:
                paths.update(_query(table))
            finally:
                os.close(table)
    return paths


def held_inodes(pids: Iterable[int], device: int) -> set[int]:
    """On gVisor, a device's files that are open for writing or are mapped as shared."""
    inodes = set()
    for pid in pids:
        with contextlib.suppress(OSError):  # the process has gone
            for major, minor, inode in _SHARED_MAPPING.findall(Path(f"/proc/{pid}/maps").read_bytes()):
                if os.makedev(int(major, 16), int(minor, 16)) == device:
                    inodes.add(int(inode))
            for number in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):  # it has been closed
                    flags = _FLAGS.search(Path(f"/proc/{pid}/fdinfo/{number}").read_bytes())
                    if flags and int(flags[1], 8) & os.O_ACCMODE != os.O_RDONLY:
                        found = os.stat(f"/proc/{pid}/fd/{number}")
                        if found.st_dev == device:
                            inodes.add(found.st_ino)
    return inodes


def ranges(pid: int, *, but_on: int) -> Iterator[tuple[int, int]]:
    """Where each mapping of a file starts and ends, but for the files of one device."""
    for found in _FILE_MAPPING.findall(Path(f"/proc/{pid}/maps").read_bytes()):
        start, end, major, minor = (int(number, 16) for number in found)
        if os.makedev(major, minor) != but_on:
            yield start, end


def _query(table: int) -> Iterator[str]:
    """Ends with an OSError."""
    name, address = ctypes.create_string_buffer(4096), 0
    while True:
        fields = _QUERY.size, _NEXT_SHARED_WRITABLE_FILE, address, 0, len(name), ctypes.addressof(name)
        address = _QUERY.unpack(fcntl.ioctl(table, _PROCMAP_QUERY, _QUERY.pack(*fields)))[3]
        yield os.fsdecode(name.value)
