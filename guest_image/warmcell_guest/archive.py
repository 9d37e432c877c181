"""A copy of a folder in one file, brought up to date in place, and whole whenever its writer is killed.

    block 0    "warmcell files 1\\n", then the offset, length and SHA-256 of the index
    the rest   the index, which is JSON, and chunks of files
    a chunk    a bit for each block in 1 MiB of a file, then the blocks that are not zeros

An update writes only to space that the current index does not use, and block 0 goes last.
"""

import contextlib
import errno
import hashlib
import json
import os
import re
import stat
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

from warmcell_guest.wire import KIB, MIB

FORMAT = b"warmcell files 1\n"
CHUNK = MIB

_BLOCK = 4 * KIB
_HEADER = struct.Struct(f"!{len(FORMAT)}sQQ32s")
_MAP = CHUNK // _BLOCK // 8
_ZEROS = bytes(CHUNK)
_MISSING = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL, errno.ENXIO, errno.ENAMETOOLONG)

Span = tuple[int, int]  # an offset and a length. With no length, it stands for a chunk of zeros


class Entry(NamedTuple):
    mode: int
    size: int
    modified_ns: int
    chunks: list[Span]
    target: str = ""  # of a symbolic link; or for a file, an earlier name of the same file


class Archive:
    def __init__(self, disk: int, root: Path, entries: dict[str, Entry], index: Span) -> None:
        self._disk = disk
        self._root = root
        self._entries = entries  # each folder comes before what is in it
        self._index = index
        self._seen = {name: _version(found) for name, found in _walk(root)}

    @classmethod
    def new(cls, disk: int, root: Path) -> Self:
        """Wipes the disk. `root` must be empty."""
        os.ftruncate(disk, 0)
        archive = cls(disk, root, {}, (0, 0))
        archive._commit({}, _Space([]))
        return archive

    @classmethod
    def unpack(cls, disk: int, root: Path) -> Self:
        """Into `root`, which must be empty. All that is made gets its owner."""
        name, offset, length, digest = _HEADER.unpack(os.pread(disk, _HEADER.size, 0).ljust(_HEADER.size))
        if name != FORMAT or hashlib.sha256(index := os.pread(disk, length, offset)).digest() != digest:
            raise OSError(errno.EINVAL, "The disk is damaged, or was written by another backend")
        entries = {
            name: Entry(mode, size, modified, [(at, count) for at, count in chunks], *rest)
            for name, (mode, size, modified, chunks, *rest) in json.loads(index).items()
        }
        owner = root.stat()
        for name, entry in entries.items():
            _make(disk, root, name, entry)
        for name, entry in reversed(entries.items()):
            os.chown(root / name, owner.st_uid, owner.st_gid, follow_symlinks=False)
            if not stat.S_ISLNK(entry.mode):
                os.chmod(root / name, stat.S_IMODE(entry.mode))
            os.utime(root / name, ns=(entry.modified_ns,) * 2, follow_symlinks=False)
        return cls(disk, root, entries, (offset, length))

    def update(self, *, trust_times: bool = True) -> None:
        found = dict(_walk(self._root))
        versions = {name: _version(info) for name, info in found.items()}
        if trust_times and versions == self._seen:
            return
        space = _Space([self._index, *_spans(self._entries)])
        entries: dict[str, Entry] = {}
        first_names: dict[int, str] = {}
        for name, info in found.items():
            old = self._content(name)
            first = first_names.get(info.st_ino, "") if stat.S_ISREG(info.st_mode) else ""
            entry = Entry(info.st_mode, info.st_size, info.st_mtime_ns, [], first)
            try:
                if stat.S_ISLNK(info.st_mode):
                    with _gone_if_missing():
                        entry = entry._replace(target=os.readlink(self._root / name))
                elif stat.S_ISREG(info.st_mode) and not first:
                    unchanged = trust_times and versions[name] == self._seen.get(name)
                    entry = old if old and unchanged else self._store(name, info, old, space)
            except _Gone:
                del versions[name]
                if old:  # which is better than nothing, until the next update finds what took its place
                    entries[name] = old
                continue
            entries[name] = entry
            first_names.setdefault(info.st_ino, name)
        if entries != self._entries:
            self._commit(entries, space)
        self._seen = versions

    def _content(self, name: str) -> Entry | None:
        """What we hold under that name, if it is a file with chunks of its own."""
        entry = self._entries.get(name)
        return entry if entry and stat.S_ISREG(entry.mode) and not entry.target else None

    def _store(self, name: str, info: os.stat_result, old: Entry | None, space: "_Space") -> Entry:
        """Only chunks that differ are written, so adding to a large file costs a read and no more."""
        earlier, chunks, size = iter(old.chunks if old else []), [], 0
        with _opened(self._root / name, info) as file:
            # gVisor cannot say where a file's holes are, and reading a terabyte of them would take minutes.
            end = min(info.st_size, (volume := os.statvfs(file)).f_blocks * volume.f_frsize)
            while size < end and (data := os.read(file, min(CHUNK, end - size))):
                offset, length = next(earlier, (0, 0))
                if not (chunk := _squeeze(data)):
                    offset = length = 0
                elif length != len(chunk) or os.pread(self._disk, length, offset) != chunk:
                    offset, length = self._write(chunk, space)
                chunks.append((offset, length))
                size += len(data)
        return Entry(info.st_mode, info.st_size, info.st_mtime_ns, chunks)

    def _commit(self, entries: dict[str, Entry], space: "_Space") -> None:
        index = json.dumps(entries, separators=(",", ":")).encode()
        span = self._write(index, space)
        os.fdatasync(self._disk)
        _write_all(self._disk, _HEADER.pack(FORMAT, *span, hashlib.sha256(index).digest()), 0)
        self._entries, self._index = entries, span
        os.fdatasync(self._disk)
        os.ftruncate(self._disk, max(map(sum, [span, *_spans(entries)])))

    def _write(self, data: bytes, space: "_Space") -> Span:
        _write_all(self._disk, data, offset := space.take(len(data)))
        return offset, len(data)


class _Space:
    """The gaps between spans that are in use, lowest first."""

    def __init__(self, used: Iterable[Span]) -> None:
        self._gaps: list[Span] = []
        self._end = _BLOCK
        for offset, length in sorted(used):
            if offset > self._end:
                self._gaps.append((self._end, offset - self._end))
            self._end = max(self._end, offset + length)

    def take(self, size: int) -> int:
        for at, (offset, length) in enumerate(self._gaps):
            if length >= size:
                self._gaps[at : at + 1] = [(offset + size, length - size)] if length > size else []
                return offset
        self._end += size
        return self._end - size


class _Gone(Exception):
    """The user's code has removed or replaced a file while we were looking."""


@contextlib.contextmanager
def _gone_if_missing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _MISSING:
            raise _Gone from error
        raise


@contextlib.contextmanager
def _opened(path: Path, expected: os.stat_result) -> Iterator[int]:
    with _gone_if_missing():
        file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        if not os.path.samestat(os.fstat(file), expected):  # a link may have taken a folder's place
            raise _Gone
        yield file
    finally:
        os.close(file)


def _walk(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    folders = [("", root.stat())]
    for folder, info in folders:
        with contextlib.suppress(_Gone), _opened(root / folder, info) as file, os.scandir(file) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    yield folder + entry.name, (found := entry.stat(follow_symlinks=False))
                    if stat.S_ISDIR(found.st_mode):
                        folders.append((f"{folder}{entry.name}/", found))


def _version(found: os.stat_result) -> tuple[int, ...]:
    return found.st_ino, found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _spans(entries: dict[str, Entry]) -> Iterator[Span]:
    return (span for entry in entries.values() for span in entry.chunks)


def _squeeze(data: bytes) -> bytes:
    """So that a file which is mostly holes takes no more of the disk than it does of the workspace."""
    if data == _ZEROS:
        return b""
    kept = "".join("10"[data.startswith(_ZEROS[:_BLOCK], at)] for at in range(0, len(data), _BLOCK))
    runs = (data[run.start() * _BLOCK : run.end() * _BLOCK] for run in re.finditer("1+", kept))
    return b"".join([int(kept.ljust(8 * _MAP, "0"), 2).to_bytes(_MAP), *runs])


def _make(disk: int, root: Path, name: str, entry: Entry) -> None:
    path = root / name
    if stat.S_ISDIR(entry.mode):
        path.mkdir()
    elif stat.S_ISLNK(entry.mode):
        path.symlink_to(entry.target)
    elif not stat.S_ISREG(entry.mode):
        os.mknod(path, entry.mode)  # a pipe, a socket, or the mark for a removed file
    elif entry.target:
        path.hardlink_to(root / entry.target)
    else:
        with path.open("xb", buffering=0) as file:
            for number, (offset, length) in enumerate(entry.chunks):
                chunk, at = os.pread(disk, length, offset), _MAP
                for run in re.finditer("1+", f"{int.from_bytes(chunk[:_MAP]):0{8 * _MAP}b}"):
                    data = chunk[at : (at := at + len(run[0]) * _BLOCK)]
                    _write_all(file.fileno(), data, number * CHUNK + run.start() * _BLOCK)
            file.truncate(entry.size)


def _write_all(descriptor: int, data: bytes, offset: int) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, memoryview(data)[written:], offset + written)
