"""As much of Linux's FUSE protocol as we need, with no I/O. See linux/fuse.h."""

import enum
import itertools
import os
import struct
from collections.abc import Iterable

ROOT = 1
MAX_READ, MAX_WRITE = 1 << 20, 1 << 17

REQUEST = struct.Struct("<IIQQ16x")  # length, operation, number, node
READ = struct.Struct("<QQI")  # handle, offset, size; a release or an interrupt begins as this does

_ATOMIC_TRUNCATE, _BIG_WRITES = 1 << 3, 1 << 5
_ASYNC_READ, _AUTO_INVAL_DATA, _PARALLEL_DIROPS, _MAX_PAGES = 1, 1 << 12, 1 << 18, 1 << 22

_NOTIFY_INVAL_INODE = 2

_generations = itertools.count(1)


class Op(enum.IntEnum):
    LOOKUP, FORGET, GETATTR, SETATTR, READLINK, SYMLINK = range(1, 7)
    MKDIR, UNLINK, RMDIR, RENAME, LINK, OPEN, READ, WRITE, STATFS, RELEASE = range(9, 19)
    FSYNC = 20
    FLUSH, INIT, OPENDIR, READDIR, RELEASEDIR = range(25, 30)
    ACCESS, CREATE, INTERRUPT = range(34, 37)
    BATCH_FORGET = 42


_FEATURES = _ASYNC_READ | _ATOMIC_TRUNCATE | _BIG_WRITES | _AUTO_INVAL_DATA | _PARALLEL_DIROPS | _MAX_PAGES
INIT = struct.pack("<IIIIHHIIH34x", 7, 31, MAX_READ, _FEATURES, 4, 3, MAX_WRITE, 1, MAX_READ >> 12)
STATFS = struct.pack("<40xIII28x", 4096, 255, 4096)


def answer(number: int, body: bytes = b"", error: int = 0) -> bytes:
    return struct.pack("<IiQ", 16 + len(body), -error, number) + body


def expiry_of(node: int) -> bytes:
    """A notification that its attributes are no longer valid. Linux then asks again, and never waits."""
    return struct.pack("<IiQQqq", 40, _NOTIFY_INVAL_INODE, 0, node, -1, 0)


def attributes_of(node: int, user: int, found: os.stat_result) -> bytes:
    return attributes(node, user, found.st_mode, found.st_size, found.st_mtime_ns)


def attributes(node: int, user: int, mode: int, size: int, modified_ns: int) -> bytes:
    seconds, nanoseconds = divmod(max(modified_ns, 0), 10**9)
    times = (*[seconds] * 3, *[nanoseconds] * 3)
    return struct.pack("<6Q10I", node, size, -(-size // 512), *times, mode, 1, user, user, 0, 1 << 17, 0)


def space(found: os.statvfs_result) -> bytes:
    counts = (found.f_blocks, found.f_bfree, found.f_bavail, found.f_files, found.f_ffree)
    return struct.pack("<5Q3I28x", *counts, found.f_bsize, found.f_namemax, found.f_frsize)


def found(node: int, packed_attributes: bytes, valid_for: int) -> bytes:
    """gVisor, which is told to remember nothing, will not open a file that it knows to be over 2 GiB.

    So each lookup finds it a new and smaller file. It asks for the size again once that is open.
    """
    generation = 0
    if not valid_for and int.from_bytes(packed_attributes[8:16], "little") >= 1 << 31:
        generation, packed_attributes = (
            next(_generations),
            packed_attributes[:8] + bytes(8) + packed_attributes[16:],
        )
    return struct.pack("<4Q8x", node, generation, valid_for, valid_for) + packed_attributes


def described(packed_attributes: bytes, valid_for: int) -> bytes:
    return struct.pack("<Q8x", valid_for) + packed_attributes


def opened(handle: int) -> bytes:
    return struct.pack("<Q8x", handle)


def listing(entries: Iterable[tuple[bytes, int]]) -> bytes:
    """From each name, and its kind as `stat.S_IFMT` has it.

    The host packs this, since under emulation the guest would take seconds over a large folder.
    """
    packed = bytearray()
    for name, kind in entries:
        padded = name + bytes(-len(name) % 8)
        end = len(packed) + 24 + len(padded)
        packed += struct.pack("<QQII", 0xFFFFFFFF, end, len(name), kind >> 12) + padded
    return bytes(packed)


def page_of(listing: bytes, offset: int, size: int) -> bytes:
    """The answer to a READDIR: whole entries, each of which says where the next begins."""
    end = offset
    while (
        end < len(listing)
        and (after := int.from_bytes(listing[end + 8 : end + 16], "little")) <= offset + size
    ):
        end = max(after, end + 1)
    return listing[offset:end]
