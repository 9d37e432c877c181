"""As much of Linux's FUSE protocol as a read-only file system needs, with no I/O. See linux/fuse.h."""

import enum
import stat
import struct
from collections.abc import Iterable

ROOT = 1
MAX_READ = 1 << 20

REQUEST = struct.Struct("<IIQQ16x")  # length, operation, number, node
READ = struct.Struct("<QQI")  # handle, offset, size; a release or an interrupt begins as this does

_ASYNC_READ, _AUTO_INVAL_DATA, _PARALLEL_DIROPS, _MAX_PAGES = 1, 1 << 12, 1 << 18, 1 << 22


class Op(enum.IntEnum):
    LOOKUP = 1
    FORGET = 2
    GETATTR = 3
    READ = 15
    STATFS = 17
    RELEASE = 18
    FLUSH = 25
    INIT = 26
    OPENDIR = 27
    READDIR = 28
    RELEASEDIR = 29
    ACCESS = 34
    INTERRUPT = 36
    BATCH_FORGET = 42


_FEATURES = _ASYNC_READ | _AUTO_INVAL_DATA | _PARALLEL_DIROPS | _MAX_PAGES
INIT = struct.pack("<IIIIHHIIH34x", 7, 31, MAX_READ, _FEATURES, 4, 3, 4096, 1, MAX_READ >> 12)
STATFS = struct.pack("<40xIII28x", 4096, 255, 4096)


def answer(number: int, body: bytes = b"", error: int = 0) -> bytes:
    return struct.pack("<IiQ", 16 + len(body), -error, number) + body


def attributes(node: int, user: int, is_folder: bool, size: int, modified_ns: int) -> bytes:
    seconds, nanoseconds = divmod(max(modified_ns, 0), 10**9)
    mode = stat.S_IFDIR | 0o755 if is_folder else stat.S_IFREG | 0o644
    times = (*[seconds] * 3, *[nanoseconds] * 3)
    return struct.pack("<6Q10I", node, size, -(-size // 512), *times, mode, 1, user, user, 0, 1 << 17, 0)


def found(node: int, packed_attributes: bytes, valid_for: int) -> bytes:
    return struct.pack("<4Q8x", node, 0, valid_for, valid_for) + packed_attributes


def described(packed_attributes: bytes, valid_for: int) -> bytes:
    return struct.pack("<Q8x", valid_for) + packed_attributes


def opened(handle: int) -> bytes:
    return struct.pack("<Q8x", handle)


def listing(entries: Iterable[tuple[bytes, bool]]) -> bytes:
    """From each name, and whether it is a folder. Any slice that starts at an entry answers a READDIR.

    The host packs this, since under emulation the guest would take seconds over a large folder.
    """
    packed = bytearray()
    for name, is_folder in entries:
        padded, kind = name + bytes(-len(name) % 8), stat.S_IFDIR if is_folder else stat.S_IFREG
        end = len(packed) + 24 + len(padded)
        packed += struct.pack("<QQII", 0xFFFFFFFF, end, len(name), kind >> 12) + padded
    return bytes(packed)
