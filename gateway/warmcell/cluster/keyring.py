"""The data keys in a cluster's rows, each wrapped by the host key; and a change of that key.

The functions here block.
"""

from pathlib import Path

import msgspec

from warmcell.bundle.keys import DataKey, WrappedKey
from warmcell.cluster.postgres import Postgres
from warmcell.errors import IntegrityError
from warmcell.storage import hostkey

_TABLES = {"placements": "kernel", "trees": "id", "entries": "id"}
_AT_ONCE = 500


class _Stored(msgspec.Struct):
    subject: str
    key: WrappedKey


def wrap(home: Path, key: DataKey) -> str:
    return msgspec.json.encode(_Stored(key.kernel_id, key.wrap(home))).decode()


def wrapped(stored: str) -> WrappedKey:
    return msgspec.json.decode(stored, type=_Stored).key


def unwrap(home: Path, stored: str) -> DataKey:
    found = msgspec.json.decode(stored, type=_Stored)
    return DataKey.unwrap(home, found.subject, found.key)


def check(database: Postgres, home: Path) -> None:
    """Refuse a host that lacks the cluster's key. The first to ask decides which that is."""
    ours = hostkey.ids(home)
    database.run("INSERT INTO facts VALUES ('host key', ?) ON CONFLICT DO NOTHING", ours[0])
    [(theirs,)] = database.run("SELECT value FROM facts WHERE name = 'host key'")
    if theirs not in ours:
        raise IntegrityError(
            f"this cluster has another host key ({theirs}); give every worker that one, as `host_key`"
        )


def rotate(database: Postgres, home: Path) -> int:
    """Wrap every data key with the first host key, and say how many had another."""
    current, count = hostkey.ids(home)[0], 0
    for table, id in _TABLES.items():
        select = (
            f"SELECT {id}, data_key FROM {table} WHERE {id} > ? AND data_key IS NOT NULL ORDER BY 1 LIMIT ?"
        )
        last = ""
        while rows := database.run(select, last, _AT_ONCE):
            with database.transaction() as run:
                for last, stored in rows:
                    if wrapped(stored).host_key != current:
                        run(
                            f"UPDATE {table} SET data_key = ? WHERE {id} = ?",
                            wrap(home, unwrap(home, stored)),
                            last,
                        )
                        count += 1
    database.run("UPDATE facts SET value = ? WHERE name = 'host key'", current)
    return count
