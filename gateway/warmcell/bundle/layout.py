"""A suspended kernel as files: two disks and a snapshot in one folder, and a SnapshotInfo that opens them.

A snapshot is in a folder, under its own name, only while the disks there match it. It is withdrawn before
its guest runs again. So whenever we are killed, old memory cannot meet a newer disk.

The functions here block.
"""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from warmcell._util import sparse
from warmcell.errors import IntegrityError
from warmcell.protocol.activity import Request

DISK, SECOND_DISK = "disk", "spare"  # /workspace is always on DISK
SNAPSHOT_NAME = re.compile(r"snapshot-[0-9a-f]{16}(\.withdrawn)?")
BASE_NAME = re.compile(r"base-[0-9a-f]{32}")

Renewal = Literal["none", "all", "all but random state"]
Stamp = list[int]  # when each disk was last written

_COARSEST_CLOCK_NS = 2 * 10**9  # of any file system


class BaseInfo(msgspec.Struct, frozen=True):
    """What a manifest says of a base snapshot; see `bases`. The fields' names are a stored format."""

    id: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{32}$")]
    sealed_key: bytes  # with the kernel's data key
    size: int


class SnapshotInfo(msgspec.Struct, frozen=True):
    """What a manifest says of a snapshot. The fields' names are a stored format."""

    template: str
    salt: bytes
    size: int
    used_disk: bool
    session: str
    pending: dict[str, Request]
    comms: dict[str, str]
    renewal: Renewal = "none"  # how much of a new identity it is owed, as a copy, when it first runs
    disk_sizes: dict[str, int] = {}
    staged_in: str = ""  # after a rollback, the subfolder that its files are in until `install`
    has_data_key: bool = False  # or else its key comes from the host key
    base: BaseInfo | None = None  # which its pages are changes to, in the place of the template
    page_bytes: int = 0  # before compression

    def path(self, folder: Path) -> Path:
        return snapshot_path(folder, self.salt)


def snapshot_path(folder: Path, salt: bytes) -> Path:
    return folder / f"snapshot-{salt[:8].hex()}"


def base_path(folder: Path, id: str) -> Path:
    return folder / f"base-{id}"


def own_bytes(folder: Path) -> int:
    """What a folder's files take on disk, without the bases that it shares."""
    return sparse.stored_bytes(folder, deep=False, but=BASE_NAME.fullmatch)


def has_snapshot(snapshot: SnapshotInfo, folder: Path) -> bool:
    return snapshot.path(folder).exists() or snapshot.path(folder / snapshot.staged_in).exists()


def disk_sizes(folder: Path) -> dict[str, int]:
    return {name: (folder / name).stat().st_size for name in (DISK, SECOND_DISK)}


def check_disks(snapshot: SnapshotInfo, folder: Path) -> None:
    """Refuse a disk that is missing or was cut short, as by a copy that did not finish."""
    for name in (DISK, SECOND_DISK):
        path = folder / name
        if not path.exists() or path.stat().st_size < snapshot.disk_sizes.get(name, 0):
            raise IntegrityError(f"{path} is missing or has been cut short; put the original back")


def copy_disks(source: Path, target: Path) -> None:
    for name in (DISK, SECOND_DISK):
        sparse.copy(source / name, target / name)


def withdraw(snapshot: SnapshotInfo, folder: Path) -> None:
    """Take the snapshot out of use: for good, if we are killed before a `reinstate`."""
    snapshot.path(folder).rename(_withdrawn(snapshot, folder))
    sync(folder)


def stamp_disks(folder: Path) -> Stamp:
    """Their times are moved into the past if need be, so that any write from now on changes them."""
    for name in (DISK, SECOND_DISK):
        found, past = (folder / name).stat(), time.time_ns() - _COARSEST_CLOCK_NS
        if found.st_mtime_ns > past:
            os.utime(folder / name, ns=(found.st_atime_ns, past))
    return read_stamp(folder)


def read_stamp(folder: Path) -> Stamp:
    return [(folder / name).stat().st_mtime_ns for name in (DISK, SECOND_DISK)]


def reinstate(snapshot: SnapshotInfo, folder: Path, stamp: Stamp) -> bool:
    """Undo `withdraw`, however far it got, and say whether that was safe. The VMM must have ended."""
    with contextlib.suppress(OSError):
        if read_stamp(folder) == stamp:
            with contextlib.suppress(FileNotFoundError):
                _withdrawn(snapshot, folder).rename(snapshot.path(folder))
            return snapshot.path(folder).exists()
    return False


def discard(snapshot: SnapshotInfo, folder: Path) -> None:
    """Free the space of a snapshot that nothing names. It takes no descriptor, and does not fail."""
    for path in (snapshot.path(folder), _withdrawn(snapshot, folder)):
        with contextlib.suppress(OSError):
            path.unlink()


def discard_snapshots(folder: Path) -> None:
    """Make sure that no snapshot is there, before anything changes the disks."""
    if names := list(filter(SNAPSHOT_NAME.fullmatch, os.listdir(folder))):
        for name in names:
            (folder / name).unlink()
        sync(folder)


def install(snapshot: SnapshotInfo, folder: Path) -> None:
    """Move a rollback's files into place, the snapshot last. It goes on from wherever it was cut short."""
    staged = folder / snapshot.staged_in
    if snapshot.staged_in and snapshot.path(staged).exists():
        discard_snapshots(folder)
        for name in (DISK, SECOND_DISK):
            with contextlib.suppress(FileNotFoundError):
                os.replace(staged / name, folder / name)
        if snapshot.base and (base := base_path(staged, snapshot.base.id)).exists():
            os.replace(base, folder / base.name)
            base.unlink(missing_ok=True)  # if both were links to one file, that did nothing
        sync(folder)
        os.replace(snapshot.path(staged), snapshot.path(folder))
        staged.rmdir()


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sync_files(folder: Path) -> None:
    """Put a folder's own files, and their names, safely on disk."""
    sync(*(path for path in folder.iterdir() if path.is_file()), folder)


def _withdrawn(snapshot: SnapshotInfo, folder: Path) -> Path:
    return snapshot.path(folder).with_suffix(".withdrawn")
