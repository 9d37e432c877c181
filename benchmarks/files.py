"""What a cell and an upload cost beside many files that they do not touch."""

import time
from collections.abc import Callable, Iterator

import servers
from report import Row, Side
from servers import Server

FILES = 10_000

_ROUNDS = 20
_RESUMES = 3
_FILL = f"""
import os
for n in range({FILES}):
    with open(f"{{n}}.txt", "w") as file:
        file.write("x")
"""


def measure(flags: list[str]) -> Iterator[Row]:
    with servers.warmcell(*flags) as server:
        empty, full = server.create(), server.create()
        server.execute(full, _FILL)

        def compare(name: str, action: Callable[[Server, str], float], rounds: int) -> Row:
            ours, theirs = Side("with many", []), Side("with none", [])
            for _ in range(rounds):
                for side, kernel in ((ours, full), (theirs, empty)):
                    side.samples.append(action(server, kernel))
            return Row.ratio(f"{name}, beside {FILES:,} files", ours, theirs, 1.5)

        _trivial_cell(server, full)  # which is told of the rest of them
        yield compare("1 + 1", _trivial_cell, _ROUNDS)
        yield compare("A cell that writes a file", _writing_cell, _ROUNDS)
        yield compare("A small upload", _upload, _ROUNDS)
        yield compare("The first cell after a resume", _cell_after_resume, _RESUMES)


def _trivial_cell(server: Server, kernel: str) -> float:
    return _milliseconds(lambda: server.execute(kernel, "1 + 1"))


def _writing_cell(server: Server, kernel: str) -> float:
    return _milliseconds(lambda: server.execute(kernel, "with open('log', 'a') as file: file.write('x')"))


def _upload(server: Server, kernel: str) -> float:
    return _milliseconds(lambda: server.http.put(f"{kernel}/files/upload", content=b"x").raise_for_status())


def _cell_after_resume(server: Server, kernel: str) -> float:
    server.suspend(kernel)
    server.http.post(f"{kernel}/resume").raise_for_status()
    return _trivial_cell(server, kernel)


def _milliseconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - start)
