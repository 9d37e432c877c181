"""Keeps the files that kernels overwrite or remove, up to a limit, so that they can be brought back."""

import contextlib
import json
import os
import secrets
import shutil
from pathlib import Path
from typing import NamedTuple

from warmcell._util.safe_write import DEFAULT_NAME
from warmcell.jupyter.share.ledger import Ledger, Save

_LEAST_SIZE = 4096  # that a version counts for


class Version(NamedTuple):
    id: int
    replaced_by: str  # one kernel, or one command
    folder: Path  # the nearest of the user's own
    folder_inode: int  # by which it is found again, if it is renamed
    name: str  # from there
    existed: bool  # if not, undoing it takes a file away
    save: Save | None  # its record, if a kernel had written it

    @property
    def path(self) -> Path:
        return self.folder / self.name


class History:
    """One writer's use of the history. Its methods block, and those that write need the ledger's lock."""

    def __init__(self, ledger: Ledger, limit: int) -> None:
        self._ledger = ledger
        self._limit = limit
        self._folder = ledger.folder / "versions"
        self._writer = secrets.token_hex(8)

    def obstacle(self, size: int) -> str | None:
        """Why a user's file of this size must not be replaced. A limit of 0 promises no undo."""
        if not self._limit:
            return None
        ours = "SELECT total(size) FROM versions WHERE is_users AND replaced_by = ?"
        [(promised,)] = self._ledger.run(ours, self._writer)
        is_full = promised + max(size, _LEAST_SIZE) > self._limit
        return "`undo_mib` has no room to keep it" if is_full else self._ledger.fault

    def keep(self, path: Path, *, is_users: bool) -> None:
        """Call before the file is replaced or removed. A kernel's work never pushes out the user's."""
        found = path.lstat()
        id = self._add(path, found.st_size, is_users=is_users, existed=True, save=self._ledger.find(found))
        if id is None:
            return
        try:
            self._folder.mkdir(exist_ok=True)
            _preserve(path, self.content_of(id), is_only_name=found.st_nlink == 1)
        except OSError:
            self.drop(id)
            raise

    def note_new(self, path: Path) -> None:
        """Call before a file is put where there was none."""
        self._add(path, 0, is_users=False, existed=False, save=None)

    def versions(self) -> list[Version]:
        """Of all projects, the newest first."""
        columns = "id, replaced_by, folder, folder_inode, name, existed, save"
        rows = self._ledger.run(f"SELECT {columns} FROM versions ORDER BY id DESC")
        return [
            Version(id, by, Path(os.fsdecode(folder)), int(inode), os.fsdecode(name), existed, _save_in(save))
            for id, by, folder, inode, name, existed, save in rows
        ]

    def content_of(self, id: int) -> Path:
        return self._folder / str(id)

    def drop(self, id: int) -> None:
        self.content_of(id).unlink(missing_ok=True)
        self._ledger.run("DELETE FROM versions WHERE id = ?", id)

    def _add(self, path: Path, size: int, *, is_users: bool, existed: bool, save: Save | None) -> int | None:
        size = max(size, _LEAST_SIZE)
        if self._ledger.fault or not self._make_room(size, is_users=is_users):
            return None
        folder = next(parent for parent in path.parents if DEFAULT_NAME not in parent.parts)
        place = os.fsencode(folder), str(folder.stat().st_ino), os.fsencode(path.relative_to(folder))
        insert = "INSERT INTO versions VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)"
        self._ledger.run(insert, size, is_users, self._writer, *place, existed, json.dumps(save))
        return int(self._ledger.run("SELECT last_insert_rowid()")[0][0])

    def _make_room(self, size: int, *, is_users: bool) -> bool:
        sums = "SELECT total(size), total(size * is_users) FROM versions"
        [(used, used_by_users)] = self._ledger.run(sums)
        if size + (0 if is_users else used_by_users) > self._limit:
            return False
        oldest = (
            "SELECT id, size FROM versions WHERE NOT (is_users AND replaced_by = ?) ORDER BY is_users, id"
        )
        while used + size > self._limit:
            [(id, freed)] = self._ledger.run(f"{oldest} LIMIT 1", self._writer)  # `obstacle` has seen to that
            self.drop(id)
            used -= freed
        return True


def _save_in(column: str) -> Save | None:
    save = json.loads(column)
    return Save(save[0] and tuple(save[0])) if save else None


def _preserve(file: Path, copy: Path, *, is_only_name: bool) -> None:
    """On one file system, a hard link does it at no cost."""
    copy.unlink(missing_ok=True)  # from a writer that was killed
    if is_only_name and file.stat().st_dev == copy.parent.stat().st_dev:
        with contextlib.suppress(OSError):  # not every file system has them
            copy.hardlink_to(file)
            return
    shutil.copy2(file, copy)
