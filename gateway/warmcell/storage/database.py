"""state.sqlite, in the state folder: the tokens, and an index with a copy of each kernel's record.

Its `user_version` is the format of the folder.
"""

import abc
import contextlib
import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from warmcell._util import scratch
from warmcell.errors import HostError, IntegrityError
from warmcell.storage import schema

T = TypeVar("T")

FORMAT = 1
NAME = "state.sqlite"
FILES = (f"{NAME}-shm", f"{NAME}-wal", NAME)

_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)  # the last: a table is gone


class Damaged(HostError):
    """The database is not as it was written."""


class Sql(abc.ABC):
    """SQLite or PostgreSQL, with the tables of `schema`. Its methods block, and any thread may call them."""

    is_remote = False

    @abc.abstractmethod
    def run(self, statement: str, *values: object) -> list[Any]:
        """The rows of one statement, which has a `?` for each value."""

    @abc.abstractmethod
    def close(self) -> None: ...

    async def ask(self, question: Callable[..., T], *arguments: object) -> T:
        """From the event loop, call something that reads. It waits there for no other machine."""
        return question(*arguments)


class Database(Sql):
    """One connection to SQLite, made when it is first needed."""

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
                connection.execute("PRAGMA journal_mode = WAL")
                _migrate(connection)
            elif not _is_migrated(connection):
                with contextlib.suppress(sqlite3.OperationalError):  # on a full disk, one host does without
                    _migrate(connection)
            unless_ready.pop_all()
        return connection


def _is_migrated(connection: sqlite3.Connection) -> bool:
    with contextlib.suppress(sqlite3.OperationalError):  # release e38898d had no such table
        return len(connection.execute("SELECT number FROM migrations").fetchall()) >= len(schema.MIGRATIONS)
    return False


def _migrate(connection: sqlite3.Connection) -> None:
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        schema.migrate(lambda statement, *values: connection.execute(statement, values).fetchall(), "BINARY")
        connection.execute(f"PRAGMA user_version = {FORMAT}")
