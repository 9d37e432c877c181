"""What a cluster adds: the hop, a resume on another worker, and each operation's statements and bytes."""

import contextlib
import dataclasses
import functools
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psycopg

import servers
from report import Row, Side
from servers import Server

TESTS = Path(__file__).parents[1] / "tests"
CELLS, RESUMES = 300, 10

_CHORES = re.compile(
    "WITH renewed|SET due|FROM recipes|FROM reservations WHERE worker|WHERE holder = |set_config"
)


@dataclasses.dataclass
class Cluster:
    """A database and a prefix, on the tests' PostgreSQL and MinIO."""

    folder: Path
    variables: dict[str, str]

    def worker(self, *flags: str, **options: Any) -> contextlib.AbstractContextManager[Server]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        address = f"--port={port}", f"--advertise-url=http://127.0.0.1:{port}"
        return servers.warmcell(*flags, *address, env=self.variables, **options)

    def sql(self, statement: str) -> list[Any]:
        with psycopg.connect(self.variables["WARMCELL_DATABASE_URL"], autocommit=True) as connection:
            cursor = connection.execute(statement.encode())
            return cursor.fetchall() if cursor.description else []

    def wait_until_none_is_held(self) -> None:
        while self.sql("SELECT 1 FROM placements WHERE holder IS NOT NULL LIMIT 1"):
            time.sleep(0.5)

    def objects(self) -> dict[Path, int]:
        """Their sizes, by the folders that MinIO keeps them in."""
        kernels = (
            self.folder / "minio" / self.variables["WARMCELL_STORE_URL"].removeprefix("s3://") / "kernels"
        )
        return {
            found.parent: sum(part.stat().st_size for part in found.parent.rglob("*") if part.is_file())
            for found in kernels.rglob("xl.meta")
        }


@contextlib.contextmanager
def clusters(count: int) -> Iterator[list[Cluster]]:
    subprocess.run([TESTS.with_name("scripts") / "setup", "cluster"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(TESTS / "clusters.py"), folder, str(count)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as running:
            assert running.stdout is not None
            yield [Cluster(Path(folder), variables) for variables in json.loads(running.stdout.readline())]


def milliseconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - start)


def hop(holder: Server, other: Server) -> Iterator[Row]:
    kernel = holder.create()
    for way in ("a WebSocket", "HTTP"):
        sides = Side("through another worker", []), Side("at its holder", [])
        for _ in range(10):
            for side, server in zip(sides, (other, holder), strict=True):
                with contextlib.ExitStack() as stack:  # one at a time, since each socket gets all output
                    cell: Callable[[], object] = functools.partial(server.execute, kernel, "1+1")
                    if way != "HTTP":
                        cell = functools.partial(
                            servers.run, stack.enter_context(server.connect(kernel)), "1+1"
                        )
                    side.samples += [milliseconds(cell) for _ in range(CELLS // 10 + 3)][3:]
        yield Row.ratio(f"1+1 with a hop, by {way}", *sides, 1.25)
    holder.delete(kernel)


def moves(cluster: Cluster, workers: list[Server]) -> Iterator[Row]:
    kernel = workers[0].create()
    workers[0].execute(kernel, "import pandas; frame = pandas.DataFrame({'a': range(100_000)})")
    away, home = Side("on another worker", []), Side("on its last", [])
    for _ in range(RESUMES):
        for side in (home, away):
            workers[0].suspend(kernel)
            cluster.wait_until_none_is_held()
            if side is away:
                cluster.sql("UPDATE placements SET last_holder = ''")  # as when that one has gone
                workers.reverse()
            side.samples.append(
                milliseconds(lambda: workers[0].http.post(f"{kernel}/resume").raise_for_status())
            )
    workers[0].delete(kernel)
    yield Row.ratio("resume on another worker", away, home, 2)


def costs(cluster: Cluster, worker: Server) -> Iterator[Row]:
    """Each is counted until the worker has had time to record it, and to give up a kernel that sleeps."""
    log, kernels = cluster.folder / "postgresql.log", list[str]()
    steps: dict[str, Callable[[], object]] = {
        "create": lambda: kernels.append(worker.create()),
        "cell": lambda: worker.execute(kernels[0], "x = 1"),
        "first suspend": lambda: worker.suspend(kernels[0]),
        "poll": lambda: worker.http.get(kernels[0]),
        "page of the list": lambda: worker.http.get("/api/kernels?limit=100"),
        "wake": lambda: worker.execute(kernels[0], "open('f', 'w').write('x')"),
        "later suspend": lambda: worker.suspend(kernels[0]),
        "delete": lambda: worker.delete(kernels[0]),
    }
    for name, step in steps.items():
        start, before = log.stat().st_size, cluster.objects()
        step()
        time.sleep(4)
        statements = re.split(r"LOG:  (?:statement|execute [^:]*): ", log.read_bytes()[start:].decode())[1:]
        sent = [size for path, size in cluster.objects().items() if path not in before]
        count = sum(not _CHORES.search(statement) for statement in statements)
        yield Row(f"statements for a {name}", count, None, f"{len(sent)} objects, {sum(sent) / 1024:.0f} KiB")


def measure(flags: list[str]) -> Iterator[Row]:
    with clusters(1) as [cluster]:
        with cluster.worker(*flags) as first, cluster.worker(*flags) as second:
            yield from hop(first, second)
            yield from moves(cluster, [first, second])
        cluster.sql("ALTER ROLE CURRENT_USER SET log_statement = 'all'")
        with cluster.worker(*flags) as worker:
            yield from costs(cluster, worker)
