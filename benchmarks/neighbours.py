"""What one owner's crowd of starts costs another owner."""

import concurrent.futures
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx

import servers
from report import Row, Side
from servers import Server

CROWD = 60
_QUIET_CELLS = 40


def measure(flags: list[str]) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, servers.warmcell(*flags, state_dir=Path(folder)) as server:
        command = ["warmcell", "token", "create", "crowd", f"--state-dir={folder}"]
        headers = {"Authorization": f"token {subprocess.check_output(command, text=True).strip()}"}
        server.execute(kernel := server.create(), "1 + 1")
        alone = _cells(server, kernel, until=lambda samples: len(samples) == _QUIET_CELLS)
        with (
            httpx.Client(base_url=server.http.base_url, headers=headers, timeout=servers.TIMEOUT) as http,
            concurrent.futures.ThreadPoolExecutor(CROWD) as threads,
        ):
            other = Server(server.process, http)
            creates = [threads.submit(other.create) for _ in range(CROWD)]
            crowded = _cells(server, kernel, until=lambda _: all(create.done() for create in creates))
            for create in creates:
                other.delete(create.result())
    name = f"`1 + 1` beside another owner's {CROWD} creates"
    yield Row.ratio(name, Side("crowded", crowded), Side("alone", alone), 5)


def _cells(server: Server, kernel: str, until: Callable[[list[float]], bool]) -> list[float]:
    """How many ms each took."""
    samples: list[float] = []
    while not samples or not until(samples):
        start = time.perf_counter()
        server.execute(kernel, "1 + 1")
        samples.append(1000 * (time.perf_counter() - start))
        time.sleep(0.1)
    return samples
