"""What suspended kernels cost a gateway, and whether suspending again and again wears anything out."""

import concurrent.futures
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import servers
from report import Row

KERNELS, CYCLES = 500, 200


def start_up(flags: list[str], state_dir: Path) -> tuple[float, int, int]:
    """Seconds until it is serving; then its memory and its descriptors."""
    start = time.perf_counter()
    with servers.warmcell(*flags, state_dir=state_dir) as server:
        return time.perf_counter() - start, server.process.memory_info().rss, server.process.num_fds()


def many(flags: list[str], folder: Path, count: int) -> Iterator[Row]:
    with (
        servers.warmcell(*flags, state_dir=folder / "full") as server,
        concurrent.futures.ThreadPoolExecutor(2) as pool,
    ):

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
        yield Row("VMM processes", len(server.jails()), 0)

    samples = [(start_up(flags, folder / "empty"), start_up(flags, folder / "full")) for _ in range(7)]
    empty, full = (
        [statistics.median(values) for values in zip(*side, strict=True)]
        for side in zip(*samples, strict=True)
    )
    yield Row(
        "start, against an empty gateway's", full[0] / empty[0], 2, f"{full[0]:.2f} s, {empty[0]:.2f} s"
    )
    yield Row("KiB of gateway memory for each, after a start", (full[1] - empty[1]) / count / 1024, 100)
    yield Row("more descriptors than an empty gateway", full[2] - empty[2], 0)

    with (
        servers.warmcell(*flags, state_dir=folder / "full") as server,
        concurrent.futures.ThreadPoolExecutor(2) as pool,
    ):

        def is_wrong(number: int) -> bool:
            answer = server.execute(kernels[number], "mine")
            server.delete(kernels[number])
            return answer != str(number)

        yield Row(
            "kernels that do not answer with their own variable", sum(pool.map(is_wrong, range(count))), 0
        )


def cycles(flags: list[str], count: int) -> Iterator[Row]:
    """Each figure is the median of the last quarter of the cycles against that of the second."""
    samples = []
    with servers.warmcell(*flags) as server:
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


def measure(flags: list[str]) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield from cycles(flags, CYCLES)
        yield from many(flags, Path(folder), KERNELS)
