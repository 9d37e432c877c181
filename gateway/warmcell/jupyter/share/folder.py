"""What a kernel may see of its notebook's project. Each question comes from the guest."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import Annotated, Literal

import msgspec

from warmcell._util.safe_write import DEFAULT_NAME, is_hidden
from warmcell.errors import HostError
from warmcell.jupyter.share.layers import Fingerprint, Found, Layers
from warmcell.settings import Settings, config_path
from warmcell_guest.shared import fuse

MAX_LISTED = 15 << 20  # bytes of a listing, which has to fit in a message: some 350,000 names

_HIDDEN_ON_WINDOWS = 2
_REFUSALS = (OSError, ValueError, RuntimeError, HostError)


class Question(msgspec.Struct):
    id: int
    op: Literal["stat", "list", "read"]
    path: str
    offset: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0
    size: Annotated[int, msgspec.Meta(ge=0, le=fuse.MAX_READ)] = 0
    links: bool = False  # whether the guest follows them itself


class _LeadsOut(FileNotFoundError):
    """The name goes through a link to somewhere outside the project."""


def own_paths(settings: Settings) -> list[Path]:
    """What is warmcell's, and so no kernel's to read or write, even within a project."""
    return [path.resolve() for path in (settings.home, settings.state_folder, config_path())]


class Folder:
    """A read-only view of a project's layers. Its methods block."""

    def __init__(self, layers: Layers, never: Sequence[Path]) -> None:
        self.refused_link: str | None = None  # the last that the kernel asked for, and that leads out
        self._layers = layers
        self._project = layers.project
        self._never = never
        self._their_names = {path.name for path in never}
        self._listed: dict[str, Fingerprint] = {}

    def answer(self, question: Question) -> tuple[dict[str, object], list[bytes]]:
        """A reply's content and buffers. What is not shared is not there."""
        reply: dict[str, object] = {"id": question.id}
        try:
            name = self._project.current_name(question.path)
            real = self._real_name(name)
            if question.op == "stat":
                is_link = question.links and self._layers.path(name).is_symlink()
                return reply | ({"stat": [False, 0, 0], "link": real} if is_link else self._stat(real)), []
            found = self._find(real)
            if question.op == "list":
                self._listed[question.path] = self._listing_stamps(real)
                return reply, [fuse.listing(self._entries(real, links=question.links))[:MAX_LISTED]]
            with self._layers.path(found.name).open("rb") as file:
                file.seek(question.offset)
                return reply, [file.read(question.size)]
        except _REFUSALS as error:
            if isinstance(error, _LeadsOut):
                self.refused_link = question.path
            return reply | {"errno": errno.EACCES if isinstance(error, PermissionError) else errno.ENOENT}, []

    def touched(self, most: int) -> list[str]:
        """The folders whose names have changed since the kernel listed them."""
        names = [
            name
            for name, stamps in list(self._listed.items())
            if self._listing_stamps(self._project.current_name(name)) != stamps
        ][:most]
        for name in names:
            del self._listed[name]
        return names

    def is_off_limits(self, real: Path) -> bool:
        return any(map(real.is_relative_to, self._never))

    def _real_name(self, name: str) -> str:
        """Where a name leads, whether or not anything is there. Neither may be hidden, or outside."""
        root = self._project.root
        if is_hidden(name) or any(PurePath(part).name != part for part in name.split("/")) or name[:1] == "/":
            raise FileNotFoundError
        real = Path(os.path.realpath(root / name))
        if not real.is_relative_to(root):
            raise _LeadsOut
        inside = "/".join(real.relative_to(root).parts)
        if is_hidden(inside) or self.is_off_limits(real) or real.is_symlink():  # the last is a loop
            raise FileNotFoundError
        return inside

    def _find(self, name: str) -> Found:
        found = self._layers.find(name)
        if not found or self.is_off_limits(self._layers.path(found.name)):
            raise FileNotFoundError
        if name and getattr(found.status, "st_file_attributes", 0) & _HIDDEN_ON_WINDOWS:
            raise FileNotFoundError
        return found

    def _stat(self, name: str) -> dict[str, object]:
        found = self._find(name)
        size, modified_ns = found.stamp
        if found.is_folder:  # Python lists a folder again only if its time has changed
            modified_ns = max((one.status.st_mtime_ns for one in self._layers.folders(name)), default=0)
        is_executable = bool(found.status.st_mode & stat.S_IXUSR)
        return {"stat": [found.is_folder, size, modified_ns], "executable": is_executable}

    def _listing_stamps(self, name: str) -> Fingerprint:
        return tuple(folder.stamp for folder in self._layers.folders(name))

    def _entries(self, name: str, *, links: bool) -> Iterator[tuple[bytes, int]]:
        kinds: dict[str, int | None] = {}  # None until it has been looked into
        for folder in self._layers.folders(name):
            # Looking into each of the user's plain files would make a large folder slow.
            is_trusted = folder.name == name and os.name != "nt"
            with os.scandir(self._layers.path(folder.name)) as entries:
                for entry in entries:
                    if not is_hidden(entry.name) and (folder.name == name or entry.name != DEFAULT_NAME):
                        is_plain = is_trusted and entry.is_file(follow_symlinks=False)
                        is_plain &= entry.name not in self._their_names
                        kinds.setdefault(entry.name, stat.S_IFREG if is_plain else None)
        for child, kind in kinds.items():
            try:
                yield child.encode(), kind or self._kind(f"{name}/{child}".lstrip("/"), links=links)
            except _REFUSALS:
                continue

    def _kind(self, name: str, *, links: bool) -> int:
        real = self._real_name(name)
        if links and real != name:
            return stat.S_IFLNK
        return stat.S_IFMT(self._find(real).status.st_mode)
