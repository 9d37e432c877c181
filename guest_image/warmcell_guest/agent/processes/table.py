"""The processes that the agent has on record, and their share of its poll loop."""

import errno
import json
import math
import os
import signal
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from warmcell_guest.agent.cgroup import Group
from warmcell_guest.agent.processes.process import Process
from warmcell_guest.agent.processes.spawn import spawn
from warmcell_guest.shared.calls import MAX_PROCESSES, ProcessInfo
from warmcell_guest.shared.wire import MIB

MAX_LOG, MAX_ALL_LOGS = MIB, 8 * MIB


class ProcessTable:
    """The user's processes, by id. Only the agent's loop may use it."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._processes: dict[str, Process] = {}
        self._removed: list[Process] = []  # until nothing holds their pipes
        self._starting: dict[int, tuple[Process, Future[ProcessInfo]]] = {}  # by the pipe for its report

    def __bool__(self) -> bool:
        return bool(self._processes or self._removed or self._starting)

    @property
    def deadline(self) -> float:
        """When `pump` must be called, if nothing else happens."""
        return min((process.deadline for process in self._processes.values()), default=math.inf)

    def all(self) -> list[Process]:
        return list(self._processes.values())

    def get(self, id: str) -> Process:
        if id not in self._processes:
            raise OSError(errno.ESRCH, os.strerror(errno.ESRCH))
        return self._processes[id]

    def start(
        self,
        id: str,
        command: str,
        cwd: str,
        env: dict[str, str],
        *,
        stdin: bool,
        terminal: list[int] | None,
        followed: bool,
        timeout: float | None,
    ) -> Future[ProcessInfo]:
        """We must not wait for the child: it may need us to answer for a shared folder."""
        if len(self._processes) >= MAX_PROCESSES:
            ended = [process for process in self._processes.values() if process.returncode is not None]
            if not ended:
                raise OSError(errno.EAGAIN, f"{MAX_PROCESSES} processes are already running")
            self.remove(ended[0].id)
        child = spawn(self._group, command, cwd, env, stdin=stdin, terminal=terminal)
        process = Process(id, command, child, is_terminal=bool(terminal), followed=followed, timeout=timeout)
        started: Future[ProcessInfo] = Future()
        self._processes[id], self._starting[child.report] = process, (process, started)
        return started

    def remove(self, id: str) -> None:
        process = self.get(id)
        if process.returncode is None:
            process.send_signal(signal.SIGKILL)
        process.abandon()
        self._removed.append(self._processes.pop(id))

    def on_exit(self, pid: int, returncode: int) -> None:
        for process in self._processes.values():
            if process.pid == pid and process.returncode is None:
                process.exited(returncode)

    def interests(self) -> tuple[dict[int, Callable[[], object]], list[int]]:
        """What to call when each descriptor is readable, and the descriptors that wait to be written."""
        readable: dict[int, Callable[[], object]] = {
            report: partial(self._read_report, report) for report in self._starting
        }
        writable: list[int] = []
        for process in (*self._processes.values(), *self._removed):
            outputs, inputs = process.descriptors()
            readable |= {output: partial(process.read, output) for output in outputs}
            writable += inputs
        return readable, writable

    def pump(self) -> None:
        """Call after each turn of the loop."""
        for process in self._processes.values():
            process.pump(keep=min(MAX_LOG, MAX_ALL_LOGS // len(self._processes)))
        self._removed = [process for process in self._removed if process.has_output_open]
        for process in self._removed:
            process.pump(keep=0)

    def _read_report(self, descriptor: int) -> None:
        report = os.read(descriptor, 4096)
        os.close(descriptor)
        process, started = self._starting.pop(descriptor)
        if not report:
            started.set_result(process.describe())
            return
        if process.id in self._processes:
            self.remove(process.id)
        started.set_exception(OSError(*json.loads(report)))
