"""audit.jsonl, in the state folder: who did what to which kernel. It never has a token or code in it."""

import contextlib
import json
import logging
import logging.handlers
import sys
from pathlib import Path

from warmcell.protocol.message import timestamp

log = logging.getLogger(__name__)


class _File(logging.handlers.WatchedFileHandler):
    """An entry that the file cannot take, on a full disk say, goes to the gateway's log instead."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            super().emit(record)
        except OSError:
            self.handleError(record)

    def handleError(self, record: logging.LogRecord) -> None:
        log.error("the audit log could not be written (%s): %s", sys.exception(), record.msg)


class Audit:
    def __init__(self, folder: Path) -> None:
        # Only ever appended to, so that several processes can write, and logrotate can move it.
        self._file = _File(folder / "audit.jsonl", encoding="utf-8", delay=True)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    def record(self, action: str, kernel: str | None, **fields: object) -> None:
        line = json.dumps({"version": 1, "time": timestamp(), "action": action, "kernel": kernel, **fields})
        self._file.handle(logging.makeLogRecord({"msg": line}))
