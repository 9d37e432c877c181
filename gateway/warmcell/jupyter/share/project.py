"""Finds the project that a notebook is in, and follows its folders when they are renamed."""

import contextlib
import os
import stat
from pathlib import Path
from typing import Self

from warmcell._util.safe_write import is_hidden
from warmcell.errors import InvalidInput

_MARKERS = (".git", "pyproject.toml")


def is_too_much(folder: Path) -> bool:
    """Whether it is the user's home, or holds it, or is a root."""
    return folder == folder.parent or Path.home().resolve().is_relative_to(folder)


def find_root(folder: Path, setting: str = "auto", server_root: Path | None = None) -> Path:
    """What to share with a notebook in `folder`, a real path, by the `project_root` setting."""
    if setting == "notebook":
        return folder
    if setting != "auto":
        root = Path(setting).resolve()
        if not _can_reach(folder, root):
            raise InvalidInput(
                f"{folder} is not in the `project_root` {root}, or is hidden there; "
                'move the notebook, or set `project_root` to "auto"'
            )
        return root
    marked = [
        candidate
        for candidate in (folder, *folder.parents)
        if any(os.path.lexists(candidate / marker) for marker in _MARKERS)
    ]
    for root in (*marked, *([server_root.resolve()] if server_root else [])):
        if root == folder or (_can_reach(folder, root) and not is_too_much(root) and not _is_public(root)):
            return root
    return folder


class Project:
    """A root, and the notebook's folder in it. The kernel goes on using the names that it began with."""

    def __init__(self, root: Path, folder: Path) -> None:
        self.root = root
        self.folder = folder
        self.is_lost = False
        self._first_parts = folder.relative_to(root).parts
        self._inodes = [_inode(path) for path in (*reversed(folder.parents), folder)]

    @classmethod
    def of(cls, folder: Path, setting: str = "auto", server_root: Path | None = None) -> Self:
        folder = folder.resolve()
        return cls(find_root(folder, setting, server_root), folder)

    @property
    def notebook_folder(self) -> str:
        """From the root, as it is now."""
        return "/".join(self.folder.relative_to(self.root).parts)

    def narrow(self) -> None:
        """Make the notebook's folder the root, for a kernel that has no other."""
        self.root, self._first_parts = self.folder, ()

    def current_name(self, name: str) -> str:
        """What a name of the kernel's is on the host."""
        parts, now = name.split("/"), self.folder.parts[len(self.root.parts) :]
        for at, (part, first) in enumerate(zip(parts, self._first_parts, strict=False)):
            if part != first:
                break
            parts[at] = now[at]
        return "/".join(parts)

    def follow(self) -> str | None:
        """Look for the notebook's folder again, and say what has become of it, if anything. Blocks."""
        before, was_lost = self.folder, self.is_lost
        if _inode(before) == self._inodes[-1]:
            self.is_lost = False
            return None
        found = Path(before.anchor)
        for name, inode in zip(before.parts[1:], self._inodes[1:], strict=True):
            found = _entry_with(inode, found, name)
        self.is_lost = not found.is_dir()
        if self.is_lost:
            lost = f"{before} has been moved or removed, so this kernel can neither read nor save there. "
            return None if was_lost else lost + "Put it back, or shut the kernel down and start a new one."
        self.root, self.folder = Path(*found.parts[: len(self.root.parts)]), found
        self._inodes = [_inode(path) for path in (*reversed(found.parents), found)]
        return (
            None if found == before else f"{before} is now {found}. This kernel follows it, by its old name."
        )


def _can_reach(folder: Path, root: Path) -> bool:
    return folder.is_relative_to(root) and not is_hidden("/".join(folder.relative_to(root).parts))


def _is_public(folder: Path) -> bool:
    """As /tmp is. Anyone could put a marker there."""
    return bool(folder.stat().st_mode & stat.S_ISVTX)


def _inode(path: Path) -> int | None:
    with contextlib.suppress(OSError):
        return path.lstat().st_ino
    return None


def _entry_with(inode: int | None, folder: Path, name: str) -> Path:
    """If `name` has gone from `folder`, the entry that it has been renamed to; or else `name`."""
    with contextlib.suppress(OSError):
        if not os.path.lexists(folder / name):
            for path in folder.iterdir():
                if _inode(path) == inode and not is_hidden(path.name):
                    return path
    return folder / name
