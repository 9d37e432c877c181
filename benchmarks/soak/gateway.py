"""A `warmcell serve` that is stopped and started again on one state folder, and what it leaves behind."""

import asyncio
import contextlib
import ctypes
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from servers import TOKEN

TIMEOUT = 60  # for a start, a stop or a request. Past it, the gateway counts as hung

_ORPHAN_TIMEOUT = 5
_PR_SET_CHILD_SUBREAPER = 36


class Gateway:
    """What a gateway leaves running becomes a child of this process, so none of it can be missed."""

    def __init__(self, flags: list[str], state_dir: Path, log: Path) -> None:
        self.state_dir, self._log = state_dir, log
        options = ["--port=0", f"--token={TOKEN}", f"--state-dir={state_dir}", *flags]
        self._command = [sys.executable, "-m", "warmcell", "serve", *options]
        self._process: asyncio.subprocess.Process | None = None
        self._log_position = log.write_bytes(b"")
        self._not_ours = set(psutil.Process().children())
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    async def launch(self) -> None:
        with self._log.open("ab") as log:
            self._process = await asyncio.create_subprocess_exec(
                *self._command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
            )

    async def url(self) -> str | None:
        """Wait until it serves. None if it ends or hangs instead."""
        assert self._process
        assert self._process.stdout
        with contextlib.suppress(TimeoutError):
            banner = await asyncio.wait_for(self._process.stdout.readline(), TIMEOUT)
            if found := re.search(r"http://[\d.:]+", banner.decode()):
                return found[0]
        return None

    def send(self, number: signal.Signals) -> None:
        assert self._process
        with contextlib.suppress(ProcessLookupError):
            self._process.send_signal(number)

    async def stop(self, number: signal.Signals) -> int:
        """Send a signal, and return the exit code. One that hangs is killed."""
        assert self._process
        self.send(number)
        try:
            return await asyncio.wait_for(self._process.wait(), TIMEOUT)
        except TimeoutError:
            self._process.kill()
            return await self._process.wait()

    async def survivors(self) -> list[str]:
        """Once it has stopped: wait for its processes to end, then kill and name those that did not."""
        deadline, names = time.monotonic() + _ORPHAN_TIMEOUT, []
        while orphans := set(psutil.Process().children()) - self._not_ours:
            _, alive = await asyncio.to_thread(psutil.wait_procs, orphans, 0.05)
            for process in alive if time.monotonic() > deadline else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    names.append(f"{process.pid} {' '.join(process.cmdline())[:300]}")
                    process.kill()
                    process.wait()
        return names

    def new_log(self) -> str:
        """What has been logged since the last call."""
        with self._log.open("rb") as log:
            log.seek(self._log_position)
            self._log_position += len(text := log.read())
        return text.decode(errors="replace")

    def stray_folders(self, checkpoints: dict[str, int]) -> set[Path]:
        """Those that no kernel or checkpoint accounts for, given each kernel's count of checkpoints."""
        strays = set()
        for folder in self.state_dir.glob("*/*/"):
            if folder.name not in checkpoints or len(list(folder.glob("*/"))) > checkpoints[folder.name]:
                strays.add(folder)
        return strays
