"""audit.jsonl, in the state folder: who did what to which kernel. It never has a token or code in it."""

import json
import logging
import logging.handlers
from pathlib import Path

from warmcell.message import timestamp


class Audit:
    def __init__(self, folder: Path) -> None:
        # Only ever appended to, so that several processes can write, and logrotate can move it.
        self._file = logging.handlers.WatchedFileHandler(folder / "audit.jsonl", encoding="utf-8")

    def close(self) -> None:
        self._file.close()

    def record(self, action: str, kernel: str | None, **fields: object) -> None:
        line = json.dumps({"version": 1, "time": timestamp(), "action": action, "kernel": kernel, **fields})
        self._file.handle(logging.makeLogRecord({"msg": line}))
