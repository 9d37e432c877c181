"""Paths in a kernel, and data on its way there."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import BinaryIO, Literal, NamedTuple

import msgspec

from warmcell.errors import InvalidInput
from warmcell_guest.shared.wire import FILE_CHUNK

MAX_PATH = 4000
_MAX_PAGES, _LEAST_FULL_PAGE = 100, 50  # of changes; a page is full at 256 KiB of names

Sink = Callable[[bytes], object]


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    type: Literal["file", "folder", "link", "other"]
    size: int
    modified: float  # a Unix time
    mode: int | None = None  # an agent of release e38898d gives none of these
    uid: int | None = None
    gid: int | None = None
    target: str | None = None  # of a link outside /workspace that was not followed


class Change(msgspec.Struct, frozen=True, array_like=True):
    path: str
    size: int
    modified_ns: int


class Download(NamedTuple):
    """A file, or a part of one, on its way out of a kernel."""

    size: int
    chunks: AsyncIterator[bytes]  # exactly `size` bytes, or an error
    start: int  # where they begin in the file
    file_size: int


class ByteRange(NamedTuple):
    """A part of a file. What lies beyond the file's end is left out."""

    offset: int = 0  # a negative one is from the end, and takes no length
    length: int | None = None


def normal(path: str, *, root: bool = False) -> str:
    """`path` in its shortest form: as `relative` has it, unless it is absolute and not under /workspace."""
    parts = _parts(path)
    if not path.startswith("/") or parts[:1] == ["workspace"]:
        return relative(path, root=root)
    if not parts and not root:
        raise InvalidInput("give the name of a file, and not '/'")
    return "/" + "/".join(parts)


def relative(path: str, *, root: bool = False) -> str:
    """`path` from /workspace, in its shortest form. With `root` it may be /workspace itself, which is ""."""
    parts = _parts(path)
    is_outside = path.startswith("/") and parts[:1] != ["workspace"]
    if is_outside or ".." in parts:
        raise InvalidInput(f"{path[:200]!r} is not in /workspace; give a path beneath it, with no '..'")
    shortest = "/".join(parts[path.startswith("/") :])
    if not shortest and not root:
        raise InvalidInput("give the name of a file in /workspace")
    return shortest


def _parts(path: str) -> list[str]:
    encoded = path.encode(errors="replace")
    if encoded.decode() != path or b"\0" in encoded or len(encoded) > MAX_PATH:
        raise InvalidInput(f"a path must be Unicode text with no NUL, of at most {MAX_PATH} bytes")
    return [part for part in path.split("/") if part not in ("", ".")]


async def all_changes(next_page: Callable[[], Awaitable[list[Change]]]) -> AsyncIterator[Change]:
    for _ in range(_MAX_PAGES):
        page = await next_page()
        for change in page:
            yield change
        if len(page) < _LEAST_FULL_PAGE:
            return


async def chunks(source: BinaryIO) -> AsyncIterator[bytes]:
    while data := await asyncio.to_thread(source.read, FILE_CHUNK):
        if isinstance(data, str):
            raise InvalidInput("a file to be copied must be opened in binary mode")
        yield data
