"""The database's copy of each kernel's record. The manifests are the truth, so a write here may fail."""

import contextlib
import logging
from pathlib import Path

from warmcell.errors import HostError
from warmcell.storage.database import Damaged, Database

log = logging.getLogger(__name__)


class Index(Database):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, durable=False)

    def rows(self) -> dict[str, bytes]:
        """By kernel id. Of a damaged database, those that can still be read."""
        found: dict[str, bytes] = {}
        select = (
            "SELECT rowid, CAST(id AS BLOB), CAST(record AS BLOB) FROM kernels WHERE rowid > ? ORDER BY rowid"
        )
        with contextlib.suppress(Damaged):
            last = 0
            while row := self.run(f"{select} LIMIT 1", last):
                [(last, id, record)] = row
                found[(id or b"").decode(errors="replace")] = record or b""
        return found

    def put(self, kernel_id: str, record: bytes) -> None:
        upsert = "INSERT INTO kernels VALUES (?, ?) ON CONFLICT DO UPDATE SET record = excluded.record"
        self._try(upsert, kernel_id, record.decode())

    def remove(self, kernel_id: str) -> None:
        self._try("DELETE FROM kernels WHERE id = ?", kernel_id)

    def _try(self, statement: str, *values: str) -> None:
        try:
            self.run(statement, *values)
        except HostError as error:
            log.warning("the index is behind until the next start: %s", error)
