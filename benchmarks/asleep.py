"""What suspended kernels cost a gateway, and whether suspending again and again wears anything out.

Exits with 1 if a target is missed.
"""

import argparse
import concurrent.futures
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from report import Row, Server, gateway, hardware


def start_up(state_dir: Path) -> tuple[float, int, int]:
    """Seconds until it is serving; then its memory and its descriptors."""
    start = time.perf_counter()
    with gateway(state_dir) as server:
        return time.perf_counter() - start, server.process.memory_info().rss, server.process.num_fds()


def vmms(server: Server) -> int:
    return sum(child.name() == "bwrap" for child in server.process.children())


def many(folder: Path, count: int) -> Iterator[Row]:
    with gateway(folder / "full") as server, concurrent.futures.ThreadPoolExecutor(2) as pool:

        def park(number: int) -> str:
            server.execute(kernel := server.create(), f"mine = {number}")
            server.suspend(kernel)
            return kernel

        kernels = list(pool.map(park, range(10)))
        memory, descriptors = server.process.memory_info().rss, server.process.num_fds()
        kernels += pool.map(park, range(10, count))
        growth = (server.process.memory_info().rss - memory) / (count - 10) / 1024
        yield Row("KiB of gateway memory for each, as they are made", growth, 100)
        yield Row("more descriptors than with ten", server.process.num_fds() - descriptors, 0)
        yield Row("VMM processes", vmms(server), 0)

    samples = [(start_up(folder / "empty"), start_up(folder / "full")) for _ in range(7)]
    empty, full = (
        [statistics.median(values) for values in zip(*side, strict=True)]
        for side in zip(*samples, strict=True)
    )
    yield Row(
        "start, against an empty gateway's", full[0] / empty[0], 2, f"{full[0]:.2f} s, {empty[0]:.2f} s"
    )
    yield Row("KiB of gateway memory for each, after a start", (full[1] - empty[1]) / count / 1024, 100)
    yield Row("more descriptors than an empty gateway", full[2] - empty[2], 0)

    with gateway(folder / "full") as server, concurrent.futures.ThreadPoolExecutor(2) as pool:

        def is_wrong(number: int) -> bool:
            answer = server.execute(kernels[number], "mine")
            server.http.delete(kernels[number])
            return answer != str(number)

        yield Row(
            "kernels that do not answer with their own variable", sum(pool.map(is_wrong, range(count))), 0
        )


def cycles(folder: Path, count: int) -> Iterator[Row]:
    """Each figure is the median of the last quarter of the cycles against that of the second."""
    samples = []
    with gateway(folder / "cycles") as server:
        kernel = server.create()
        for _ in range(count):
            server.http.post(f"{kernel}/resume").raise_for_status()
            samples.append(
                (server.suspend(kernel), server.process.num_fds(), server.process.memory_info().rss)
            )
    for name, values in zip(
        ("snapshot size", "descriptors", "gateway memory"), zip(*samples, strict=True), strict=True
    ):
        early, late = (
            statistics.median(values[count // 4 : count // 2]),
            statistics.median(values[-count // 4 :]),
        )
        yield Row(f"{name} over {count} cycles", round(late / early, 2), 1, f"{early:.0f}, then {late:.0f}")


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=int, default=500)
    parser.add_argument("--cycles", type=int, default=200)
    options, rows = parser.parse_args(), []
    print(f"{hardware()}; {options.kernels} suspended kernels")
    with tempfile.TemporaryDirectory() as folder:
        for measure in (cycles(Path(folder), options.cycles), many(Path(folder), options.kernels)):
            for row in measure:
                rows.append(row)
                print(row, flush=True)
    return all(row.met for row in rows)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
