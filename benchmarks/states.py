"""Kernels that start with a large DataFrame already loaded."""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy
import pandas
import pyarrow.csv

import races
import servers
from report import Row, Side
from servers import Server, private_mib
from warmcell_guest.shared.wire import MIB

KERNELS = 20

_ROUNDS, _CSV_ROUNDS = 10, 3
_NUMBERS = "numpy.random.default_rng(0).integers(0, 10**6, (16, 1 << 23)).T"  # 1 GiB
_FRAME = f"pandas.DataFrame({_NUMBERS}, columns=[f'c{{n}}' for n in range(16)], copy=False)"
_QUESTION = "int(frame['c3'].iloc[:100_000].sum())"


def measure(flags: list[str], *, with_targets: bool) -> Iterator[Row]:
    with servers.warmcell(*flags) as server:
        for row in _measure(server, crowd=with_targets):
            row.target = row.target if with_targets else None
            yield row


def _measure(server: Server, *, crowd: bool) -> Iterator[Row]:
    server.execute(parent := server.create(), f"import numpy, pandas; frame = {_FRAME}")
    right, start = server.execute(parent, _QUESTION), time.perf_counter()
    server.http.post(f"{parent}/save", json={"name": "loaded"}).raise_for_status()
    yield Row("s: saving a 1 GiB frame", time.perf_counter() - start)

    def first_answer(cell: str, expected: str | None, **wanted: object) -> float:
        start = time.perf_counter()
        answer = server.execute(kernel := server.create(**wanted), cell)
        took = 1000 * (time.perf_counter() - start)
        assert answer == expected
        held.append(max(map(private_mib, set(server.jails()) - others)))
        server.delete(kernel)
        return took

    held: list[float] = []
    others = set(server.jails())
    yield Row(
        "s: the first start, which unpacks it", first_answer(_QUESTION, right, start_from="loaded") / 1000
    )
    saved, empty = Side("from the state", []), Side("an empty kernel", [])
    for _ in range(_ROUNDS):
        empty.samples.append(first_answer("1 + 1", "2"))
        saved.samples.append(first_answer(_QUESTION, right, start_from="loaded"))
    yield Row.ratio("A saved 1 GiB frame to a first answer", saved, _from_csv(right), 0.10)
    yield Row.ratio("That start, against an empty one", saved, empty, 1.3)
    yield Row("MiB of that kernel's own", held[-1], 64)
    if crowd:  # where each has a copy, they would not fit
        forks = [_fork(server, parent) for _ in range(KERNELS - 1)]
        server.http.delete("/api/states/loaded").raise_for_status()
        yield _in_all(server, "forks of one kernel", [parent, *forks], right, save_as="loaded")
        yield _in_all(
            server,
            "kernels on that frame",
            [server.create(start_from="loaded") for _ in range(KERNELS)],
            right,
        )
    else:
        server.delete(parent)


def _fork(server: Server, parent: str) -> str:
    return f"/api/kernels/{server.http.post(f'{parent}/fork').raise_for_status().json()['id']}"


def _in_all(server: Server, what: str, kernels: list[str], right: str | None, save_as: str = "") -> Row:
    """Their own memory, and the memory that they share."""
    assert all(server.execute(kernel, _QUESTION) == right for kernel in kernels)
    links = Path(f"/proc/{server.process.pid}/fd").iterdir()
    shared = sum(link.stat().st_blocks * 512 for link in links if "memfd:warmcell-state" in os.readlink(link))
    own = sum(map(private_mib, server.jails()))
    if save_as:
        server.http.post(f"{kernels[0]}/save", json={"name": save_as}).raise_for_status()
    for kernel in kernels:
        server.delete(kernel)
    detail = f"{shared / MIB:.0f} MiB shared, and {own:.0f} MiB their own"
    return Row(f"GiB: {KERNELS} {what}", (shared / MIB + own) / 1024, 2.5, detail)


def _from_csv(right: str | None) -> Side:
    theirs = Side("a stock kernel that reads its CSV", [])
    with tempfile.TemporaryDirectory() as folder:
        frame = eval(_FRAME, {"numpy": numpy, "pandas": pandas})
        pyarrow.csv.write_csv(pyarrow.Table.from_pandas(frame), f"{folder}/frame.csv")
        for _ in range(_CSV_ROUNDS):
            start = time.perf_counter()
            with races.local("python3", cwd=folder) as run_cell:
                cell = f"import pandas; frame = pandas.read_csv('frame.csv'); {_QUESTION}"
                answer = run_cell(cell, "text/plain")
            assert answer.text == right
            theirs.samples.append(1000 * (answer.at - start))
    return theirs
