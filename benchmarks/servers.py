"""warmcell's gateway and jupyter-kernel-gateway, behind one client that speaks Jupyter's API."""

import contextlib
import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import httpx
import psutil
from websockets.sync.client import ClientConnection, connect

from warmcell.settings import Settings
from warmcell_guest.shared.wire import MIB

TOKEN = "benchmark"
TIMEOUT = 600

_HEADERS = {"Authorization": f"token {TOKEN}"}


@dataclasses.dataclass
class Server:
    process: psutil.Process
    http: httpx.Client

    def create(self, **wanted: object) -> str:
        return f"/api/kernels/{self.http.post('/api/kernels', json=wanted).raise_for_status().json()['id']}"

    def delete(self, kernel: str) -> None:
        self.http.delete(kernel).raise_for_status()

    def connect(self, kernel: str) -> ClientConnection:
        url = self.http.base_url.join(f"{kernel}/channels").copy_with(scheme="ws")
        return connect(str(url), additional_headers=_HEADERS, max_size=None, compression=None, proxy=None)

    def wait_until_quiet(self) -> None:
        """Until the host has done nothing for longer than a spare waits to warm up."""
        quiet = 0
        while quiet < 5:
            quiet = quiet + 1 if psutil.cpu_percent(0.5) < 10 else 0

    # The rest only warmcell has.

    def execute(self, kernel: str, code: str) -> str | None:
        execution = self.http.post(f"{kernel}/execute", json={"code": code}).raise_for_status().json()
        if execution["status"] != "ok":
            raise RuntimeError(execution["error"])
        text: str | None = execution["text"]
        return text

    def suspend(self, kernel: str) -> int:
        """Returns the size of its snapshot."""
        return int(
            self.http.post(f"{kernel}/suspend").raise_for_status().json()["warmcell"]["suspended_bytes"]
        )

    def wait_for_spares(self) -> None:
        while f"warmcell_pool_warm_spares {Settings().pool}" not in self.http.get("/metrics").text:
            time.sleep(0.1)

    def jails(self) -> list[psutil.Process]:
        return [child for child in self.process.children() if child.name() == "bwrap"]


def run(socket: ClientConnection, code: str, awaited: str = "text/plain") -> float:
    """Run a cell to its end. Returns the moment at which an output of the `awaited` type came."""
    header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "session": "bench", "version": "5.3"}
    content = {"code": code, "silent": False, "allow_stdin": False}
    socket.send(
        json.dumps(
            {"channel": "shell", "header": header, "parent_header": {}, "metadata": {}, "content": content}
        )
    )
    arrivals, missing = [], {"idle", "execute_reply"}
    while missing:
        message = json.loads(socket.recv(TIMEOUT))
        if message["parent_header"].get("msg_id") == header["msg_id"]:
            if awaited in message["content"].get("data", {}):
                arrivals.append(time.perf_counter())
            missing -= {message["header"]["msg_type"], message["content"].get("execution_state")}
    if not arrivals:
        raise RuntimeError(f"no {awaited} came of {code!r}")
    return arrivals[0]


def private_mib(root: psutil.Process) -> float:
    """What no other kernel could share: a process tree's anonymous pages, and gVisor's file of them."""
    total, files = 0, {}
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(OSError, psutil.Error):
            info = process.memory_info()
            total += info.rss - info.shared
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                if "memfd:runsc" in os.readlink(link):
                    files[link.stat().st_ino] = link.stat().st_blocks * 512
    return float(total + sum(files.values())) / MIB


@contextlib.contextmanager
def warmcell(
    *flags: str,
    state_dir: Path | None = None,
    env: Mapping[str, str] = {},
    program: Sequence[str] = ("-m", "warmcell"),
) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        options = ["--port=0", f"--token={TOKEN}", f"--state-dir={state_dir or folder}", *flags]
        with _serving([*program, "serve", *options], r"is serving .*?(http://[\d.:]+)", env) as server:
            yield server


@contextlib.contextmanager
def kernel_gateway() -> Iterator[Server]:
    options = [f"--KernelGatewayApp.{option}" for option in ("port=18888", f"auth_token={TOKEN}")]
    with _serving(["-m", "kernel_gateway", *options], r"available at (http://[\d.:]+)") as server:
        yield server


@contextlib.contextmanager
def jupyter_server() -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        options = [
            "--allow-root",
            "--port=18889",
            f"--IdentityProvider.token={TOKEN}",
            f"--notebook-dir={folder}",
        ]
        with _serving(["-m", "jupyter_server", *options], r"running at:\n.*?(http://[\w.:]+)") as server:
            yield server


@contextlib.contextmanager
def _serving(command: list[str], announcement: str, env: Mapping[str, str] = {}) -> Iterator[Server]:
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            [sys.executable, *command], env={**os.environ, **env}, stdout=log, stderr=log
        ) as process,
    ):
        try:
            while not (found := re.search(announcement, said := Path(log.name).read_text())):
                if process.poll() is not None:
                    raise RuntimeError(f"{command[:2]} did not start:\n{said}")
                time.sleep(0.005)
            with httpx.Client(base_url=found[1], headers=_HEADERS, timeout=TIMEOUT, trust_env=False) as http:
                yield Server(psutil.Process(process.pid), http)
        finally:
            process.terminate()
