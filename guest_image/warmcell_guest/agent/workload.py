"""ipykernel and all that it starts: unprivileged, and in a Group."""

import contextlib
import json
import os
import select
import signal
import socket
import sys
import time
from pathlib import Path

from warmcell_guest.agent import lineage, linux
from warmcell_guest.agent.cgroup import Group
from warmcell_guest.agent.system import SITE_PACKAGES, USER, USER_BASE
from warmcell_guest.common import interrupt_wakeup, options, output_socket
from warmcell_guest.shared.calls import Hazards, InUse
from warmcell_guest.shared.extensions import WANTS_DATA
from warmcell_guest.shared.paths import HOME
from warmcell_guest.shared.wire import CHUNK, Lane, Parts

SOCKETS = Path("/run/kernel")
CONNECTION_FILE = SOCKETS / "kernel.json"
PORTS = {Lane.SHELL: 1, Lane.STDIN: 3, Lane.CONTROL: 4} | ({Lane.IOPUB: 2} if options.STOCK_KERNEL else {})

_FROM_EXECUTE = WANTS_DATA.encode()
_ONLY_LOOK = os.WEXITED | os.WNOHANG | os.WNOWAIT
_HOOK_TIMEOUT = 45  # in a fork, a cell may be holding the interpreter's lock
ENVIRONMENT = {
    "HOME": HOME,
    "LANG": "C.UTF-8",
    "LOGNAME": "user",
    "PATH": f"{USER_BASE}/bin:/usr/local/bin:/usr/bin:/bin",
    "PIP_BREAK_SYSTEM_PACKAGES": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_NO_INDEX": "1",
    "PYTHONPATH": str(Path(__file__).parents[2]),
    "SHELL": "/bin/bash",
    "USER": "user",
}


def address(lane: Lane) -> str:
    return f"ipc://{SOCKETS}/ipc-{PORTS[lane]}"


class Workload:
    """The kernel process. Making one starts it."""

    def __init__(self, group: Group) -> None:
        _write_connection_file()
        self.group = group
        self._hook, theirs = socket.socketpair()
        pairs = {lane: output_socket.pair() for lane in output_socket.LANES if not options.STOCK_KERNEL}
        self.readers = {lane: output_socket.Reader(ours) for lane, (ours, _) in pairs.items()}
        inherited = [theirs, *(writer for _, writer in pairs.values())]
        self.pid = os.fork()
        if self.pid == 0:
            group.join()
            _become_kernel(inherited)
        for end in inherited:
            end.close()
        self._hook.settimeout(_HOOK_TIMEOUT)
        self._waker = interrupt_wakeup.Waker(self.pid)
        self._before_cell: set[int] = set()

    def run_hook(self, hook: str, identity: dict[str, object] | None = None) -> None:
        """Have the kernel process renew what only it can reach, if there is an `identity`, and run a hook."""
        self._ask({"hook": hook, "identity": identity})

    def enter_project(self, root: str, notebook_folder: str, *, can_map: bool) -> None:
        """Have the kernel process move there. Both paths are absolute."""
        project = {"root": root, "notebook_folder": notebook_folder, "can_map": can_map}
        self._ask({"hook": "open_project", "project": project})

    def set_variables(self, env: dict[str, str]) -> None:
        self._ask({"hook": "set_variables", "variables": env})

    def look_at_packages(self, replaced: dict[str, list[str]]) -> InUse:
        """Have the kernel process notice new packages, and say if it uses any of these, by their modules."""
        in_use: InUse = json.loads(self._ask({"hook": "look_at_packages", "packages": replaced}))
        return in_use

    def find_hazards(self) -> Hazards:
        hazards: Hazards = json.loads(self._ask({"hook": "find_hazards"}))
        return hazards

    def _ask(self, request: dict[str, object]) -> bytes:
        """The answer is "ok" and a result, or else what went wrong."""
        if select.select([self._hook], [], [], 0)[0]:
            self._hook.recv(CHUNK)  # an answer that came too late
        self._hook.sendall(json.dumps(request).encode() + b"\n")
        answer = self._hook.recv(CHUNK)
        if not answer.startswith(b"ok"):
            cause = answer.decode(errors="replace")
            raise OSError(0, f"the `{request['hook']}` step failed in the kernel: {cause}")
        return answer.removeprefix(b"ok")

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)
        if number == signal.SIGINT:
            if self.group.is_nearly_full():
                self.group.kill(but=[self.pid])  # a fork bomb would leave ipykernel no time to act on its own
            self._waker.begin()

    def note_request(self, parts: Parts) -> None:
        """Before a shell request is passed on. If the host may have to stop it, note who was here first."""
        if _FROM_EXECUTE in parts[-2]:  # its metadata
            self._before_cell = self.group.members() - {self.pid}

    def interrupt_cell(self) -> None:
        if not self._before_cell or self.group.is_nearly_full():
            self.signal(signal.SIGINT)
            return
        for pid in [self.pid, *lineage.newcomers(self.group.members(), self.pid, self._before_cell)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGINT)
        self._waker.begin()

    def wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        with contextlib.suppress(ChildProcessError):
            while time.monotonic() < deadline and not os.waitid(os.P_PID, self.pid, _ONLY_LOOK):
                time.sleep(0.01)


def _write_connection_file() -> None:
    # No key: these sockets never leave the VM, and the host signs what its clients see.
    SOCKETS.mkdir(mode=0o700)
    ports = {f"{lane.name.lower()}_port": port for lane, port in PORTS.items()}
    connection = {"transport": "ipc", "ip": f"{SOCKETS}/ipc", "key": "", "hb_port": 5, **ports}
    CONNECTION_FILE.write_text(json.dumps(connection))
    for path in (SOCKETS, CONNECTION_FILE):
        os.chown(path, USER, USER)


def _become_kernel(inherited: list[socket.socket]) -> None:
    os.setsid()  # so that an interrupt reaches the cell's subprocesses too
    os.chdir(HOME)
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    for end in inherited:
        end.set_inheritable(True)
    linux.give_up_privileges(USER)
    # Python looks there, where pip installs, only if it exists when Python starts.
    os.makedirs(f"{USER_BASE}/{SITE_PACKAGES}")
    arguments = [
        "-P",
        "-m",
        "warmcell_guest.python.app",
        str(CONNECTION_FILE),
        *(str(end.fileno()) for end in inherited),
    ]
    os.execve(sys.executable, [sys.executable, *arguments], ENVIRONMENT)
