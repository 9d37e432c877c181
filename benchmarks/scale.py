"""Whether many sleeping kernels slow the others down, on one host and in a cluster.

The kernels are the tests' fake Machine's. So this measures the host's own work, with no VM to hide it.
"""

import concurrent.futures
import contextlib
import functools
import random
import tempfile
import time
from collections.abc import Callable, Iterator

import cluster
import servers
from report import Row, Side
from servers import Server

FEW, MANY, ROUNDS = 100, 10_000, 60

_FAKE = [str(cluster.TESTS / "fake/command.py")]
_FLAGS = "--pool=0", f"--max-kernels={2 * MANY}"


def fill(server: Server, count: int) -> list[str]:
    def park(number: int) -> str:
        server.suspend(kernel := server.create(alias=f"kernel-{number}", labels={"user": str(number % 100)}))
        return kernel

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        return list(pool.map(park, range(count)))


def compare(where: str, few: Server, many: Server, settle: Callable[[], object]) -> Iterator[Row]:
    sleepers = {MANY: random.sample(fill(many, MANY), ROUNDS), FEW: random.sample(fill(few, FEW), ROUNDS)}
    settle()
    names = "create", "wake", "a page of the list"
    sides = {name: {count: Side(f"with {count}", []) for count in sleepers} for name in names}
    for number in range(ROUNDS):
        for count, server in ((MANY, many), (FEW, few)):
            made, sleeper = list[str](), sleepers[count][number]
            actions: tuple[Callable[[], object], ...] = (
                functools.partial(_create, server, made),
                functools.partial(server.execute, sleeper, "1"),
                functools.partial(server.http.get, "/api/kernels?limit=50"),
            )
            for name, action in zip(names, actions, strict=True):
                sides[name][count].samples.append(cluster.milliseconds(action))
            server.delete(made[0])
            server.suspend(sleeper)
    for name in names:
        yield Row.ratio(f"{name} beside {MANY} sleepers, {where}", sides[name][MANY], sides[name][FEW], 1.5)


def _create(server: Server, made: list[str]) -> None:
    made.append(server.create(alias=f"new-{time.time()}"))


def measure() -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        flags = *_FLAGS, f"--home={stack.enter_context(tempfile.TemporaryDirectory())}"
        with servers.warmcell(*flags, program=_FAKE) as few, servers.warmcell(*flags, program=_FAKE) as many:
            yield from compare("on one host", few, many, lambda: None)
        small, large = stack.enter_context(cluster.clusters(2))
        few, many = (
            stack.enter_context(one.worker(*_FLAGS, f"--home={one.folder / str(number)}", program=_FAKE))
            for number, one in enumerate((small, large))
        )
        yield from compare("in a cluster", few, many, small.wait_until_none_is_held)
        size = "SELECT pg_database_size(current_database())"
        growth = large.sql(size)[0][0] - small.sql(size)[0][0]
        yield Row("KiB of database for each, with no vacuum asked for", growth / (MANY - FEW) / 1024)
