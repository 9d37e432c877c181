"""How the host talks to a helper: a program of ours that runs as one of the user's processes.

A request is a line of JSON on its stdin, with a `call` that the host has chosen. Each event of the answer is
a line on its stdout: that `call`, a space, and JSON with a `type`. The last has the type END. So any number
of callers can share a helper, and the host keeps nothing about it between calls.
"""

import base64
import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

CONTEXT, WATCH = "warmcell_guest.python.e2b.context", "warmcell_guest.python.e2b.watch"

END = "end"
CANCEL = "cancel"  # as a request's `type`: its `call` is one whose caller has left
MAX_LINE = 32 << 20


class Host:
    """The helper's end. It takes stdin and stdout over, and no child inherits them."""

    def __init__(self) -> None:
        self.requests_descriptor = os.dup(0)
        self._answers = open(os.dup(1), "wb")  # noqa: SIM115
        self._partial = bytearray()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def read(self) -> Iterator[dict[str, Any]]:
        """The requests that one read completes."""
        if not (data := os.read(self.requests_descriptor, 1 << 16)):
            os._exit(0)
        first, *later = data.split(b"\n")
        self._partial += first
        for start in later:
            line, self._partial = self._partial, bytearray(start)
            with contextlib.suppress(ValueError):  # its caller left in the middle of it
                yield json.loads(line)

    def send(self, call: str, event: dict[str, Any]) -> None:
        text = json.dumps(event, ensure_ascii=False, allow_nan=False, default=_as_text)
        line = f"{call} {text}\n".encode(errors="replace")
        if len(line) > MAX_LINE:
            notice = f"warmcell: a result of over {MAX_LINE >> 20} MiB was left out; save it to a file.\n"
            self.send(call, {"type": "stderr", "text": notice})
        else:
            self._answers.write(line)
            self._answers.flush()


def _as_text(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
