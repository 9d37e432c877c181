"""inotify's system calls, masks and records."""

import os
import struct
from collections.abc import Iterator

from warmcell_guest.common.libc import checked, libc

MODIFY, ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE = 2, 4, 8, 0x40, 0x80, 0x100, 0x200
OVERFLOW, IGNORED, IS_FOLDER = 0x4000, 0x8000, 1 << 30
ONLY_FOLDER, DONT_FOLLOW, MASK_ADD = 1 << 24, 1 << 25, 1 << 29

READ_SIZE = 1 << 16

_EVENT = struct.Struct("iIII")


def init() -> int:
    return checked(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))


def add_watch(instance: int, path: str, mask: int) -> int:
    return checked(libc.inotify_add_watch(instance, os.fsencode(path), mask), path)


def remove_watch(instance: int, watch: int) -> None:
    checked(libc.inotify_rm_watch(instance, watch))


def events(data: bytes) -> Iterator[tuple[int, int, int, bytes]]:
    """The watch, mask, cookie and name of each event in what one read gave."""
    offset = 0
    while offset < len(data):
        watch, mask, cookie, length = _EVENT.unpack_from(data, offset)
        offset += _EVENT.size + length
        yield watch, mask, cookie, data[offset - length : offset].rstrip(b"\0")
