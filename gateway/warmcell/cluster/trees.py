"""Trees: files that never change and that many kernels may need. The methods here block.

A tree is an artifact, a base snapshot, or an entry of the catalog. Its id is KIND/ID. It stays for as long as
a kernel, a name in the catalog or another tree needs it.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from warmcell._util.units import MIB
from warmcell.bundle.keys import DataKey
from warmcell.cluster import batches, keyring, packs
from warmcell.cluster.bucket import Bucket
from warmcell.cluster.packs import Listing, Packer
from warmcell.cluster.postgres import NOW, Postgres
from warmcell.errors import IntegrityError
from warmcell.storage.schema import Run

GRACE = 3600.0  # seconds for whoever has pushed or found a tree to say that it needs it
UNUSED_TEMPLATE_TTL = 30 * 86_400.0  # any worker can build one again, with no download


class Trees:
    def __init__(self, database: Postgres, bucket: Bucket, home: Path) -> None:
        self._database = database
        self._bucket = bucket
        self._home = home
        self._locks: weakref.WeakValueDictionary[str, threading.RLock] = weakref.WeakValueDictionary()
        self._making_lock = threading.Lock()

    @contextlib.contextmanager
    def alone_with(self, id: str) -> Iterator[None]:
        """So that this process moves a tree once, however many kernels ask for it."""
        with self._making_lock:
            lock = self._locks.setdefault(id, threading.RLock())
        with lock:
            yield

    def has(self, id: str) -> bool:
        """If so, it stays for at least half of GRACE."""
        return bool(
            self._database.run(f"SELECT 1 FROM trees WHERE id = ? AND used > {NOW} - ?", id, GRACE / 2)
            or self._database.run(f"UPDATE trees SET used = {NOW} WHERE id = ? RETURNING 1", id)
        )

    def push(
        self,
        id: str,
        paths: Callable[[], Mapping[bytes, Path]],
        *,
        owner: str = "",
        stored_bytes: int = 0,
        needs: Collection[str] = (),
    ) -> None:
        """Upload it, unless it is there. While it is needed, it counts against its `owner`'s quota."""
        with self.alone_with(id):
            if self.has(id):
                return
            key, batch = DataKey(id), batches.begin(self._database, id)
            packer = Packer(self._bucket, key, Listing(), ())
            packer.add(batch, paths())
            listing = packer.finish(batch)
            row = id, owner, keyring.wrap(self._home, key), listing.name, stored_bytes / MIB
            with self._database.transaction() as run:
                if run(
                    f"INSERT INTO trees VALUES (?, ?, ?, ?, ?, {NOW}) ON CONFLICT DO NOTHING RETURNING 1",
                    *row,
                ):
                    batches.keep(run, id, listing)
                    set_needs(run, id, needs)

    def fetch(self, id: str, folder: Path) -> None:
        for stored, name in self._database.run("SELECT data_key, listing FROM trees WHERE id = ?", id):
            key = keyring.unwrap(self._home, stored)
            packs.unpack(self._bucket, key, packs.read_listing(self._bucket, key, name).nodes, folder)
            return
        raise IntegrityError(f"the cluster has no {id}")

    def sweep(self) -> None:
        """Let go of those that nothing needs. What was built from a download stays until it is replaced."""
        with self._database.transaction() as run:
            for (id,) in run(
                f"""DELETE FROM trees WHERE used < {NOW} - ?
                AND NOT EXISTS (SELECT FROM needs WHERE tree = id) AND (
                    NOT EXISTS (SELECT FROM builds WHERE tree = id)
                    OR id ~ '^(templates|images)/' AND used < {NOW} - ?
                ) RETURNING id""",
                GRACE,
                UNUSED_TEMPLATE_TTL,
            ):
                set_needs(run, id, ())
                batches.keep(run, id, Listing())


def set_needs(run: Run, user: str, trees: Collection[str]) -> None:
    run("DELETE FROM needs WHERE user_id = ? AND tree <> ALL(?)", user, list(trees))
    if trees:
        run("INSERT INTO needs SELECT ?, unnest(?::text[]) ON CONFLICT DO NOTHING", user, list(trees))
