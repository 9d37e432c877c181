"""Saves a guest's files in a folder on the host: only plain files, not executable, and never outside it."""

import contextlib
import itertools
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import BinaryIO, Self

from warmcell._util import text
from warmcell.errors import HostError, InvalidInput, LimitExceeded

DEFAULT_NAME = "warmcell-out"
MAX_DEPTH = 64

_BLOCK = 4096  # the least that a file or a folder takes

Stamp = tuple[int, int]  # a file's size, and when it was written


def stamp_of(found: os.stat_result) -> Stamp:
    return found.st_size, found.st_mtime_ns


def stamp(path: Path | str) -> Stamp | None:
    try:
        return stamp_of(os.stat(path))
    except (OSError, ValueError):
        return None


def is_hidden(name: str) -> bool:
    return name.startswith(".") or "/." in name


def free_name(path: Path, *, always_number: bool = False) -> Path:
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    candidates = itertools.chain([] if always_number else [path], numbered)
    return next(free for free in candidates if not os.path.lexists(free))


class Draft:
    """A file that has a hidden name, beside `path`, until it is whole."""

    def __init__(self, path: Path, file: BinaryIO, check_size: Callable[[int], None]) -> None:
        self.path = path
        self.size = 0
        self._file = file
        self._check_size = check_size

    @classmethod
    @contextlib.contextmanager
    def at(cls, path: Path, check_size: Callable[[int], None] = lambda _: None) -> Iterator[Self]:
        """Unless it is published within the block, nothing is left of it."""
        hidden = path.with_name(f".warmcell-{secrets.token_hex(6)}")
        try:
            with hidden.open("xb") as file:
                yield cls(path, file, check_size)
        finally:
            hidden.unlink(missing_ok=True)

    def write(self, data: bytes) -> None:
        self.size += len(data)
        self._check_size(self.size)
        self._file.write(data)

    def copy_from(self, source: Path) -> None:
        """Take its content, mode and time."""
        self._file.close()
        shutil.copy2(source, self._file.name)

    def publish(self, path: Path, *, like: Path | None = None) -> os.stat_result:
        """Give it that name. It is as private as the file that it replaces, or the one that it is `like`."""
        self._file.close()
        with contextlib.suppress(FileNotFoundError):
            os.chmod(self._file.name, (like or path).stat().st_mode & 0o666)
        written = os.stat(self._file.name)
        os.replace(self._file.name, path)
        return written


class SafeWriter:
    """Writes files beneath `root`.

    `budget` is the bytes that it may take. `root` may be a link; nothing beneath it is followed.
    """

    def __init__(self, root: Path, budget: int) -> None:
        self.root = root
        self.budget = budget

    @contextlib.contextmanager
    def draft(self, name: str, *, freed: int | None = None) -> Iterator[Draft]:
        """`freed` is the size of a file of ours that it is to replace."""
        try:
            with Draft.at(self.make_way_to(name), lambda size: self._require(size - (freed or 0))) as draft:
                yield draft
        except OSError as error:
            raise HostError(
                f"cannot write {text.one_line(str(self.root / name))}: {error.strerror}"
            ) from error
        self.budget -= draft.size + (_BLOCK if freed is None else -freed)

    def check(self, name: str) -> None:
        parts = name.split("/")
        is_odd = any(not part or "\0" in part or PurePath(part).name != part for part in parts)
        if is_odd or is_hidden(name) or len(parts) > MAX_DEPTH:
            raise InvalidInput("it is hidden, or its name cannot be used here")

    def make_way_to(self, name: str) -> Path:
        """Make its folders, and return its path."""
        self.check(name)
        self.make_folder(name.rpartition("/")[0])
        return self.root / name

    def make_folder(self, name: str) -> None:
        """`name` has been checked."""
        self._require(0)
        self.root.mkdir(parents=True, exist_ok=True)
        for folder in (self.root / way for way in reversed([PurePath(name), *PurePath(name).parents][:-1])):
            if folder.is_symlink():
                raise InvalidInput("its folder here is a link")
            if not folder.is_dir():
                self._require(_BLOCK)
                folder.mkdir(exist_ok=True)
                self.budget -= _BLOCK

    def _require(self, size: int) -> None:
        if size > self.budget:
            raise LimitExceeded("the files that came back add up to more than `disk_mib`")
