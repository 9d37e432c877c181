"""Saves a guest's files in a folder on the host: only plain files, not executable, and never outside it."""

import contextlib
import itertools
import os
import secrets
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import BinaryIO

from warmcell import text
from warmcell.errors import HostError, InvalidInput

Stamp = tuple[int, int]  # a file's size, and when it was written


def stamp(path: Path) -> Stamp | None:
    with contextlib.suppress(OSError, ValueError):
        found = path.stat()
        return found.st_size, found.st_mtime_ns
    return None


def is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in name.split("/"))


class Outbox:
    """Unless `in_place`, it overwrites only what it has saved itself. A name that is taken gets a number."""

    def __init__(self, folder: Path, *, in_place: bool = False) -> None:
        self.folder = folder
        self.saved: dict[str, tuple[Path, Stamp | None]] = {}
        self._in_place = in_place

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        """The file appears, whole, if the block succeeds."""
        parts = name.split("/")
        if is_hidden(name) or any(not part or "\0" in part or PurePath(part).name != part for part in parts):
            raise InvalidInput("it is hidden, or its name cannot be used here")
        path = self.folder.joinpath(*parts)
        partial = path.with_name(f".warmcell-{secrets.token_hex(6)}")
        try:
            if any(self.folder.joinpath(*parts[:depth]).is_symlink() for depth in range(1, len(parts))):
                raise InvalidInput("its folder here is a link")
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("xb") as file:
                    yield file
                partial.replace(path := self._place(name, path))
            finally:
                partial.unlink(missing_ok=True)
        except OSError as error:
            raise HostError(f"cannot write {text.one_line(str(path))}: {error.strerror}") from error
        self.saved[name] = (path, stamp(path))

    def _place(self, name: str, path: Path) -> Path:
        if self._in_place:
            return path
        if name in self.saved and stamp(self.saved[name][0]) == self.saved[name][1]:
            return self.saved[name][0]
        numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
        return next(free for free in itertools.chain([path], numbered) if not os.path.lexists(free))
