"""state.sqlite, in the state folder: the tokens, and an index with a copy of each kernel's record.

Its `user_version` is the format of the folder.
"""

import contextlib
import sqlite3
import threading
from pathlib import Path
from typing import Any

from warmcell._util import scratch
from warmcell.errors import HostError, IntegrityError

FORMAT = 1
NAME = "state.sqlite"
FILES = (f"{NAME}-shm", f"{NAME}-wal", NAME)

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS kernels (id TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS tokens (
    id TEXT PRIMARY KEY, owner TEXT NOT NULL, admin INTEGER NOT NULL, created REAL NOT NULL, expires REAL,
    kernel TEXT, parent TEXT, digest TEXT NOT NULL UNIQUE
);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)  # the last: a table is gone


class Damaged(HostError):
    """The database is not as it was written."""


class Database:
    """One connection, made when it is first needed. Its methods block, and any thread may call them."""

    def __init__(self, folder: Path, *, durable: bool = True) -> None:
        """Unless it is `durable`, a write does not wait for the disk."""
        self._path = scratch.private_folder(folder, "state_dir") / NAME
        self._durable = durable
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None

    def run(self, statement: str, *values: object) -> list[Any]:
        try:
            with self._lock:
                return self._run(statement, values)
        except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in _DAMAGE or isinstance(error, UnicodeDecodeError):
                raise Damaged(
                    f"{self._path} is damaged ({error}); start the gateway again, and it will make a new one"
                ) from error
            raise HostError(f"cannot use the state in {self._path.parent}: {error}") from error

    def check(self) -> None:
        """Raise Damaged if any part of it cannot be read."""
        found = self.run("PRAGMA quick_check(1)")
        if found != [("ok",)]:
            raise Damaged(f"{self._path} is damaged ({found[0][0]})")
        self.run("SELECT count(*) FROM kernels, tokens WHERE 0")

    def _run(self, statement: str, values: tuple[object, ...]) -> list[Any]:
        try:
            self._connection = self._connection or self._connect()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_IOERR_SHMSIZE:
                raise
            # The disk has no room for the file that connections share. One that is alone needs none.
            with contextlib.closing(self._connect("EXCLUSIVE")) as alone:
                return alone.execute(statement, values).fetchall()
        return self._connection.execute(statement, values).fetchall()

    def _connect(self, locking: str = "NORMAL") -> sqlite3.Connection:
        if not self._path.exists():  # closing a descriptor of it would drop our other connections' locks
            self._path.touch(0o600)
        with contextlib.ExitStack() as unless_ready:
            connection = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
            unless_ready.callback(connection.close)
            connection.execute(f"PRAGMA locking_mode = {locking}")
            version = connection.execute("PRAGMA user_version").fetchone()[0]
            if version > FORMAT:
                raise IntegrityError(
                    f"the state in {self._path.parent} is in format {version}, "
                    "from a later warmcell; use that one"
                )
            connection.execute(f"PRAGMA synchronous = {'FULL' if self._durable else 'NORMAL'}")
            if not version:
                connection.executescript("PRAGMA journal_mode = WAL;" + _SCHEMA)
            unless_ready.pop_all()
        return connection
