"""Starts, restarts, deaths and stops, alone and all at once."""

import asyncio
import contextlib
import errno
import os
import random

import pytest

from helpers import Peer, printed, reply, run, until, value, vmms
from warmcell.bundle.snapshot_file import SnapshotFile
from warmcell.errors import HostError, KernelDead
from warmcell.kernel.execute import execute
from warmcell.kernel.kernel import Kernel
from warmcell.kernel.lifecycle import State


@pytest.mark.parametrize("asleep", [False, True])
async def test_a_restart_clears_memory_and_keeps_files(kernel, asleep):
    await run(kernel, "x = 1\nwith open('closed', 'w') as file: file.write('a')")
    if asleep:
        await kernel.suspend()
    await kernel.restart()
    first = await run(kernel, "print('x' in dir(), open('closed').read())")
    assert (first.execution_count, first.stdout) == (1, "False a\n")


async def test_a_restart_closes_the_files_that_were_left_open(kernel):
    await run(kernel, "left = open('left', 'w'); left.write('buffered')")
    await kernel.restart()
    assert await value(kernel, "open('left').read()") == "buffered"


@pytest.mark.parametrize(
    ("code", "cause"),
    [("import os; os._exit(3)", "status 3"), ("import ctypes; ctypes.string_at(0)", "signal 11")],
)
async def test_a_crash_is_a_dead_kernel_with_its_cause(kernel, code, cause):
    execution = await execute(kernel, f"open('before', 'w').close(); {code}")
    assert (execution.status, kernel.state) == ("died", State.DEAD)
    assert cause in execution.error.value
    peer = Peer(kernel)
    assert cause in reply(await peer.answers(await peer.execute("1")))["evalue"]
    await kernel.restart()
    assert await value(kernel, "import os\nos.listdir()") == ["before"]


async def test_a_suspend_that_cannot_write_leaves_the_kernel_running(kernel, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    await run(kernel, "x = 5")
    with monkeypatch.context() as patch:
        patch.setattr(SnapshotFile, "write", full_disk)
        with pytest.raises(HostError, match="No space left"):
            await kernel.suspend()
    assert kernel.state is State.RUNNING
    await run(kernel, "x += 1; open('f', 'w').close(); import os; os.sync()")
    await kernel.suspend()
    assert await value(kernel, "x") == 6


async def test_a_cancelled_start_leaves_nothing(template):
    descriptors = None
    for delay in (0, 0.002, 0.01, 0.03, 0.1):
        kernel = Kernel(template)
        starting = asyncio.create_task(kernel.start())
        await asyncio.sleep(0)
        await asyncio.sleep(delay)
        if not starting.cancel():
            await kernel.remove()
        await asyncio.wait([starting])
        await asyncio.sleep(0)
        assert (vmms(), kernel.folder.exists()) == ([], False)
        descriptors = descriptors or len(os.listdir("/proc/self/fd"))
        assert len(os.listdir("/proc/self/fd")) <= descriptors


@pytest.mark.parametrize("seed", range(3))
async def test_random_overlapping_steps_agree_with_a_model(kernel, seed):
    """The model: cells run once each, in the order sent, whatever else is going on."""
    choose, peer, sent = random.Random(seed), Peer(kernel), 0
    steps = [lambda: kernel.suspend(grace=0), kernel.suspend, kernel.resume]
    for _ in range(3):
        await kernel.restart()
        await run(kernel, "runs = []")
        expected, tasks = [], []
        for _ in range(10):
            if choose.random() < 0.5:
                expected.append(sent := sent + 1)
                await peer.execute(f"runs.append({sent})")
            else:
                tasks.append(asyncio.create_task(choose.choice(steps)()))
                await asyncio.sleep(choose.choice([0, 0.01, 0.1]))
                if choose.random() < 0.3:
                    tasks[-1].cancel()
        for task in tasks:
            with contextlib.suppress(asyncio.CancelledError):
                await task
        assert len(vmms()) == (kernel.state is State.RUNNING)
        assert printed(await peer.answers(await peer.execute("print(runs)"))) == f"{expected}\n"
    racers = [choose.choice([*steps, kernel.restart])() for _ in range(3)]
    outcomes = await asyncio.gather(*racers, kernel.remove(), return_exceptions=True)
    assert all(outcome is None or isinstance(outcome, KernelDead) for outcome in outcomes), outcomes
    await until(lambda: not vmms())
    assert (kernel.state, kernel.folder.exists()) == (State.REMOVED, False)
