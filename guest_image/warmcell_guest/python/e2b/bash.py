"""A context's bash: one shell, which sources each cell."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Bash:
    def __init__(self, emit: Callable[[dict[str, Any]], None]) -> None:
        self._emit = emit
        statuses, self._status_descriptor = os.pipe()
        self._shell = subprocess.Popen(["bash"], stdin=subprocess.PIPE, pass_fds=[self._status_descriptor])
        os.close(self._status_descriptor)
        self._statuses = open(statuses)  # noqa: SIM115
        signal.signal(signal.SIGINT, lambda *_: None)  # the shell gets it too, and then answers
        self._send("shopt -s expand_aliases; trap 'return 130 2>/dev/null' INT")

    def run(self, code: str, env: dict[str, str]) -> None:
        if wrong := [name for name in env if not _NAME.fullmatch(name)]:
            self._emit({"type": "error", "name": "ValueError", "value": f"bash has no variable {wrong[0]!r}"})
            return
        assignments = " ".join(f"{name}={shlex.quote(value)}" for name, value in env.items())
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="cell-", suffix=".sh") as script:
            script.write(code)
            script.flush()
            ours = self._status_descriptor  # which no job may inherit, or it would hide the shell's end
            self._send(f"{assignments} source {shlex.quote(script.name)} </dev/null {ours}>&-")
            self._send(f"echo $? >&{ours}")
            status = self._statuses.readline().strip()
        if not status:
            self._emit({"type": "stdout", "text": ""})  # which sends what the shell printed last
            os._exit(self._shell.wait() % 256)
        if status != "0":
            self._emit({"type": "error", "name": "ExitStatus", "value": status})

    def _send(self, line: str) -> None:
        assert self._shell.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # the missing status says so
            self._shell.stdin.write(os.fsencode(f"{line}\n"))
            self._shell.stdin.flush()
