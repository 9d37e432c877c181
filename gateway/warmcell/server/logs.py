"""The gateway's log, which is never given a token, code or an environment value."""

import json
import logging
import sys

from warmcell._util import text
from warmcell.protocol.message import timestamp


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": timestamp(record.created),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        trace = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps({**line, **getattr(record, "fields", {}), **trace})


class _Plain(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = (
            f"{name}={value}" for name, value in getattr(record, "fields", {}).items() if value is not None
        )
        return text.one_line(" ".join([super().formatMessage(record), *fields]), 2000)


def configure() -> None:
    """For a person if stderr is a terminal, and otherwise one JSON object to a line."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Plain("%(asctime)s %(message)s", "%X") if sys.stderr.isatty() else _Json())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    # It quotes what it cannot parse, which may be a header with a token in it.
    logging.getLogger("tornado.general").setLevel(logging.ERROR)
