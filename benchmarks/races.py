"""The time until a user has an answer, in warmcell and in its peers. They take turns, round by round."""

import asyncio
import contextlib
import functools
import os
import subprocess
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

from jupyter_client.manager import KernelManager

import cells
import servers
from report import Row, Side
from servers import Server, run
from warmcell._util import scratch
from warmcell.image import guests, warmup
from warmcell.image.template import Template
from warmcell.link import identity
from warmcell.link.link import Link
from warmcell.machine.base import Hardware

PEER, STOCK = "jupyter-kernel-gateway", "stock ipykernel"
CALLS = 40

# For emulated QEMU and for gVisor. With KVM there are none, until it has been measured on hardware.
_TARGETS: dict[str, dict[str, float]] = {
    "No flags: create to first result": {"tcg": 0.07, "systrap": 0.03},
    "A second notebook in one Jupyter server": {"tcg": 0.12, "systrap": 0.12},
    "Create to first result, with no pool": {"tcg": 0.33, "systrap": 0.25},
    "No flags: create to first chart": {"tcg": 1.0, "systrap": 0.15},
    "Suspended to result": {"tcg": 0.33, "systrap": 0.25},
    f"{CALLS} calls, each in a fresh kernel": {"tcg": 0.33, "systrap": 0.25},
    "Warm 1 + 1": {"tcg": 5, "systrap": 1.3},
    "Private memory of an idle kernel": {"tcg": 0.4, "systrap": 1.0},
    "Local start to first result": {"tcg": 0.5},
    "Local start to first chart": {"systrap": 0.4},
    "Local pandas work": {"systrap": 1.25},
}


class Races:
    def __init__(self, ours: Template, options: Mapping[str, str], rounds: int) -> None:
        self._template = ours
        self._options = options
        self._rounds = rounds

    def through_gateways(self) -> Iterator[Row]:
        flags = [f"--{name}={value}" for name, value in self._options.items()]
        with servers.kernel_gateway() as peer:
            with servers.warmcell(*flags, "--pool=0") as ours:
                created, resumed, theirs = self._alternate(
                    lambda: _from_create(ours), lambda: _from_suspend(ours), lambda: _from_create(peer)
                )
                yield self._row("Create to first result, with no pool", created, theirs)
                yield self._row("Suspended to result", resumed, theirs)
                yield self._row(f"{CALLS} calls, each in a fresh kernel", _calls(ours), _calls(peer))
                yield from self._while_warm(ours, peer)
            with servers.warmcell(*flags) as ours:
                for name, cell, awaited in (
                    ("result", cells.FIRST, "text/plain"),
                    ("chart", cells.CHART, "image/png"),
                ):
                    both = (functools.partial(_from_create, server, cell, awaited) for server in (ours, peer))
                    samples = self._alternate(*both, before=ours.wait_for_spares)
                    yield self._row(f"No flags: create to first {name}", *samples)

    def locally(self) -> Iterator[Row]:
        """Through the same KernelManager, as a notebook starts them."""
        with settings_in_environment(self._options):
            for name, cell, awaited in (
                ("result", cells.FIRST, "text/plain"),
                ("chart", cells.CHART, "image/png"),
            ):
                both = (
                    functools.partial(_from_start, spec, cell, awaited) for spec in ("warmcell", "python3")
                )
                yield self._row(f"Local start to first {name}", *self._alternate(*both), peer=STOCK)
            with local("warmcell") as ours, local("python3") as theirs:
                works = (functools.partial(_work, kernel) for kernel in (ours, theirs))
                yield self._row("Local pandas work", *self._alternate(*works), peer=STOCK)

    def in_a_jupyter_server(self) -> Iterator[Row]:
        """A first notebook is open. Each of the others is timed from its request until its first result."""
        with settings_in_environment(self._options), servers.jupyter_server() as server:
            server.create(name="warmcell")
            both = (functools.partial(_from_create, server, name=spec) for spec in ("warmcell", "python3"))
            samples = self._alternate(*both, before=server.wait_until_quiet)
            yield self._row("A second notebook in one Jupyter server", *samples, peer=STOCK)

    def against_a_cold_boot(self, rounds: int) -> Iterator[Row]:
        samples: tuple[list[float], list[float]] = [], []
        for _ in range(rounds):
            for start, times in zip((_restored, _booted), samples, strict=True):
                times.append(asyncio.run(_timed(start(self._template))))
        yield self._row("Restore to first result, against a boot", *samples, peer="our cold boot")

    def _while_warm(self, *both: Server) -> Iterator[Row]:
        with contextlib.ExitStack() as stack:
            sockets, memory = [], []
            for server in both:
                before = set(server.process.children())
                stack.callback(server.delete, kernel := server.create())
                sockets.append(stack.enter_context(server.connect(kernel)))
                run(sockets[-1], cells.FIRST)
                memory.append(set(server.process.children()) - before)
            time.sleep(5)
            sizes = ([sum(map(servers.private_mib, processes))] for processes in memory)
            yield self._row("Private memory of an idle kernel", *sizes, unit="MiB")

            def warm(number: int) -> float:
                time.sleep(0.05)  # or the other's last thread would still be winding down
                start = time.perf_counter()
                run(sockets[number], "1 + 1")
                return _since(start)

            yield self._row("Warm 1 + 1", *self._alternate(lambda: warm(0), lambda: warm(1), times=5))

    def _alternate(
        self, *contenders: Callable[[], float], before: Callable[[], None] = lambda: None, times: int = 1
    ) -> list[list[float]]:
        """One more round comes first, to fill the disk cache."""
        samples: list[list[float]] = [[] for _ in contenders]
        for _ in range(self._rounds * times + 1):
            for contender, results in zip(contenders, samples, strict=True):
                before()
                results.append(contender())
        return [results[1:] for results in samples]

    def _row(self, name: str, *samples: list[float], peer: str = PEER, unit: str = "ms") -> Row:
        target = _TARGETS.get(name, {}).get(self._template.backend.accelerator)
        return Row.ratio(name, Side("warmcell", samples[0]), Side(peer, samples[1]), target, unit)


def _since(start: float, end: float | None = None) -> float:
    return 1000 * ((end or time.perf_counter()) - start)


def _from_create(
    server: Server, cell: str = cells.FIRST, awaited: str = "text/plain", **wanted: object
) -> float:
    start = time.perf_counter()
    with server.connect(kernel := server.create(**wanted)) as socket:
        answered = run(socket, cell, awaited)
    server.delete(kernel)
    return _since(start, answered)


def _from_suspend(server: Server) -> float:
    with server.connect(kernel := server.create()) as socket:
        run(socket, cells.FIRST)
        server.suspend(kernel)
        start = time.perf_counter()
        answered = run(socket, cells.FIRST)
    server.delete(kernel)
    return _since(start, answered)


def _calls(server: Server) -> list[float]:
    """Each is timed until its kernel has been removed."""
    times = []
    for _ in range(CALLS):
        start = time.perf_counter()
        _from_create(server)
        times.append(_since(start))
    return times


def settings_in_environment(options: Mapping[str, str]) -> contextlib.AbstractContextManager[object]:
    return mock.patch.dict(os.environ, {f"WARMCELL_{name.upper()}": value for name, value in options.items()})


class Answer(NamedTuple):
    at: float
    text: str


Runner = Callable[[str, str], Answer]


@contextlib.contextmanager
def local(kernelspec: str, cwd: str | None = None) -> Iterator[Runner]:
    manager = KernelManager(kernel_name=kernelspec)
    manager.start_kernel(cwd=cwd, stderr=subprocess.DEVNULL)
    client = manager.client()
    client.start_channels()

    def run_cell(code: str, awaited: str) -> Answer:
        def on_output(output: dict[str, Any]) -> None:
            if awaited in (data := output["content"].get("data", {})):
                arrivals.append(Answer(time.perf_counter(), data[awaited]))

        arrivals: list[Answer] = []
        client.execute_interactive(code, output_hook=on_output, timeout=servers.TIMEOUT)
        return arrivals[0]

    try:
        # Not `wait_for_ready`, which ends with a fixed 200 ms sleep. The welcome says that we are subscribed.
        client.get_iopub_msg(timeout=servers.TIMEOUT)
        yield run_cell
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def _from_start(kernelspec: str, cell: str, awaited: str) -> float:
    start = time.perf_counter()
    with local(kernelspec) as run_cell:
        return _since(start, run_cell(cell, awaited).at)


def _work(run_cell: Runner) -> float:
    start = time.perf_counter()
    return _since(start, run_cell(cells.PANDAS_WORK, "text/plain").at)


async def _timed(start: contextlib.AbstractAsyncContextManager[Link]) -> float:
    began = time.perf_counter()
    async with start as link:
        await identity.assign(link, session="benchmark", env={})
        await warmup.run(link, cells.FIRST, "the first cell")
        return _since(began)


def _restored(ours: Template) -> contextlib.AbstractAsyncContextManager[Link]:
    return guests.clone(ours.image, ours.backend, ours.size, ours.artifact.path)


@contextlib.asynccontextmanager
async def _booted(ours: Template) -> AsyncIterator[Link]:
    with scratch.folder(ours.home) as folder:
        hardware = Hardware.blank(ours.size, ours.image.root / "rootfs", folder)
        async with guests.booted(ours.image, ours.backend, hardware) as (_, link):
            await warmup.greet(link)
            yield link
