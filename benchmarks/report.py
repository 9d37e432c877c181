"""What the benchmarks share: a gateway to measure, and a table of figures beside their targets."""

import contextlib
import dataclasses
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil

TOKEN = "benchmark"


@dataclasses.dataclass
class Row:
    name: str
    value: float
    target: float
    detail: str = ""

    @property
    def met(self) -> bool:
        return self.value <= self.target

    def __str__(self) -> str:
        verdict = "met" if self.met else "MISSED"
        return f"{self.name:52} {self.value:7.2f}  target {self.target:<5g} {verdict:6}  {self.detail}"


@dataclasses.dataclass
class Server:
    process: psutil.Process
    http: httpx.Client

    def create(self, **body: object) -> str:
        return f"/api/kernels/{self.http.post('/api/kernels', json=body).raise_for_status().json()['id']}"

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


def client(url: str) -> httpx.Client:
    return httpx.Client(base_url=url, headers={"Authorization": f"token {TOKEN}"}, timeout=600)


@contextlib.contextmanager
def gateway(state_dir: Path, *flags: str) -> Iterator[Server]:
    command = [
        sys.executable,
        "-m",
        "warmcell",
        "serve",
        "--port=0",
        f"--token={TOKEN}",
        f"--state-dir={state_dir}",
    ]
    with subprocess.Popen(
        [*command, *flags], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        try:
            assert process.stdout is not None
            with client(process.stdout.readline().split()[4]) as http:
                yield Server(psutil.Process(process.pid), http)
        finally:
            process.terminate()
            process.communicate()


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{os.cpu_count()} cores of {name}"
