"""Keeps the files that kernels overwrite or remove, up to a limit, so that they can be brought back."""

import contextlib
import os
import secrets
import shutil
from pathlib import Path
from typing import NamedTuple

from warmcell.jupyter.share.ledger import Ledger

_LEAST_SIZE = 4096  # that a version counts for


class Version(NamedTuple):
    id: int
    path: Path  # where it was
    replaced_by: str  # one kernel, or one command


class History:
    """One writer's use of the history. Its methods block, and those that write need the ledger's lock."""

    def __init__(self, ledger: Ledger, limit: int) -> None:
        self._ledger = ledger
        self._limit = limit
        self._folder = ledger.folder / "versions"
        self._writer = secrets.token_hex(8)

    def obstacle(self, size: int) -> str | None:
        """Why a user's file of this size must not be overwritten. A limit of 0 promises no undo."""
        if not self._limit:
            return None
        return "it is larger than `undo_mib`" if size > self._limit else self._ledger.fault

    def keep(self, path: Path, *, is_users: bool) -> None:
        """Call before the file is replaced or removed. A kernel's work never pushes out the user's."""
        found = path.lstat()
        size = max(found.st_size, _LEAST_SIZE)
        if self._ledger.fault or not self._make_room(size, is_users=is_users):
            return
        insert = "INSERT INTO versions VALUES (NULL, ?, ?, ?, ?)"
        self._ledger.run(insert, os.fsencode(path), size, is_users, self._writer)
        [(id,)] = self._ledger.run("SELECT last_insert_rowid()")
        try:
            self._folder.mkdir(exist_ok=True)
            _preserve(path, self.content_of(id), is_only_name=found.st_nlink == 1)
        except OSError:
            self.drop(id)
            raise

    def beneath(self, folder: Path) -> list[Version]:
        """The newest first."""
        rows = self._ledger.run("SELECT id, path, replaced_by FROM versions ORDER BY id DESC")
        versions = (Version(id, Path(os.fsdecode(path)), writer) for id, path, writer in rows)
        return [version for version in versions if version.path.is_relative_to(folder)]

    def content_of(self, id: int) -> Path:
        return self._folder / str(id)

    def drop(self, id: int) -> None:
        self.content_of(id).unlink(missing_ok=True)
        self._ledger.run("DELETE FROM versions WHERE id = ?", id)

    def _make_room(self, size: int, *, is_users: bool) -> bool:
        sums = "SELECT total(size), total(size * is_users) FROM versions"
        [(used, used_by_users)] = self._ledger.run(sums)
        if size + (0 if is_users else used_by_users) > self._limit:
            return False
        while used + size > self._limit:
            [(id, freed)] = self._ledger.run("SELECT id, size FROM versions ORDER BY is_users, id LIMIT 1")
            self.drop(id)
            used -= freed
        return True


def _preserve(file: Path, copy: Path, *, is_only_name: bool) -> None:
    """On one file system, a hard link does it at no cost."""
    copy.unlink(missing_ok=True)  # from a writer that was killed
    if is_only_name and file.stat().st_dev == copy.parent.stat().st_dev:
        with contextlib.suppress(OSError):  # not every file system has them
            copy.hardlink_to(file)
            return
    shutil.copy2(file, copy)
