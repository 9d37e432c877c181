"""Saves a guest's files in a folder on the host: only plain files, not executable, and never outside it."""

import contextlib
import itertools
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath

from warmcell._util import text
from warmcell.errors import HostError, InvalidInput, LimitExceeded

DEFAULT_NAME = "warmcell-out"
MAX_DEPTH = 64

_BLOCK = 4096  # the least that a file or a folder takes

Stamp = tuple[int, int]  # a file's size, and when it was written


def stamp(path: Path) -> Stamp | None:
    with contextlib.suppress(OSError, ValueError):
        found = path.stat()
        return found.st_size, found.st_mtime_ns
    return None


def is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in name.split("/"))


class SafeWriter:
    """Writes files beneath `root`.

    `budget` is the bytes that it may take. `root` may be a link; nothing beneath it is followed.
    """

    def __init__(self, root: Path, budget: int) -> None:
        self.root = root
        self.budget = budget
        self.saved: dict[str, tuple[Path, Stamp | None]] = {}  # by key

    @contextlib.contextmanager
    def create(
        self, name: str, *, key: str | None = None, overwrite: bool = False
    ) -> Iterator[Callable[[bytes], object]]:
        """The file appears, whole, if the block succeeds.

        Unless told to, it overwrites only what it last saved under this `key`, and numbers a name in use.
        """
        path, key = self._path(name), key or name
        earlier, its_stamp = self.saved.get(key, (path, None))
        freed = its_stamp[0] if its_stamp and stamp(earlier) == its_stamp else None
        partial, size = path.with_name(f".warmcell-{secrets.token_hex(6)}"), 0

        def write(data: bytes) -> None:
            nonlocal size
            size += len(data)
            self._require(size - (freed or 0))
            file.write(data)

        try:
            self._make_folders(path)
            try:
                with partial.open("xb") as file:
                    yield write
                if path.is_symlink() or not overwrite:
                    path = _free_name(path) if freed is None else earlier
                with contextlib.suppress(FileNotFoundError):
                    partial.chmod(path.stat().st_mode & 0o666)  # a private file stays private
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        except OSError as error:
            raise HostError(f"cannot write {text.one_line(str(path))}: {error.strerror}") from error
        self.budget -= size + (_BLOCK if freed is None else -freed)
        self.saved[key] = (path, stamp(path))

    def _path(self, name: str) -> Path:
        parts = name.split("/")
        is_odd = any(not part or "\0" in part or PurePath(part).name != part for part in parts)
        if is_odd or is_hidden(name) or len(parts) > MAX_DEPTH:
            raise InvalidInput("it is hidden, or its name cannot be used here")
        return self.root.joinpath(*parts)

    def _make_folders(self, path: Path) -> None:
        self._require(0)
        self.root.mkdir(parents=True, exist_ok=True)
        for folder in (self.root / parent for parent in reversed(path.relative_to(self.root).parents[:-1])):
            if folder.is_symlink():
                raise InvalidInput("its folder here is a link")
            if not folder.is_dir():
                self._require(_BLOCK)
                folder.mkdir()
                self.budget -= _BLOCK

    def _require(self, size: int) -> None:
        if size > self.budget:
            raise LimitExceeded("the files that came back add up to more than `disk_mib`")


def _free_name(path: Path) -> Path:
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(free for free in itertools.chain([path], numbered) if not os.path.lexists(free))
