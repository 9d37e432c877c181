"""A kernel's bundle, to the bucket and back. Its record goes in its row instead. The methods here block."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from warmcell.bundle import layout, unread
from warmcell.bundle.keys import DataKey
from warmcell.bundle.layout import DISK, SECOND_DISK, SnapshotInfo
from warmcell.bundle.records import Record
from warmcell.cluster import batches, packs
from warmcell.cluster.bases import Bases
from warmcell.cluster.packs import Listing, Packer
from warmcell.cluster.shared import Cluster


class Bundles:
    def __init__(self, cluster: Cluster, bases: Bases, home: Path) -> None:
        self._cluster = cluster
        self._bases = bases
        self._home = home

    def read_listing(self, key: DataKey, name: str | None) -> Listing:
        return packs.read_listing(self._cluster.bucket, key, name) if name else Listing()

    def upload(
        self, record: Record, key: DataKey, folder: Path, earlier: Listing, disk_in: Path | None = None
    ) -> Listing:
        """Upload what the record names and `earlier` lacks; and with no snapshot, any disk in `disk_in`."""
        kept = {name for name in earlier.nodes if b"/" not in name} - {unread.NAME.encode()}
        lasting: dict[bytes, Path] = {}
        passing: dict[bytes, Path] = {}  # the next upload will not need these, so they have their own batch
        if record.snapshot and _name_of(record.snapshot) not in earlier.nodes:
            source = _source_of(record.snapshot, folder)
            kept, lasting = set(), {name.encode(): source / name for name in (DISK, SECOND_DISK)}
            passing[_name_of(record.snapshot)] = record.snapshot.path(source)
        elif disk_in and not record.snapshot and (disk_in / DISK).exists():
            kept, lasting = set(), {DISK.encode(): disk_in / DISK}
        if (folder / unread.NAME).exists():
            passing[unread.NAME.encode()] = folder / unread.NAME
        for checkpoint in record.checkpoints.values():
            for file in (DISK, SECOND_DISK, _name_of(checkpoint.snapshot).decode()):
                if (name := f"{checkpoint.folder}/{file}".encode()) in earlier.nodes:
                    kept.add(name)
                else:
                    lasting[name] = folder / name.decode()
        if not (lasting or passing) and kept == set(earlier.nodes):
            return earlier
        packer = Packer(self._cluster.bucket, key, earlier, kept)
        for paths in [some for some in (lasting, passing) if some] or [{}]:
            packer.add(batch := batches.begin(self._cluster.database, user_of(record.id)), paths)
        return packer.finish(batch)

    def push_needs(self, record: Record, folder: Path, more_bases: Iterable[str]) -> None:
        """Upload those of `needs_of` that the cluster lacks."""
        for id in more_bases:
            self._bases.push(id, folder, record.owner)
        for snapshot, holder in _snapshots(record, folder):
            if snapshot.base:
                self._bases.push(snapshot.base.id, _source_of(snapshot, holder), record.owner)
        for tree in needs_of(record):
            if tree.startswith("templates/"):
                self._cluster.templates.push(self._home / tree)

    def download(self, record: Record, key: DataKey, listing: Listing, folder: Path) -> None:
        """Fill an empty folder, but for its manifest. A snapshot that has been spent is left behind."""
        spent = [] if record.snapshot else [b"snapshot-", SECOND_DISK.encode()]
        spent += [] if record.asleep_since else [unread.NAME.encode()]
        nodes = {name: node for name, node in listing.nodes.items() if not name.startswith(tuple(spent))}
        packs.unpack(self._cluster.bucket, key, nodes, folder)
        for snapshot, holder in _snapshots(record, folder):
            if snapshot.base:
                self._bases.fetch(snapshot.base.id, holder)
        for holder in {folder, *(holder for _, holder in _snapshots(record, folder))}:
            layout.sync_files(holder)


def user_of(kernel_id: str) -> str:
    """A kernel's name among the users of batches and trees."""
    return f"kernels/{kernel_id}"


def needs_of(record: Record, more_bases: Iterable[str] = ()) -> frozenset[str]:
    """The ids of the trees that a kernel needs."""
    snapshots = [snapshot for snapshot, _ in _snapshots(record, Path())]
    return frozenset(
        [
            *(f"templates/{id}" for id in (record.template, *(one.template for one in snapshots))),
            *(f"bases/{one.base.id}" for one in snapshots if one.base),
            *(f"bases/{id}" for id in more_bases),
            *(f"catalog/{id}" for id in record.datasets.values()),
        ]
    )


def _snapshots(record: Record, folder: Path) -> Iterator[tuple[SnapshotInfo, Path]]:
    if record.snapshot:
        yield record.snapshot, folder
    for checkpoint in record.checkpoints.values():
        yield checkpoint.snapshot, folder / checkpoint.folder


def _name_of(snapshot: SnapshotInfo) -> bytes:
    return snapshot.path(Path()).name.encode()


def _source_of(snapshot: SnapshotInfo, folder: Path) -> Path:
    """A rollback's files are recorded before they are moved into place."""
    return folder / snapshot.staged_in if snapshot.path(folder / snapshot.staged_in).exists() else folder
