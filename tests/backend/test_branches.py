"""Forks, checkpoints, spares and coming back from disk."""

import io

import pytest

from helpers import Peer, create, printed, run, until, value
from warmcell import workspace
from warmcell.diagnostics.probes import IDENTITY
from warmcell.kernel import files
from warmcell.kernel.execute import execute
from warmcell.kernel.lifecycle import State
from warmcell.manager import checkpoints
from warmcell.models import NewFork
from warmcell_guest.shared import calls

SET = "x = {0}\nwith open('x', 'w') as file: file.write('{0}')"
GET = "x, open('x').read()"


@pytest.fixture
async def manager(open_manager):
    async with open_manager() as opened:
        yield opened


@pytest.mark.parametrize("asleep", [False, True])
async def test_a_fork_has_the_memory_and_files_and_an_identity_of_its_own(manager, asleep):
    parent = await create(manager, env={"KEY": "k"})
    await parent.kernel.restart()  # so that it has both disks mounted
    await run(parent.kernel, "import os; os.mkdir('d'); os.chdir('d')\n" + SET.format(1))
    before = await value(parent.kernel, IDENTITY)
    if asleep:
        await parent.kernel.suspend()
    child = await manager.fork(parent, NewFork())
    assert parent.kernel.state is (State.SUSPENDED if asleep else State.RUNNING)
    assert await value(child.kernel, f"{GET}, os.environ['KEY']") == (1, "1", "k")
    await run(child.kernel, SET.format(2))
    assert await value(parent.kernel, GET) == (1, "1")
    ours, theirs = [await value(managed.kernel, IDENTITY) for managed in (parent, child)]
    assert [name for name in ours if ours[name] == theirs[name]] == []
    assert (ours["hostname"], ours["session"]) == (before["hostname"], before["session"])
    await manager.remove(parent)
    await child.kernel.restart()
    assert await value(child.kernel, "import os\nopen('d/x').read(), os.environ['KEY']") == ("2", "k")


async def test_keep_random_state_keeps_only_that(manager):
    parent = await create(manager)
    child = await manager.fork(parent, NewFork(keep_random_state=True))
    ours, theirs = [await value(managed.kernel, IDENTITY) for managed in (parent, child)]
    assert [name for name in ours if ours[name] == theirs[name]] == ["random", "numpy.random"]


async def test_a_fork_in_the_middle_of_a_cell_leaves_the_parents_output_whole(manager):
    parent = await create(manager)
    peer = Peer(parent.kernel)
    request = await peer.execute(
        "import os, time\nn = 0\n"
        "while not os.path.exists('stop'): print(n, flush=True); n += 1; time.sleep(0.05)"
    )
    first = await peer.next("stream")
    child = await manager.fork(parent, NewFork())
    assert child.kernel.execution_state == "busy"
    for managed in (parent, child):
        await files.write(managed.kernel, "stop", workspace.chunks(io.BytesIO()))
    numbers = printed([first, *await peer.answers(request)]).split()
    assert numbers == [str(n) for n in range(await value(parent.kernel, "n"))]
    assert await value(child.kernel, "n") > 0


async def test_rollback_restores_memory_and_files_any_number_of_times(manager):
    managed, draws = await create(manager), []
    await run(managed.kernel, "import os, random\n" + SET.format(1))
    checkpoint = await checkpoints.create(managed, "one")
    template_bytes = (managed.kernel.template.artifact / "memory").stat().st_blocks * 512
    assert checkpoint.stored_bytes < template_bytes / 10
    for wreck in (SET.format(2), "os.remove('x'); os._exit(1)"):
        await execute(managed.kernel, wreck)
        await checkpoints.roll_back(managed, "one")
        assert await value(managed.kernel, GET) == (1, "1")
        draws.append(await value(managed.kernel, "random.random(), os.urandom(8)"))
    assert (draws[0][0] == draws[1][0], draws[0][1] == draws[1][1]) == (True, False)


async def test_kernels_and_checkpoints_come_back_from_disk(open_manager):
    async with open_manager() as manager:
        managed = await create(manager)
        await run(managed.kernel, SET.format(1))
        await checkpoints.create(managed, "one")
        await run(managed.kernel, SET.format(2))
    async with open_manager() as manager:
        managed = manager.kernels[managed.record.id]
        assert await value(managed.kernel, GET) == (2, "2")
        await checkpoints.roll_back(managed, "one")
        assert await value(managed.kernel, GET) == (1, "1")


async def test_a_spare_gets_its_identity_and_clock_when_claimed_and_is_used_once(open_manager):
    async with open_manager(pool=1) as manager:
        identities = []
        for number in range(2):
            await until(lambda: len(manager.pool))
            [spare] = manager.pool._spares
            await spare.kernel.call(calls.Wake(now_ns=10**18))  # as if it had waited since 2001
            assert await create(manager, env={"N": str(number)}) is spare
            first = await run(
                spare.kernel, "import os, time; print(os.environ['N'], os.listdir(), time.time() > 15e8)"
            )
            assert (first.execution_count, first.stdout) == (1, f"{number} [] True\n")
            identities.append(await value(spare.kernel, "open('used', 'w').close()\n" + IDENTITY))
            await manager.remove(spare)
    assert [name for name in identities[0] if identities[0][name] == identities[1][name]] == []
