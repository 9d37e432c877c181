"""Where the time of a start and of a resume goes, with no gateway or client in the way."""

import asyncio
import collections
import contextlib
import os
import statistics
import time
from collections.abc import Awaitable, Iterator
from typing import TypeVar

import cells
from report import Row
from warmcell._util import scratch
from warmcell.bundle.keys import DataKey
from warmcell.bundle.snapshot_file import SnapshotFile
from warmcell.image import warmup
from warmcell.image.template import Template
from warmcell.link import identity
from warmcell.link.link import Link
from warmcell.machine.base import Machine, MachineState

T = TypeVar("T")


def measure(template: Template, rounds: int) -> Iterator[Row]:
    times: dict[str, list[float]] = collections.defaultdict(list)
    for _ in range(rounds):
        asyncio.run(_start_and_resume(template, times))
    for name, seconds in times.items():
        yield Row(f"ms: {name}", 1000 * statistics.median(seconds))


async def _start_and_resume(template: Template, times: dict[str, list[float]]) -> None:
    async def timed(name: str, step: Awaitable[T]) -> T:
        start = time.perf_counter()
        result = await step
        times[name].append(time.perf_counter() - start)
        return result

    async def restore(when: str, state: MachineState | None = None) -> Machine:
        machine = await timed(f"{when}, jail and VMM", template.restore(disks, state))
        stack.push_async_callback(machine.kill)
        await timed(f"{when}, loading", machine.proceed())
        await timed(f"{when}, handshake", link.dial(await machine.open_link()))
        return machine

    async with contextlib.AsyncExitStack() as stack:
        folder = stack.enter_context(scratch.folder(template.home))
        disks = folder / "1", folder / "2"
        for disk in disks:
            template.make_disk(disk)
        link = stack.enter_context(contextlib.closing(Link()))
        machine = await restore("start")
        await timed("start, identity", identity.assign(link, session="benchmark", env={}))
        for name in ("start, first cell", "the same cell again"):
            await timed(name, warmup.run(link, cells.FIRST, name))

        await link.quiesce()
        key = DataKey("benchmark")
        snapshot = SnapshotFile(folder / "snapshot", key.derive, key.kernel_id, template.id, os.urandom(32))
        snapshot.write(await machine.snapshot())
        await machine.kill()
        await restore("resume", snapshot.read())
        for name, cell in (
            ("resume, first cell", cells.FIRST),
            ("first chart", cells.CHART),
            ("the same chart again", cells.CHART),
        ):
            await timed(name, warmup.run(link, cell, name))
