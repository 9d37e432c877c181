"""When a kernel goes to sleep, and what wakes it."""

import asyncio

import pytest

from helpers import Peer, printed, reply, run, until, value
from warmcell.kernel import dispatch
from warmcell.kernel.lifecycle import State
from warmcell.protocol.message import Message
from warmcell_guest.shared.wire import Lane

IDLE = 0.5


async def asleep(kernel):
    await until(lambda: kernel.state is State.SUSPENDED)


async def stays_awake(kernel, start):
    """While, one after the other, two kernels with nothing to do go to sleep."""
    for _ in range(2):
        await asleep(await start(idle_suspend=IDLE))
    return kernel.state is State.RUNNING


async def test_an_idle_kernel_sleeps_and_the_next_cell_wakes_it(start):
    kernel = await start(idle_suspend=IDLE)
    await run(kernel, "x = 41")
    for _ in range(2):
        await asleep(kernel)
        assert (kernel.process.machine, kernel.execution_state) == (None, "idle")
        assert await value(kernel, "x + 1") == 42


@pytest.mark.parametrize("code", ["import time; time.sleep(1000)", "input()"])
async def test_a_cell_that_only_waits_is_not_idle(start, code):
    kernel = await start(idle_suspend=IDLE)
    await Peer(kernel).execute(code, allow_stdin=True)
    assert await stays_awake(kernel, start)
    await kernel.signal()
    await asleep(kernel)


@pytest.mark.parametrize(
    ("begin", "end"),
    [
        (
            "import threading; go = 1\ndef spin():\n while go: pass\nthreading.Thread(target=spin).start()",
            "go = False",
        ),
        ("import subprocess; job = subprocess.Popen(['sh', '-c', 'while :; do :; done'])", "job.kill()"),
    ],
    ids=["thread", "subprocess"],
)
async def test_work_in_the_background_is_not_idle(start, begin, end):
    kernel = await start(idle_suspend=IDLE)
    await run(kernel, begin)
    assert await stays_awake(kernel, start)
    await run(kernel, end)
    await asleep(kernel)


async def test_polls_neither_keep_a_kernel_awake_nor_wake_it(start):
    kernel = await start(idle_suspend=2)
    peer = Peer(kernel)
    comm = await value(kernel, "import comm\nkept = comm.create_comm(target_name='t')\nkept.comm_id")

    async def poll():
        answers = {}
        for kind, lane in (
            ("kernel_info", Lane.SHELL),
            ("kernel_info", Lane.CONTROL),
            ("comm_info", Lane.SHELL),
        ):
            messages = await peer.answers(await peer.send(f"{kind}_request", lane=lane))
            assert [message.type for message in messages].count("status") == 2
            answers[kind] = reply(messages)
        return answers

    awake = await poll()
    async with asyncio.timeout(120):
        while kernel.state is State.RUNNING:
            await poll()
            await asyncio.sleep(0.7)
    assert await poll() == awake
    assert awake["comm_info"]["comms"] == {comm: {"target_name": "t"}}
    assert awake["kernel_info"]["language_info"]["name"] == "python"
    await kernel.signal()
    assert kernel.state is State.SUSPENDED


async def test_a_shutdown_does_not_wake_it(kernel, monkeypatch):
    peer = Peer(kernel)
    await kernel.suspend()
    monkeypatch.setattr(kernel.process, "resume", pytest.fail)
    answers = await peer.answers(await peer.send("shutdown_request", {"restart": False}, Lane.CONTROL))
    assert reply(answers) == {"status": "ok", "restart": False}
    assert (kernel.state, kernel.exit_code) == (State.DEAD, 0)


@pytest.mark.parametrize("version", [b'"5.3", "subshell_id": "none"', b'"five"', b'"5.3"'])
async def test_a_request_that_ipykernel_drops_gets_an_error_and_does_not_keep_it_awake(start, version):
    """For a subshell that there is not; with a header that cannot be read; and only with no code."""
    kernel = await start(idle_suspend=IDLE)
    peer = Peer(kernel)
    request = Message.new(Lane.SHELL, "execute_request", {}, session="test")
    request.header = request.header.replace(b'"5.3"', version)
    await dispatch.send(kernel, peer.client, request)
    assert reply(await peer.answers(request))["status"] == "error"
    await asleep(kernel)
    assert printed(await peer.answers(await peer.execute("print(2)"))) == "2\n"
