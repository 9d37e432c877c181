"""What a kernel may see of the folder beside its notebook. Each question comes from the guest."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from warmcell._util import safe_write
from warmcell_guest.shared import fuse

MAX_LISTED = 15 << 20  # bytes of a listing, which has to fit in a message: some 350,000 names

_HIDDEN_ON_WINDOWS = 2


class Question(msgspec.Struct):
    id: int
    op: Literal["stat", "list", "read"]
    path: str
    offset: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0
    size: Annotated[int, msgspec.Meta(ge=0, le=fuse.MAX_READ)] = 0


def is_too_much(folder: Path) -> bool:
    """Whether it is the user's home, or holds it, or is a root."""
    return folder == folder.parent or Path.home().resolve().is_relative_to(folder)


class Folder:
    """A read-only view of a folder on the host. Its methods block."""

    def __init__(self, root: Path, never: Sequence[Path]) -> None:
        self.root = root
        self._never = [path.resolve() for path in never]
        self._served: set[tuple[str, safe_write.Stamp]] = set()
        self._listed: dict[str, safe_write.Stamp | None] = {}

    def answer(self, question: Question) -> tuple[dict[str, object], list[bytes]]:
        """A reply's content and buffers. What is not shared is not there."""
        try:
            path, found = self._find(self.root / question.path, question.path)
            if question.op == "stat":
                self._served.add((question.path, (found.st_size, found.st_mtime_ns)))
                return {"id": question.id, "stat": [path.is_dir(), found.st_size, found.st_mtime_ns]}, []
            if question.op == "list":
                self._listed[path.relative_to(self.root).as_posix()] = safe_write.stamp(path)
                return {"id": question.id}, [fuse.listing(self._entries(path))[:MAX_LISTED]]
            with path.open("rb") as file:
                file.seek(question.offset)
                return {"id": question.id}, [file.read(question.size)]
        except (OSError, ValueError, RuntimeError) as error:
            return {
                "id": question.id,
                "errno": errno.EACCES if isinstance(error, PermissionError) else errno.ENOENT,
            }, []

    def touched(self, most: int) -> list[str]:
        """The folders whose names have changed since the kernel listed them."""
        names = [
            name for name, stamp in list(self._listed.items()) if safe_write.stamp(self.root / name) != stamp
        ][:most]
        for name in names:
            del self._listed[name]
        return names

    def has_served(self, name: str, stamp: safe_write.Stamp) -> bool:
        return (name, stamp) in self._served

    def is_off_limits(self, real: Path) -> bool:
        return any(map(real.is_relative_to, self._never))

    def _find(self, path: Path, name: str) -> tuple[Path, os.stat_result]:
        """Where a name really leads. Neither it nor that may be hidden, or outside."""
        if safe_write.is_hidden(name) or not path.is_relative_to(self.root):
            raise FileNotFoundError
        real = path.resolve(strict=True)
        inside, found = real.relative_to(self.root).parts, real.stat()
        is_hidden = safe_write.is_hidden("/".join(inside)) or (
            inside and getattr(found, "st_file_attributes", 0) & _HIDDEN_ON_WINDOWS
        )
        if (
            is_hidden
            or self.is_off_limits(real)
            or not (stat.S_ISDIR(found.st_mode) or stat.S_ISREG(found.st_mode))
        ):
            raise FileNotFoundError
        return real, found

    def _entries(self, folder: Path) -> Iterator[tuple[bytes, int]]:
        with os.scandir(folder) as entries:
            for entry in entries:
                try:
                    # Asking about each plain file would make a large folder slow.
                    if (
                        entry.name.startswith(".")
                        or os.name == "nt"
                        or not entry.is_file(follow_symlinks=False)
                    ):
                        self._find(Path(entry.path), entry.name)
                    yield entry.name.encode(), stat.S_IFDIR if entry.is_dir() else stat.S_IFREG
                except (OSError, ValueError, RuntimeError):
                    continue
