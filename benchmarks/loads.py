"""What kernels cost the host: asleep, idle, by the hundred, and with a great deal of data."""

import contextlib
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

import cells
import servers
from report import Row
from servers import Server, private_mib
from warmcell_guest.shared.wire import MIB

CROWD = 100
_IDLE_SECONDS = 30
_HOARD = (
    "import os; hoard = bytearray(os.urandom(1 << 20)) * {mib}"  # zstd's window is too small to see it repeat
)


def measure(flags: list[str], *, with_targets: bool) -> Iterator[Row]:
    for load in (_one_kernel, _freed_memory, _large_data, _crowd):
        with servers.warmcell(*flags) as server:
            for row in load(server):
                row.target = row.target if with_targets else None
                yield row


def _one_kernel(server: Server) -> Iterator[Row]:
    server.execute(kernel := server.create(), cells.CHART)
    yield Row("MiB on disk, suspended after one chart", server.suspend(kernel) / MIB, 10)
    server.execute(kernel, "1 + 1")
    time.sleep(5)
    before = _cpu_seconds(server)
    time.sleep(_IDLE_SECONDS)
    yield Row("% of a core, idle", 100 * (_cpu_seconds(server) - before) / _IDLE_SECONDS, 0.3)
    server.delete(kernel)


def _freed_memory(server: Server, mib: int = 512) -> Iterator[Row]:
    """Neither figure can be exactly nothing, so the target is a twentieth."""
    server.execute(kernel := server.create(), "1 + 1")
    stored = server.suspend(kernel)
    server.execute(kernel, "1 + 1")
    held = private_mib(server.jails()[0])
    for name in ("kept while running", "stored in a snapshot"):
        server.execute(kernel, _HOARD.format(mib=mib))
        server.execute(kernel, "del hoard")
        if "kept" in name:
            time.sleep(15)
            more = private_mib(server.jails()[0]) - held
        else:
            more = (server.suspend(kernel) - stored) / MIB
        yield Row(f"Share of freed memory {name}", more / mib, 0.05, f"{more:.1f} MiB of {mib}")
    server.delete(kernel)


def _large_data(server: Server) -> Iterator[Row]:
    def upload(kernel: str, mib: int) -> Callable[[], object]:
        noise = (os.urandom(MIB) for _ in range(mib))
        return lambda: server.http.put(f"{kernel}/files/noise", content=noise).raise_for_status()

    def suspend(kernel: str, mib: int) -> Callable[[], object]:
        server.execute(kernel, _HOARD.format(mib=mib))
        return lambda: server.suspend(kernel)

    for prepare, mib in ((upload, 100), (suspend, 1024)):
        costs = []
        for size in (mib // 10, mib) * 3:
            server.execute(kernel := server.create(), "1 + 1")
            costs.append(_cost(server, prepare(kernel, size)))
            server.delete(kernel)
        for at, (what, unit) in enumerate((("time", "s"), ("host memory", "MiB"))):
            small, large = (statistics.median(cost[at] for cost in costs[start::2]) for start in (0, 1))
            name = f"{mib} MiB {prepare.__name__}: {what}, against a tenth's"
            yield Row(name, large / small, 10, f"{large:.2f} {unit}; {small:.2f} {unit}")


def _crowd(server: Server) -> Iterator[Row]:
    """Each end is the median of five starts, since one alone is mostly noise."""
    server.delete(server.create())
    kernels, times = [], []
    for number in range(CROWD):
        start = time.perf_counter()
        kernels.append(server.create())
        server.execute(kernels[-1], f"mine = {number}")
        times.append(time.perf_counter() - start)
    first, last, running = statistics.median(times[:5]), statistics.median(times[-5:]), len(server.jails())
    yield Row(
        f"Start of the last of {CROWD}, against the first", last / first, 1.5, f"{last:.2f} s; {first:.2f} s"
    )
    right = sum(server.execute(kernel, "mine") == str(number) for number, kernel in enumerate(kernels))
    held = sum(map(private_mib, server.jails()))
    yield Row(
        f"Of {CROWD}, those not running or not answering",
        CROWD - min(right, running),
        0,
        f"{held:.0f} MiB in all",
    )
    for kernel in kernels:
        server.delete(kernel)


def _cost(server: Server, work: Callable[[], object]) -> tuple[float, float]:
    """Its seconds, and the most private memory of the gateway and its VM together."""
    done, sizes = threading.Event(), [private_mib(server.process)]

    def watch() -> None:
        while not done.wait(0.1):
            with contextlib.suppress(psutil.Error):
                sizes.append(private_mib(server.process))

    (watcher := threading.Thread(target=watch)).start()
    try:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start, max(sizes)
    finally:
        done.set()
        watcher.join()


def _cpu_seconds(server: Server) -> float:
    """From the scheduler's own count, since the usual one is in hundredths."""
    processes = server.jails()[0].children(recursive=True)
    paths = [
        f"/proc/{process.pid}/task/{thread.id}/schedstat"
        for process in processes
        for thread in process.threads()
    ]
    return sum(int(Path(path).read_text().split()[0]) for path in paths) / 1e9
