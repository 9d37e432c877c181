"""A cluster's saved states and datasets. Their names are rows, and their files are trees.

The folder here has only copies, which go once no kernel on this disk has needed them for a while.
The methods block, as Catalog's do.
"""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from warmcell._util import sparse
from warmcell.bundle import layout
from warmcell.bundle.keys import DataKey, WrappedKey
from warmcell.catalog.catalog import MAX_NAMES, PARTIAL, Catalog, too_many_names
from warmcell.catalog.entries import NAME, Entry
from warmcell.cluster import keyring, packs, postgres, trees
from warmcell.cluster.bases import Bases
from warmcell.cluster.shared import Cluster
from warmcell.errors import Conflict
from warmcell.protocol.catalog import Kind
from warmcell.settings import Settings
from warmcell.storage.schema import Run

COPY_TTL = 3600.0


class ClusterCatalog(Catalog):
    def __init__(self, settings: Settings, cluster: Cluster, bases: Bases) -> None:
        super().__init__(settings)
        self._cluster = cluster
        self._database = cluster.database
        self._bases = bases
        self._shared: set[str] = set()  # as each was when it was last read

    def all(self) -> list[Entry]:
        """None is this host's own."""
        return []

    def named(self, kind: Kind, name: str | None = None, *, for_owner: str | None = None) -> list[Entry]:
        conditions = {"kind = ?": kind, "name = ?": name, "(owner = ? OR shared = 1)": for_owner}
        given = {condition: value for condition, value in conditions.items() if value is not None}
        select = f"SELECT entry, data_key, shared FROM entries WHERE {' AND '.join(given)}"
        found = [self._entry(*row) for row in self._database.run(select, *given.values())]
        return sorted(found, key=lambda entry: entry.created)

    def is_shared(self, entry: Entry) -> bool:
        return entry.id in self._shared

    def fetch(self, entry: Entry) -> None:
        if entry.state:
            self._cluster.templates.fetch(f"templates/{entry.state.template}")
        self._fetch(entry.id, entry.state.base_id if entry.state else None)

    def hold(self, ids: Iterable[str], user: Path) -> None:
        for id in (ids := list(ids)):
            self._fetch(id)
        super().hold(ids, user)

    def require_room(self, kind: Kind, owner: str, name: str) -> None:
        _require_room(self._database.run, kind, owner, name)

    def publish(self, staging: Path, entry: Entry, by_admin: bool) -> None:
        self.push(staging, entry)
        self.name(entry, by_admin)
        layout.sync_files(staging)
        with self._locked(), contextlib.suppress(OSError):  # a kernel may have fetched it already
            staging.rename(self.folder / entry.id)

    def push(self, folder: Path, entry: Entry) -> None:
        """Upload an entry's files, and give it no name."""
        state, size = entry.state, entry.stored_bytes
        others = [name for name in os.listdir(folder) if name.startswith(("needs-", "base-"))]
        if state:
            self._bases.push(state.base_id, folder, entry.owner)
            self._cluster.templates.push(self._home / "templates" / state.template)
            size = sparse.stored_bytes(folder, but=layout.BASE_NAME.fullmatch)
        self._cluster.trees.push(
            f"catalog/{entry.id}",
            lambda: packs.everything_in(folder, but=[NAME, "shared", "removed", *others]),
            owner=entry.owner,
            stored_bytes=size,
        )

    def name(self, entry: Entry, by_admin: bool) -> None:
        """Give an entry that has been pushed its name. Only an admin's stays shared."""
        key, needs = None, [f"catalog/{entry.id}"]
        if state := entry.state:
            key = keyring.wrap(self._home, DataKey.unwrap(self._home, state.base_id, state.key))
            needs += [f"bases/{state.base_id}", f"templates/{state.template}"]
            needs += [f"catalog/{id}" for id in state.datasets.values()]
            entry = _with_key(entry, WrappedKey("", b""))  # so that a rotation leaves no copy
        with self._database.transaction() as run:
            postgres.lock(run, f"catalog of {entry.owner}")
            _require_room(run, entry.kind, entry.owner, entry.name)
            is_shared = _unname(run, entry) and by_admin
            row = entry.id, entry.kind, entry.owner, entry.name, int(is_shared), key
            run("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?)", *row, msgspec.json.encode(entry).decode())
            trees.set_needs(run, f"names/{entry.id}", needs)
        if is_shared:
            self._shared.add(entry.id)

    def remove(self, entry: Entry) -> None:
        with self._database.transaction() as run:
            _unname(run, entry)

    def share(self, entry: Entry, shared: bool) -> None:
        try:
            self._database.run("UPDATE entries SET shared = ? WHERE id = ?", int(shared), entry.id)
        except Conflict:
            raise Conflict(
                f"another owner's {entry.name!r} is shared already; stop sharing it first"
            ) from None

    def _condemn_unneeded(self) -> None:
        for copy in self.folder.iterdir():
            is_old = not copy.suffix and copy.stat().st_mtime < time.time() - COPY_TTL
            if is_old and not self._is_needed(copy.name):
                copy.rename(copy.with_suffix(PARTIAL))

    def _fetch(self, id: str, base_id: str | None = None) -> None:
        copy, tree = self.folder / id, f"catalog/{id}"
        with self._cluster.trees.alone_with(tree):
            with self._locked(), contextlib.suppress(FileNotFoundError):
                os.utime(copy)
                return
            with self._locked_staging() as staging:
                self._cluster.trees.fetch(tree, staging)
                if base_id:
                    self._bases.fetch(base_id, staging)
                layout.sync_files(staging)
                with self._locked():
                    if not copy.exists():
                        staging.rename(copy)

    def _entry(self, stored: str, key: str | None, is_shared: int) -> Entry:
        entry = msgspec.json.decode(stored, type=Entry)
        (self._shared.add if is_shared else self._shared.discard)(entry.id)
        return _with_key(entry, keyring.wrapped(key)) if key else entry


def _with_key(entry: Entry, key: WrappedKey) -> Entry:
    assert entry.state is not None
    return msgspec.structs.replace(entry, state=msgspec.structs.replace(entry.state, key=key))


def _require_room(run: Run, kind: Kind, owner: str, name: str) -> None:
    [(others,)] = run(
        "SELECT count(*) FROM entries WHERE kind = ? AND owner = ? AND name <> ?", kind, owner, name
    )
    if others >= MAX_NAMES:
        raise too_many_names(kind)


def _unname(run: Run, entry: Entry) -> bool:
    """Free its name, and say whether what had that was shared."""
    delete = "DELETE FROM entries WHERE kind = ? AND owner = ? AND name = ? RETURNING id, shared"
    for id, was_shared in run(delete, entry.kind, entry.owner, entry.name):
        trees.set_needs(run, f"names/{id}", ())
        return bool(was_shared)
    return False
