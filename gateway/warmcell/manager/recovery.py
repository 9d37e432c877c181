"""Works out, as a gateway starts, which kernels its state folder holds.

A kernel comes from its manifest, or failing that from its row in the database. What neither explains is
never deleted: a kernel's folder stays where it is, a file is moved to set-aside/, and the log says so.
"""

import contextlib
import logging
import os
import re
import time
from pathlib import Path

import msgspec

from warmcell.bundle import folders, layout, manifest
from warmcell.bundle.records import Record
from warmcell.errors import IntegrityError
from warmcell.manager.index import Index
from warmcell.storage import database

log = logging.getLogger(__name__)

_CHECKPOINT_FOLDER = re.compile(r"[0-9a-f]{32}")
_TOKENS_ARE_LOST = "Owners' tokens cannot be rebuilt: issue new ones with `warmcell token create`"


class Recovery:
    def __init__(self, state: Path, kernels: Path, index: Index) -> None:
        self.unread: list[str] = []  # the ids of kernels that are left as they are
        self._state = state
        self._kernels = kernels
        self._index = index
        self._aside = state / "set-aside" / time.strftime("%Y-%m-%dT%H-%M-%SZ", time.gmtime())

    def run(self) -> list[Record]:
        path = self._state / database.NAME
        had_database = path.exists() and path.stat().st_size > 0
        rows, records = self._read_index(), []
        for name in sorted(os.listdir(self._kernels)):
            folder = self._kernels / name
            if not folders.KERNEL_ID.fullmatch(name) or not folder.is_dir():
                log.warning("%s is not a kernel of warmcell's, and is left alone", folder)
            elif record := self.try_kernel(folder, rows.pop(name, None)):
                records.append(record)
        for id, row in rows.items():
            self._forget_row(id, row)
        if records and not had_database:
            log.warning("%s was missing or empty, and has been rebuilt. %s", path, _TOKENS_ARE_LOST)
        indexed = self._index.rows()
        for record in records:
            if indexed.get(record.id) != msgspec.json.encode(record):
                self._index.put(record.id, msgspec.json.encode(record))
        return sorted(records, key=lambda record: record.created)

    def _read_index(self) -> dict[str, bytes]:
        rows = self._index.rows()
        try:
            self._index.check()
        except database.Damaged as error:
            self._index.close()
            for name in database.FILES:
                with contextlib.suppress(FileNotFoundError):
                    self.set_aside(self._state / name)
            cause = str(error).partition(";")[0]
            log.error("%s. It is set aside in %s, and rebuilt. %s", cause, self._aside, _TOKENS_ARE_LOST)
            for id, row in rows.items():  # for a kernel that has no manifest yet, this is all there is
                self._index.put(id, row.decode(errors="replace").encode())
        return rows

    def try_kernel(self, folder: Path, row: bytes | None) -> Record | None:
        try:
            if folders.is_disposable(folder):
                folders.remove(folder)
                self._index.remove(folder.name)
                return None
            record, is_current = self._read_record(folder, row)
        except (IntegrityError, OSError) as error:
            log.error("%s is not loaded, and is left as it is: %s", folder, error)
            self.unread.append(folder.name)
            return None
        try:
            self._tidy(folder, record, is_current=is_current)
        except OSError as error:  # on a full disk, say, where the gateway must start all the same
            log.warning("%s could not be tidied: %s", folder, error)
        if record.snapshot and not layout.has_snapshot(record.snapshot, folder):
            record.snapshot = record.asleep_since = None
        return record

    def _read_record(self, folder: Path, row: bytes | None) -> tuple[Record, bool]:
        """A kernel's record, and whether it is surely the latest. A row may be from an old database."""
        try:
            return manifest.read(folder), True
        except FileNotFoundError:  # as in a folder that release e38898d wrote
            if row is None:
                raise IntegrityError("it has no manifest, and the database does not know it") from None
        except manifest.Damaged as error:
            if row is None:
                raise
            log.error("kernel %s is read from the database: %s", folder.name, error)
        return manifest.decode(row, folder), False

    def _tidy(self, folder: Path, record: Record, *, is_current: bool) -> None:
        """Finish what a kill cut short, and clear away what it left half made."""
        needed = {checkpoint.folder for checkpoint in record.checkpoints.values()}
        if record.snapshot:
            layout.install(record.snapshot, folder)
            needed.add(record.snapshot.path(folder).name)
            if record.snapshot.base and layout.has_snapshot(record.snapshot, folder):
                needed.add(layout.base_path(folder, record.snapshot.base.id).name)
        for name in set(os.listdir(folder)) - needed:
            if name == manifest.PARTIAL or (is_current and _is_our_own(name)):
                folders.remove_entry(folder / name)
            elif _is_our_own(name) or (name == manifest.NAME and not is_current):
                log.warning("%s is set aside in %s", folder / name, self._aside)
                self.set_aside(folder / name)
        if not is_current:
            manifest.write(folder, msgspec.json.encode(record))
            folders.commit(folder)

    def _forget_row(self, id: str, row: bytes) -> None:
        with contextlib.suppress(OSError):
            self._aside.mkdir(mode=0o700, parents=True, exist_ok=True)
            with (self._aside / "records.jsonl").open("ab") as records:
                records.write(row + b"\n")
            log.warning("kernel %r has no folder; its record is set aside in %s", id[:64], self._aside)
            self._index.remove(id)

    def set_aside(self, path: Path) -> Path:
        target = self._aside / path.relative_to(self._state)
        target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        while target.exists():
            target = target.with_name(f"{target.name}+")
        return path.rename(target)


def _is_our_own(name: str) -> bool:
    return any(kind.fullmatch(name) for kind in (layout.SNAPSHOT_NAME, layout.BASE_NAME, _CHECKPOINT_FOLDER))
