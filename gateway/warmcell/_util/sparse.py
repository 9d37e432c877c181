"""Files that are mostly holes: guest memory and disks."""

import contextlib
import errno
import fcntl
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

PAGE = 4096
MAX_EXTENT = 1 << 20

Extent = tuple[int, bytes]  # an offset, and at most MAX_EXTENT bytes that belong there

_SHARE_BLOCKS = 0x40049409  # FICLONE
ZERO_PAGE = bytes(PAGE)


def create(path: Path, size: int, extents: Iterable[Extent] = ()) -> None:
    with path.open("xb") as file:
        file.truncate(size)
        write(file, extents)


def write(file: BinaryIO, extents: Iterable[Extent]) -> None:
    for offset, data in extents:
        file.seek(offset)
        file.write(data)
    file.flush()


def copy(source: Path, target: Path) -> None:
    """Where the file system can share blocks between files, as XFS and Btrfs can, none is copied."""
    with source.open("rb") as old, target.open("xb") as new, contextlib.suppress(OSError):
        fcntl.ioctl(new, _SHARE_BLOCKS, old.fileno())
        return
    target.unlink()
    with contextlib.closing(read(source)) as extents:
        create(target, source.stat().st_size, extents)


def is_in_memory(path: Path) -> bool:
    """Whether it is on a tmpfs, the only kind of file system whose files have seals."""
    with path.open("rb") as file, contextlib.suppress(OSError):
        fcntl.fcntl(file, fcntl.F_GET_SEALS)
        return True
    return False


def stored_bytes(folder: Path, *, deep: bool = True, but: Callable[[str], object] = lambda _: False) -> int:
    """What the files beneath `folder` take on disk, `but` for some names. They may come and go meanwhile."""
    total = 0
    for parent, _, names in itertools.islice(os.walk(folder), None if deep else 1):
        for name in itertools.filterfalse(but, names):
            with contextlib.suppress(FileNotFoundError):
                total += os.lstat(os.path.join(parent, name)).st_blocks * 512
    return total


def read(path: Path) -> Generator[Extent, None, None]:
    """Everything in the file that is not a hole."""
    with path.open("rb", buffering=0) as file:
        descriptor, end = file.fileno(), 0
        while (start := _next_data(descriptor, end)) is not None:
            end = min(os.lseek(descriptor, start, os.SEEK_HOLE), start + MAX_EXTENT)
            yield start, os.pread(descriptor, end - start, start)


def read_aligned(path: Path, size: int) -> Iterator[Extent]:
    """Each piece of the file that begins at a multiple of `size`, and is not all a hole."""
    with path.open("rb", buffering=0) as file:
        descriptor, end = file.fileno(), 0
        while (start := _next_data(descriptor, end)) is not None:
            start -= start % size
            end = start + size
            yield start, os.pread(descriptor, size, start)


def nonzero_runs(offset: int, data: bytes) -> Iterable[Extent]:
    return nonzero_pages([(offset, data)]) if ZERO_PAGE in data else [(offset, data)]


def nonzero_pages(extents: Iterable[Extent]) -> Iterator[Extent]:
    for offset, data in extents:
        for start in range(0, len(data), PAGE):
            page = data[start : start + PAGE]
            if page != ZERO_PAGE:
                yield offset + start, page


def _next_data(descriptor: int, offset: int) -> int | None:
    try:
        return os.lseek(descriptor, offset, os.SEEK_DATA)
    except OSError as error:
        if error.errno == errno.ENXIO:
            return None
        raise
