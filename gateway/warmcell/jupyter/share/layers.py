"""A project as kernels see it: the user's own files, and over them what kernels have saved.

The saved copy of `a/b/c` is in the `warmcell-out` of one of its folders: `a/b/warmcell-out/c`,
`a/warmcell-out/b/c` or `warmcell-out/a/b/c`. It stands for the original until the user changes or
removes that.
"""

import contextlib
import os
import stat
from pathlib import Path
from typing import NamedTuple

from warmcell._util.safe_write import DEFAULT_NAME, Stamp, stamp, stamp_of
from warmcell.jupyter.share.ledger import Ledger
from warmcell.jupyter.share.project import Project

Fingerprint = tuple[Stamp | None, ...]


class Found(NamedTuple):
    """A plain file or a folder on the host."""

    name: str  # from the project's root
    status: os.stat_result

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)

    @property
    def stamp(self) -> Stamp:
        return stamp_of(self.status)


def is_saved_copy(name: str) -> bool:
    return DEFAULT_NAME in name.split("/")[:-1]


def places_of(name: str) -> list[str]:
    """Where its saved copy can be, the nearest first. What is in a `warmcell-out` has none."""
    parts = name.split("/") if name else []
    if DEFAULT_NAME in parts:
        return []
    return ["/".join([*parts[:at], DEFAULT_NAME, *parts[at:]]) for at in reversed(range(len(parts)))]


class Layers:
    """Names are from the project's root, as it is now. No link is followed. The methods block."""

    def __init__(self, project: Project, ledger: Ledger) -> None:
        self.project = project
        self.ledger = ledger

    def path(self, name: str) -> Path:
        return self.project.root / name

    def at(self, name: str) -> Found | None:
        """What is at that very place."""
        with contextlib.suppress(OSError, ValueError):
            status = os.lstat(path := os.path.normpath(self.path(name)))
            if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR) and os.path.realpath(path) == path:
                return Found(name, status)
        return None

    def copies(self, name: str) -> list[Found]:
        return list(filter(None, map(self.at, places_of(name))))

    def find(self, name: str) -> Found | None:
        """What a kernel finds by that name."""
        original, copies = self.at(name), self.copies(name)
        if original and (original.is_folder or not copies):
            return original
        current = [copy for copy in copies if self.is_current(copy, original)]
        return max(current, key=lambda copy: copy.status.st_mtime_ns, default=original)

    def is_current(self, copy: Found, original: Found | None) -> bool:
        """Whether a saved copy stands for its original. Of one that is not on record, the times decide."""
        if copy.is_folder or (original and original.is_folder):
            return not original
        if save := self.ledger.find(copy.status):
            return save.original == (original and original.stamp)
        return not original or copy.status.st_mtime_ns >= original.status.st_mtime_ns

    def folders(self, name: str) -> list[Found]:
        """Those whose entries make up the folder of that name, the original first."""
        own_saves = [] if DEFAULT_NAME in name.split("/") else [f"{name}/{DEFAULT_NAME}".lstrip("/")]
        candidates = map(self.at, [name, *own_saves, *places_of(name)])
        return [found for found in candidates if found and found.is_folder]

    def fingerprint(self, name: str) -> Fingerprint:
        """A value that changes when what `find` gives may have. A folder of the user's has only its own."""
        root = str(self.project.root)
        places = [] if os.path.isdir(f"{root}/{name}") else places_of(name)
        return tuple(stamp(f"{root}/{place}") for place in (name, *places))

    def place_for(self, name: str) -> str:
        """Where to save it: over its copy, or else in the notebook's `warmcell-out`, or else the root's."""
        places = places_of(name)
        if copies := [copy for copy in self.copies(name) if not copy.is_folder]:
            return max(copies, key=lambda copy: copy.status.st_mtime_ns).name
        beside = f"{self.project.notebook_folder}/{DEFAULT_NAME}/".lstrip("/")
        return next((place for place in places if place.startswith(beside)), places[-1] if places else name)
