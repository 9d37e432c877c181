"""ipykernel and all that it starts: unprivileged, and limited so that the agent can always answer."""

import contextlib
import json
import os
import select
import signal
import socket
import sys
from pathlib import Path

from warmcell_guest import linux
from warmcell_guest.system import HOME, USER
from warmcell_guest.wire import MIB, Lane

MAX_PROCESSES = 512
SOCKETS = Path("/run/kernel")
CONNECTION_FILE = SOCKETS / "kernel.json"
PORTS = {Lane.SHELL: 1, Lane.IOPUB: 2, Lane.STDIN: 3, Lane.CONTROL: 4}

_CGROUP = Path("/sys/fs/cgroup/workload")
_RESERVED_FOR_AGENT = 64 * MIB
_HOOK_PATIENCE = 45  # in a fork, a cell may be holding the interpreter's lock
_ENVIRONMENT = {
    "HOME": HOME,
    "LANG": "C.UTF-8",
    "LOGNAME": "user",
    "PATH": f"{HOME}/.local/bin:/usr/local/bin:/usr/bin:/bin",
    "PIP_BREAK_SYSTEM_PACKAGES": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_NO_INDEX": "1",
    "PIP_USER": "1",
    "PYTHONPATH": str(Path(__file__).parent.parent),
    "SHELL": "/bin/bash",
    "USER": "user",
}


def address(lane: Lane) -> str:
    return f"ipc://{SOCKETS}/ipc-{PORTS[lane]}"


class Workload:
    def __init__(self) -> None:
        _write_connection_file()
        _make_cgroup()
        self._hook, theirs = socket.socketpair()
        self.pid = os.fork()
        if self.pid == 0:
            _become_kernel(theirs)
        theirs.close()
        self._hook.settimeout(_HOOK_PATIENCE)
        self._handle = os.pidfd_open(self.pid)

    def run_hook(self, hook: str, identity: dict[str, object] | None = None) -> None:
        """Have the kernel process renew what only it can reach, if there is an `identity`, and run a hook."""
        if select.select([self._hook], [], [], 0)[0]:
            self._hook.recv(4096)  # an answer that came too late
        self._hook.sendall(json.dumps({"hook": hook, "identity": identity}).encode() + b"\n")
        if (answer := self._hook.recv(4096)) != b"ok":
            raise OSError(0, f"the `{hook}` step failed in the kernel: {answer.decode(errors='replace')}")

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)
        if number == signal.SIGINT and int((_CGROUP / "pids.current").read_text()) > 0.9 * MAX_PROCESSES:
            self._kill_subprocesses()

    def _kill_subprocesses(self) -> None:
        """A fork bomb outruns any signal, and would leave ipykernel no time to act on its own."""
        (_CGROUP / "pids.max").write_text("0")
        done = {self.pid}
        while rest := set(map(int, (_CGROUP / "cgroup.procs").read_text().split())) - done:
            for pid in rest:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            done |= rest
        (_CGROUP / "pids.max").write_text(str(MAX_PROCESSES))

    def wait(self, timeout: float) -> None:
        select.select([self._handle], [], [], timeout)

    def kill(self) -> None:
        (_CGROUP / "cgroup.kill").write_text("1")

    def cpu_seconds(self) -> float:
        return _counter(_CGROUP / "cpu.stat", "usage_usec") / 1e6

    def oom_kills(self) -> int:
        return _counter(_CGROUP / "memory.events", "oom_kill")


def _counter(table: Path, name: str) -> int:
    words = table.read_bytes().split()
    return int(words[words.index(name.encode()) + 1])


def _write_connection_file() -> None:
    # No key: these sockets never leave the VM, and the host signs what its clients see.
    SOCKETS.mkdir(mode=0o700)
    ports = {f"{lane.name.lower()}_port": port for lane, port in PORTS.items()}
    connection = {"transport": "ipc", "ip": f"{SOCKETS}/ipc", "key": "", "hb_port": 5, **ports}
    CONNECTION_FILE.write_text(json.dumps(connection))
    for path in (SOCKETS, CONNECTION_FILE):
        os.chown(path, USER, USER)


def _make_cgroup() -> None:
    (_CGROUP.parent / "cgroup.subtree_control").write_text("+cpu +memory +pids")
    _CGROUP.mkdir()
    available = _counter(Path("/proc/meminfo"), "MemAvailable:") * 1024
    (_CGROUP / "memory.max").write_text(str(available - _RESERVED_FOR_AGENT))
    # As one group, any number of busy processes gets no more of the CPU than the agent alone.
    (_CGROUP / "pids.max").write_text(str(MAX_PROCESSES))


def _become_kernel(hook: socket.socket) -> None:
    (_CGROUP / "cgroup.procs").write_text("0")
    os.setsid()  # so that an interrupt reaches the cell's subprocesses too
    os.chdir(HOME)
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    hook.set_inheritable(True)
    linux.give_up_privileges(USER)
    # Python looks there, where pip installs, only if it exists when Python starts.
    os.makedirs(f"{HOME}/.local/lib/python3.{sys.version_info.minor}/site-packages")
    arguments = ["-P", "-m", "warmcell_guest.kernel", str(CONNECTION_FILE), str(hook.fileno())]
    os.execve(sys.executable, [sys.executable, *arguments], _ENVIRONMENT)
