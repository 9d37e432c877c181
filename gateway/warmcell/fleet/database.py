"""state.sqlite, in the state folder. Its `user_version` is the format of the folder and all that is in it."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import msgspec

from warmcell.errors import HostError, IntegrityError
from warmcell.machine import scratch

FORMAT = 1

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


def connect(folder: Path) -> sqlite3.Connection:
    path = scratch.private_folder(folder, "state_dir") / "state.sqlite"
    with reporting(folder), contextlib.ExitStack() as stack:
        path.touch(0o600)
        database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        stack.callback(database.close)
        if (found := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
            raise IntegrityError(
                f"the state in {folder} is in format {found}, from a later warmcell; use that one"
            )
        if not found:
            database.executescript("PRAGMA journal_mode = WAL;" + _SCHEMA)
        database.execute("PRAGMA synchronous = FULL")
        stack.pop_all()
    return database


@contextlib.contextmanager
def reporting(folder: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, msgspec.DecodeError, OSError) as error:
        raise HostError(f"cannot use the state in {folder}: {error}") from error
