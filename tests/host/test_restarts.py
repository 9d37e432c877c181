"""Whoever was waiting for a kernel that has ended gets an answer, and is told of the restart once."""

import asyncio
import io

import pytest

from helpers import Peer, create, printed, reply, until
from warmcell import workspace
from warmcell.errors import HostError, Unsupported
from warmcell.kernel import files
from warmcell.kernel.execute import execute
from warmcell.kernel.supervisor import MEMORY_LOST
from warmcell.service import sdk_cells


@pytest.fixture
async def kernel(open_manager):
    async with open_manager() as manager:
        yield (await create(manager)).kernel


async def restarted(kernel, code="1"):
    return (await execute(kernel, code)).restarted


async def test_a_crash_in_a_cell(kernel):
    ran = await execute(kernel, "crash(1)")
    assert (ran.status, ran.restarted, await restarted(kernel)) == ("died", True, False)


async def test_a_crash_between_calls(kernel):
    peer = Peer(kernel)
    await peer.answers(await peer.execute("crash(1)"))
    await execute(kernel, sdk_cells.call("unseen").code)
    assert [await restarted(kernel), await restarted(kernel)] == [True, False]


async def test_the_news_is_kept_for_a_later_gateway(open_manager):
    async with open_manager() as manager:
        peer = Peer((await create(manager)).kernel)
        await peer.answers(await peer.execute("crash(1)"))
        await until(lambda: peer.kernel.restarted and peer.kernel.execution_state == "idle")
    for expected in (True, False):
        async with open_manager() as manager:
            [managed] = manager.kernels.values()
            assert (managed.kernel.memory_lost, await restarted(managed.kernel)) == (False, expected)


@pytest.mark.parametrize("first", ["the SDK's own", "of a client that is away", "of a client that has left"])
async def test_lost_memory_is_explained_to_the_first_cell_that_anyone_sees(open_manager, first):
    with pytest.raises(HostError, match="could not be suspended"):
        async with open_manager() as manager:
            (await create(manager)).kernel.process.machine.fill_disk()
    async with open_manager() as manager:
        [managed] = manager.kernels.values()
        watcher, sender = Peer(kernel := managed.kernel), Peer(kernel)
        sender.client.set_away("away" in first)
        if "left" in first:
            sender.client.close()
        await sender.execute(sdk_cells.call("unseen").code if "SDK" in first else "1")
        told = [printed(await watcher.answers(await watcher.execute("1"))) for _ in range(2)]
        assert told == [f"{MEMORY_LOST}\n", ""]


async def test_a_restart_that_was_asked_for_is_news_only_to_the_cell_that_it_ends(kernel):
    await kernel.restart()
    assert not await restarted(kernel)
    call = asyncio.create_task(restarted(kernel, "while True: pass"))
    await until(lambda: kernel.execution_state == "busy")
    await kernel.restart()
    assert [await call, await restarted(kernel)] == [True, False]


async def test_a_kernel_that_stays_dead_has_not_restarted(start):
    assert not await restarted(await start(), "crash(1)")


@pytest.mark.parametrize("ending", ["crash", "restart", "shut_down"])
async def test_the_running_request_and_those_behind_it_get_a_reply_and_an_idle(kernel, ending):
    running, waiting = Peer(kernel), Peer(kernel)
    requests = {running: await running.execute("while not files: pass\ncrash(1)")}
    await until(lambda: kernel.execution_state == "busy")
    requests[waiting] = await waiting.send("complete_request", {"code": "", "cursor_pos": 0})
    if ending == "crash":
        await files.write(kernel, "go", workspace.chunks(io.BytesIO()))
    else:
        await getattr(kernel, ending)()
    for peer, request in requests.items():
        answers = await peer.answers(request)
        states = [message.read(dict)["execution_state"] for message in answers if message.type == "status"]
        assert (reply(answers)["ename"], states) == ("KernelDead", ["busy", "idle"])


async def test_an_old_agent_refuses_a_cells_env_and_still_heeds_a_timeout(start, fake):
    fake.has_old_agent = True
    kernel = await start()
    with pytest.raises(Unsupported, match="restart this kernel to use it"):
        await execute(kernel, "ran = True", env={"KEY": "k"})
    assert (await execute(kernel, "'ran' in globals()")).text == "False"
    assert "was interrupted" in (await execute(kernel, "while True: pass", timeout=0.2)).error.value
