"""A failure or a kill at every step of I/O. Afterwards a kernel is either as it was, or as promised.

Each step gets one kind of failure, drawn with a seed. With --every-fault, each gets every kind.
"""

import asyncio
import collections
import contextlib
import dataclasses
import errno
import gc
import io
import logging
import os
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest

from fake.faults import each_step
from helpers import create, run, value
from warmcell import workspace
from warmcell.errors import WarmcellError
from warmcell.kernel import files, kernel_process, storage
from warmcell.kernel.lifecycle import State
from warmcell.manager import checkpoints
from warmcell.manager.durable_host import open_host
from warmcell.models import NewFork
from warmcell_guest.shared.wire import FILE_CHUNK

SET = "x = {0}; files['x'] = b'{0}'"
NEW_FILE = bytes(FILE_CHUNK + 1)

# A shortage lasts: it fails the next few steps that need what is short. Any other fault strikes once.
FAULTS = {
    "ENOSPC": (errno.ENOSPC, {"write", "fsync", "mkdir", "database"}),
    "EMFILE": (errno.EMFILE, {"open", "listdir", "scandir", "machine"}),
    "EIO": (errno.EIO, set()),
    "timeout": (errno.ETIMEDOUT, set()),
    "cancellation": (None, set()),
}


@dataclasses.dataclass(frozen=True)
class Seen:
    """What a user can see of a kernel."""

    memory: int | None = 3
    file: int = 3
    upload: int | None = None  # its size
    checkpoint: int | None = 1  # what a rollback gives


BEFORE = Seen()
BLANK = Seen(None, 0, checkpoint=None)


async def _sharing_fork(manager, managed):
    with mock.patch.object(storage, "WORTH_SHARING", -1):
        await manager.fork(managed, NewFork())


# Each with what it promises: every kernel, oldest first.
OPERATIONS = {
    "create": (lambda manager, _: create(manager), [BEFORE, BLANK]),
    "suspend": (lambda _, managed: managed.kernel.suspend(), [BEFORE]),
    "resume": (lambda _, managed: managed.kernel.resume(), [BEFORE]),
    "fork": (lambda manager, managed: manager.fork(managed, NewFork()), [BEFORE, Seen(checkpoint=None)]),
    "sharing fork": (_sharing_fork, [BEFORE, Seen(checkpoint=None)]),
    "checkpoint": (lambda _, managed: checkpoints.create(managed, "one"), [Seen(checkpoint=3)]),
    "rollback": (lambda _, managed: checkpoints.roll_back(managed, "one"), [Seen(1, 1)]),
    "upload": (
        lambda _, managed: files.write(managed.kernel, "up", workspace.chunks(io.BytesIO(NEW_FILE))),
        [Seen(upload=len(NEW_FILE))],
    ),
    "delete": (lambda manager, managed: manager.remove(managed), []),
}
CASES = [
    *((name, "running") for name in OPERATIONS if name != "resume"),
    *((name, "suspended") for name in ("resume", "fork", "sharing fork", "checkpoint", "rollback")),
]


@pytest.fixture
async def scene(settings, tmp_path, monkeypatch, caplog):
    """Opens a host on a new copy of one state folder, whose kernel is `BEFORE`."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(kernel_process, "_RECONNECT_DELAY", 0)
    caplog.set_level(logging.CRITICAL)  # a record would keep its error's frames, and all that they hold
    async with open_host(tmp_path / "original", settings) as manager:
        managed = await create(manager)
        await run(managed.kernel, SET.format(1))
        await checkpoints.create(managed, "one")
        await run(managed.kernel, SET.format(3))

    @contextlib.asynccontextmanager
    async def open_copy(state):
        shutil.rmtree(tmp_path / "state", ignore_errors=True)
        async with open_host(shutil.copytree(tmp_path / "original", tmp_path / "state"), settings) as manager:
            [managed] = manager.kernels.values()
            if state == "running":
                await managed.kernel.resume()
            yield manager, managed

    return open_copy


def open_files():
    gc.collect()
    links = [path for path in Path("/proc/self/fd").iterdir() if path.is_symlink()]
    return collections.Counter(os.readlink(link).partition(":")[0] for link in links)


async def look(managed):
    return await value(
        managed.kernel, "globals().get('x'), int(files.get('x', 0)), len(files.get('up', '')) or None"
    )


async def inspect(folder, settings):
    """Start on a state folder, use every kernel in it, and see that it holds nothing else."""
    found = []
    async with open_host(folder, settings) as manager:
        assert sorted(os.listdir(folder / "kernels")) == sorted(manager.kernels)
        assert not list(folder.glob("set-aside/*/kernels"))
        for managed in list(manager.kernels.values()):
            record = managed.record
            expected = {
                "disk",
                "spare",
                "manifest.json",
                *(saved.folder for saved in record.checkpoints.values()),
            }
            expected |= {record.snapshot.path(folder).name} if record.snapshot else set()
            expected |= {f"base-{id}" for id in managed.kernel.bases}
            assert set(os.listdir(managed.kernel.folder)) == expected
            has_lost_memory, seen = managed.kernel.memory_lost, Seen(*await look(managed), None)
            assert has_lost_memory == (seen.memory is None) or seen == BLANK
            if record.checkpoints:
                await checkpoints.roll_back(managed, "one")
                memory, file, _ = await look(managed)
                assert memory == file
                seen = dataclasses.replace(seen, checkpoint=memory)
            found.append(seen)
            await manager.remove(managed)
    return found


async def attempt(operation, fake, monkeypatch, at=None, fault=None):
    """Returns the steps that it took, and how it ended: "done", "failed" or "cancelled"."""
    steps, loop, repeats = [], asyncio.get_running_loop(), 3
    number, lasts_for = FAULTS.get(fault, (None, set()))

    def listener(kind, detail):
        nonlocal repeats
        steps.append(f"{kind} {os.path.basename(detail)}")
        if len(steps) - 1 == at and not number:
            loop.call_soon_threadsafe(task.cancel)
        elif at is not None and len(steps) - 1 >= at:
            repeats -= len(steps) - 1 > at and kind in lasts_for
            if len(steps) - 1 == at or (kind in lasts_for and repeats >= 0):
                raise OSError(number, os.strerror(number))

    with each_step(fake, monkeypatch, listener):
        task = asyncio.create_task(operation)
        await asyncio.wait([task])
    if task.cancelled():
        return steps, "cancelled"
    with contextlib.suppress(WarmcellError):  # any other error is a fault of ours
        task.result()
        return steps, "done"
    return steps, "failed"


@pytest.mark.parametrize(("name", "state"), CASES)
async def test_a_failure_at_any_step(scene, fake, settings, monkeypatch, pytestconfig, name, state):
    (operation, promised), choose, outcomes = OPERATIONS[name], random.Random(name + state), set()
    async with scene(state) as (manager, managed):
        steps, _ = await attempt(operation(manager, managed), fake, monkeypatch)
    descriptors = open_files()
    for at, step in enumerate(steps):
        for fault in FAULTS if pytestconfig.getoption("every_fault") else [choose.choice(list(FAULTS))]:
            async with scene(state) as (manager, managed):
                _, outcome = await attempt(operation(manager, managed), fake, monkeypatch, at, fault)
                what = f"{fault} at step {at}, {step}: {outcome}"
                running = {one for one in manager.kernels.values() if one.kernel.state is State.RUNNING}
                assert set(manager.admission.reservations) == running, what
                assert fake.machines == {one.kernel.process.machine for one in running}, what
                if outcome == "failed":
                    assert managed.kernel.state.value == state, what
                await asyncio.gather(*(one.rewriting for one in manager.kernels.values() if one.rewriting))
            allowed = {"done": [promised], "failed": [[BEFORE]], "cancelled": [promised, [BEFORE]]}[outcome]
            assert await inspect(manager._store.folder, settings) in allowed, what
            outcomes.add(outcome)
    assert open_files() - descriptors == collections.Counter()
    assert "failed" in outcomes or name == "delete"


@pytest.mark.parametrize(("name", "state"), CASES)
async def test_a_kill_at_any_step(scene, fake, settings, monkeypatch, tmp_path, name, state):
    """A kill leaves the state folder as it is at that moment, so a copy stands for one."""
    (operation, promised), copies = OPERATIONS[name], {}

    def copy(kind="the end", detail=""):
        folder = manager._store.folder / "kernels"
        listing = sorted((str(path), path.stat().st_size, path.stat().st_ino) for path in folder.rglob("*"))
        if listing not in copies.values() or kind == "the end":
            copies[shutil.copytree(folder.parent, tmp_path / f"{len(copies)} before {kind}")] = listing

    async with scene(state) as (manager, managed):
        with each_step(fake, monkeypatch, copy):
            await operation(manager, managed)
        copy()

    def forgetful(kernels):
        return [dataclasses.replace(seen, memory=None) for seen in kernels]

    for number, folder in enumerate(copies, start=1):
        found = await inspect(folder, settings)
        is_acknowledged = number == len(copies)
        assert forgetful(found) in map(forgetful, [promised] if is_acknowledged else [promised, [BEFORE]]), (
            folder
        )
        assert all(seen.memory in (None, seen.file) for seen in found), folder
        was_asleep = state == "suspended" and name != "resume"
        if was_asleep or (is_acknowledged and name in ("suspend", "rollback")):
            assert found[0].memory is not None, folder
