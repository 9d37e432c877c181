"""What warmcell remembers of the files that kernels have saved on this host. It is kept outside any project.

    changes/ledger.sqlite    the tables below
    changes/versions/ID      the content of each row of `versions`

All methods block.
"""

import contextlib
import json
import logging
import os
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from warmcell._util.safe_write import Stamp
from warmcell.errors import HostError

log = logging.getLogger(__name__)

FORMAT = 1
MAX_SAVES = 1_000_000  # that are on record. Older files then count as the user's own

_LOCK_TIMEOUT = 120.0
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS saves (file TEXT UNIQUE, original TEXT);
CREATE TABLE IF NOT EXISTS versions (
    id INTEGER PRIMARY KEY AUTOINCREMENT, size INTEGER, is_users INTEGER, replaced_by TEXT,
    folder BLOB, folder_inode TEXT, name BLOB, existed INTEGER, save TEXT
);
CREATE INDEX IF NOT EXISTS eviction_order ON versions (is_users, id, size, replaced_by);
PRAGMA user_version = {FORMAT};
"""


class Save(NamedTuple):
    """The record of a file that a kernel wrote, and that nobody has changed since."""

    original: Stamp | None  # the user's file of that name, as it was then


class Ledger:
    """A file is known by its inode, size and time. So its record follows a rename, and ends with an edit."""

    def __init__(self, home: Path) -> None:
        self.folder = home / "changes"
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._fault: str | None = None

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None

    @property
    def fault(self) -> str | None:
        """Why it lasts only as long as this process, if that is so."""
        self.run("SELECT 1")
        return self._fault

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep out every other writer of this user's projects, in any process."""
        with self._lock:
            self.run("BEGIN IMMEDIATE")
            try:
                yield
            finally:
                self.run("COMMIT")  # even after a failure, since what was done to files stands

    def find(self, file: os.stat_result) -> Save | None:
        for (original,) in self.run("SELECT original FROM saves WHERE file = ?", _key(file)):
            return Save(tuple(stamp) if (stamp := json.loads(original)) else None)
        return None

    def record(self, file: os.stat_result, original: Stamp | None) -> None:
        self.run("INSERT OR REPLACE INTO saves VALUES (?, ?)", _key(file), json.dumps(original))
        self.run("DELETE FROM saves WHERE rowid <= last_insert_rowid() - ?", MAX_SAVES)

    def forget(self, file: os.stat_result) -> None:
        self.run("DELETE FROM saves WHERE file = ?", _key(file))

    def run(self, statement: str, *values: object) -> list[Any]:
        with self._lock:
            try:
                self._connection = self._connection or self._connect()
                return self._connection.execute(statement, values).fetchall()
            except sqlite3.Error as error:
                raise HostError(f"cannot use the ledger in {self.folder} ({error})") from error

    def _connect(self) -> sqlite3.Connection:
        """Results must be saved even if the ledger cannot be."""
        try:
            self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.folder.mkdir(mode=0o700, exist_ok=True)
            return _open(self.folder / "ledger.sqlite")
        except (OSError, sqlite3.Error) as error:
            self._fault = f"cannot use the ledger in {self.folder} ({error}); mend or move that folder"
            log.warning("%s", self._fault)
            return _open(":memory:")


def _open(path: Path | str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, _LOCK_TIMEOUT, isolation_level=None, check_same_thread=False)
    with contextlib.ExitStack() as undo:
        undo.callback(connection.close)
        [version] = connection.execute("PRAGMA user_version").fetchone()
        if version > FORMAT:
            raise sqlite3.DatabaseError(f"it is in format {version}, from a later warmcell")
        if not version:
            connection.executescript(_SCHEMA)
        connection.execute("PRAGMA synchronous = NORMAL")
        undo.pop_all()
    return connection


def _key(file: os.stat_result) -> str:
    return f"{file.st_ino}:{file.st_size}:{file.st_mtime_ns}"
