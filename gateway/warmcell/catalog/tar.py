"""Unpacks the tar of a dataset, which anyone may have sent. The functions here block."""

import contextlib
import io
import os
import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, cast

from warmcell._util.sparse import PAGE
from warmcell._util.units import MIB
from warmcell.errors import InvalidInput, LimitExceeded
from warmcell.protocol.catalog import MAX_DATASET_BYTES, MAX_DATASET_ENTRIES

MAX_DEPTH, MAX_PATH, MAX_NAME = 64, 1024, 255

_MAX_HEADERS = 16 * 1024  # bytes, for one member
_MAX_GLOBAL_HEADERS = 16  # each is applied to every member again
_LAST_TIME = 1 << 33


class Totals(NamedTuple):
    files: int
    size_bytes: int
    disk_bytes: int


class _BoundedFile(io.FileIO):
    """tarfile parses all of a member's headers, whatever they claim, before we can refuse it."""

    allowance = _MAX_HEADERS  # what may be read until it is set again

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= self.allowance:
            raise tarfile.ReadError("it has a header that is too large")
        self.allowance -= size
        return super().read(size)


def measure(archive: Path) -> Totals:
    """Refuse what `unpack` should not be given."""
    files = size_bytes = disk_bytes = 0
    folders: set[int] = set()
    with _opened(archive) as tar:
        for count, (member, parts) in enumerate(_members(tar), start=1):
            folders.update(hash(parts[:depth]) for depth in range(len(parts)))
            files += member.isreg() or member.islnk()
            size_bytes += member.size
            disk_bytes += max(member.size + -member.size % PAGE, PAGE)
            if max(count, len(folders)) > MAX_DATASET_ENTRIES:
                raise LimitExceeded(
                    f"a dataset may have {MAX_DATASET_ENTRIES:,} files and folders", "dataset"
                )
            if disk_bytes > MAX_DATASET_BYTES:
                raise LimitExceeded(f"a dataset may hold {MAX_DATASET_BYTES >> 30} GiB", "dataset")
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile just stops there
            raise tarfile.ReadError("it is damaged or cut short")
    return Totals(files, size_bytes, disk_bytes + len(folders) * PAGE)


def unpack(archive: Path, tree: Path) -> None:
    """Anyone may read what is made. Links come last, so that nothing is written through one."""
    _make_folders(tree, ())
    with _opened(archive) as tar:
        for member, parts in _members(tar):
            with _about(member):
                _make_folders(tree, parts if member.isdir() else parts[:-1])
                if member.islnk():
                    os.link(tree.joinpath(*_parts(member.linkname)), tree.joinpath(*parts))
                elif member.isreg():
                    _write(tar, member, tree.joinpath(*parts))
    with _opened(archive) as tar:
        for member, parts in _members(tar):
            if member.issym():
                with _about(member):
                    os.symlink(member.linkname, tree.joinpath(*parts))


@contextlib.contextmanager
def _opened(archive: Path) -> Iterator[tarfile.TarFile]:
    try:
        with _BoundedFile(archive) as file, tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
            yield tar
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidInput(f"a dataset must be sent as a plain tar, with no compression: {error}") from None


def _members(tar: tarfile.TarFile) -> Iterator[tuple[tarfile.TarInfo, tuple[str, ...]]]:
    file = cast(_BoundedFile, tar.fileobj)
    while member := tar.next():
        vars(tar)["members"].clear()  # or it would keep them all
        if len(tar.pax_headers) > _MAX_GLOBAL_HEADERS:
            raise tarfile.ReadError("it has too many global headers")
        is_plain = member.isreg() and not member.issparse()
        if not (is_plain or member.isdir() or member.issym() or member.islnk()) or member.size < 0:
            raise InvalidInput(f"{member.name[:200]!r} is not a plain file, a folder or a link; leave it out")
        if member.issym() and not 0 < len(os.fsencode(member.linkname)) <= MAX_PATH:
            raise InvalidInput(f"the link {member.name[:200]!r} must have a target of 1 to {MAX_PATH} bytes")
        file.allowance = member.size
        yield member, _parts(member.name)
        file.allowance = _MAX_HEADERS


def _parts(name: str) -> tuple[str, ...]:
    parts = tuple(part for part in name.split("/") if part not in ("", "."))
    if name.startswith("/") or ".." in parts:
        raise InvalidInput(f"{name[:200]!r} is outside the dataset; give paths from its folder, with no '..'")
    longest = max((len(os.fsencode(part)) for part in parts), default=0)
    if len(parts) > MAX_DEPTH or len(os.fsencode(name)) > MAX_PATH or longest > MAX_NAME:
        raise LimitExceeded(
            f"{name[:200]!r} is too long: a path in a dataset may have {MAX_PATH} bytes, "
            f"in {MAX_DEPTH} names of up to {MAX_NAME}",
            "dataset",
        )
    return parts


@contextlib.contextmanager
def _about(member: tarfile.TarInfo) -> Iterator[None]:
    try:
        yield
    except (FileExistsError, FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
        raise InvalidInput(
            f"{member.name[:200]!r} is in the tar twice, is beneath a file, or is a hard link to no file"
        ) from None


def _make_folders(tree: Path, parts: tuple[str, ...]) -> None:
    if not (folder := tree.joinpath(*parts)).is_dir():
        if parts:
            _make_folders(tree, parts[:-1])
        folder.mkdir()
        folder.chmod(0o755)


def _write(tar: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
    content = tar.extractfile(member)
    assert content is not None
    with content, path.open("xb") as file:
        shutil.copyfileobj(content, file, MIB)
    path.chmod(0o555 if member.mode & 0o100 else 0o444)
    modified = member.mtime if 0 <= member.mtime < _LAST_TIME else 0
    os.utime(path, (modified, modified))
