"""A folder of the caller's as a tar, made as it is sent."""

import asyncio
import os
import stat
import tarfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from warmcell.errors import InvalidInput
from warmcell_guest.shared.wire import FILE_CHUNK


async def stream(path: Path) -> AsyncIterator[bytes]:
    """A file by itself becomes a folder that has only it."""

    def next_chunk() -> bytes:
        chunk = bytearray()
        while len(chunk) < FILE_CHUNK and (piece := next(pieces, None)) is not None:
            chunk += piece
        return bytes(chunk)

    pieces = _pieces(path)
    try:
        while chunk := await asyncio.to_thread(next_chunk):
            yield chunk
    except OSError as error:
        raise InvalidInput(f"cannot read {error.filename or path}: {error.strerror}") from error


def _pieces(path: Path) -> Iterator[bytes]:
    root = path.resolve(strict=True)
    waiting = [(root, "." if root.is_dir() else path.name)]
    while waiting:
        source, name = waiting.pop()
        found, member = source.lstat(), tarfile.TarInfo(name)
        member.mode, member.mtime = stat.S_IMODE(found.st_mode), int(found.st_mtime)
        if stat.S_ISDIR(found.st_mode):
            member.type = tarfile.DIRTYPE
            waiting += [(child, f"{name}/{child.name}") for child in source.iterdir()]
        elif stat.S_ISLNK(found.st_mode):
            member.type, member.linkname = tarfile.SYMTYPE, _target(source, root)
        elif stat.S_ISREG(found.st_mode):
            member.size = found.st_size
        else:
            raise InvalidInput(f"{source} is not a plain file, a folder or a link; move it out of {path}")
        yield member.tobuf(encoding="utf-8")
        if member.size:
            yield from _content(source, member.size)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _target(link: Path, root: Path) -> str:
    target = Path(os.path.realpath(link))
    if not target.is_relative_to(root):
        raise InvalidInput(
            f"{link} is a link that leads out of the folder; put a copy in its place, as `cp -rL` does"
        )
    return Path(os.path.relpath(target, link.parent)).as_posix()


def _content(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        left = size
        while left and (data := file.read(min(left, FILE_CHUNK))):
            left -= len(data)
            yield data
        if left or file.read(1):
            raise InvalidInput(f"{path} changed while it was being read; try again when it is finished")
    yield bytes(-size % tarfile.BLOCKSIZE)
