"""A worker's state folder. It has the kernels that the worker holds, and for a while those that it gave up.

worker-id             its name in the cluster, which outlasts the process
kernels/ID/uploaded   if the bucket has all that this copy has, so that it may be deleted
bases/                see `bases`

The methods here block.
"""

import contextlib
import logging
import os
import secrets
import shutil
import time
from pathlib import Path

import msgspec

from warmcell.bundle import folders, layout, manifest
from warmcell.bundle.records import Record
from warmcell.errors import on_host
from warmcell.manager.durable_store import DurableStore
from warmcell.manager.recovery import Recovery

log = logging.getLogger(__name__)

COPY_TTL = 3600.0  # seconds that a copy is kept, in case its kernel comes back
LEAST_FREE = 0.2  # of the disk. With less, no copy is kept

_UPLOADED = "uploaded"


class WorkerStore(DurableStore):
    def identity(self) -> tuple[str, str]:
        """Its id, and what a copy of this folder would not have in common with it."""
        path = self.folder / "worker-id"
        with on_host(f"use {path}"):
            if not (path.exists() and path.read_text()):
                path.write_text(secrets.token_hex(8))
                layout.sync(path, self.folder)
            found, boot = self.folder.stat(), Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            return path.read_text(), f"{boot}/{found.st_dev}/{found.st_ino}"

    def read(self, id: str) -> Record | None:
        """The record of this worker's copy, if it has a whole one."""
        folder = self.folder_of(id)
        return self._recovery().try_kernel(folder, None) if folder.exists() else None

    def is_uploaded(self, id: str) -> bool:
        return (self.folder_of(id) / _UPLOADED).exists()

    def not_uploaded(self) -> set[str]:
        return {id for id in self._ids() if not self.is_uploaded(id)}

    def put(self, record: Record) -> None:
        """Make a copy whole, that has all that the bucket has and no more."""
        folder = self.folder_of(record.id)
        manifest.write(folder, msgspec.json.encode(record))
        (folder / _UPLOADED).touch()
        folders.commit(folder)

    def begin_changes(self, id: str) -> None:
        (self.folder_of(id) / _UPLOADED).unlink(missing_ok=True)
        layout.sync(self.folder_of(id))

    def discard(self, id: str) -> None:
        """Remove a copy that is out of date. If the bucket never got all of it, it is only set aside."""
        folder = self.folder_of(id)
        if not folder.exists():
            return
        if self.is_uploaded(id) or folders.is_disposable(folder):
            folders.condemn(folder)
            folders.remove(folder)
        else:
            aside = self._recovery().set_aside(folder)
            log.warning("kernel %s went on elsewhere, or was stopped; what it had here is in %s", id, aside)
        self._index.remove(id)

    def unwanted(self) -> list[str]:
        """The copies that have been kept for long enough."""
        disk, found = shutil.disk_usage(self.folder), []
        oldest = time.time() - (COPY_TTL if disk.free > LEAST_FREE * disk.total else 0)
        for id in self._ids():
            with contextlib.suppress(FileNotFoundError):
                found += [id] if (self.folder_of(id) / _UPLOADED).stat().st_mtime < oldest else []
        return found

    def _ids(self) -> list[str]:
        return list(filter(folders.KERNEL_ID.fullmatch, os.listdir(self._kernels)))

    def _recovery(self) -> Recovery:
        return Recovery(self.folder, self._kernels, self._index)
