"""A stopped life as files: two disks and a snapshot in one folder, and a Memento that opens them.

A snapshot is in a folder only while the disks there match it. It is removed, for good, before its guest
runs again. So whenever we are killed, old memory cannot meet a newer disk.
"""

import os
from pathlib import Path
from typing import Literal

import msgspec

from warmcell.kernel.activity import Request
from warmcell.machine import sparse

DISK, SPARE = "disk", "spare"  # /workspace is always on DISK

Renewal = Literal["none", "all", "all but random state"]


class Memento(msgspec.Struct, frozen=True):
    template: str
    salt: bytes
    size: int
    used_disk: bool
    session: str
    pending: dict[str, Request]
    comms: dict[str, str]
    renewal: Renewal = "none"  # how much of a new identity it is owed, as a copy, when it first runs

    def path(self, folder: Path) -> Path:
        return snapshot_path(folder, self.salt)


def snapshot_path(folder: Path, salt: bytes) -> Path:
    return folder / f"snapshot-{salt[:8].hex()}"


def copy_disks(source: Path, target: Path) -> None:
    for name in (DISK, SPARE):
        sparse.copy(source / name, target / name)


def discard_snapshots(folder: Path) -> None:
    if paths := list(folder.glob("snapshot-*")):
        for path in paths:
            path.unlink()
        sync(folder)


def move(memento: Memento, source: Path, target: Path) -> None:
    """Into a folder that has no snapshot. The snapshot goes last."""
    for name in (DISK, SPARE, memento.path(source).name):
        sync(source / name)
        os.replace(source / name, target / name)


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
