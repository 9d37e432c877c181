"""A call's timeout, callers that stop listening, and requests that ipykernel drops."""

import asyncio
import errno
import os

import pytest

from helpers import Peer, printed, reply, run, until, value
from warmcell.kernel import dispatch, relay, subscribers
from warmcell.kernel import execute as module
from warmcell.kernel.execute import execute
from warmcell.protocol.message import Message
from warmcell_guest.shared.wire import Lane

FLOOD = "for _ in range(24): print('x' * 2**20)"
BOUND = 10  # seconds; far past every timeout here, and reached only by a call that waits for something else


async def busy(kernel):
    await until(lambda: kernel.execution_state == "busy")


async def test_concurrent_calls_get_their_own_output(kernel):
    results = await asyncio.gather(*(run(kernel, f"print({n}); open('{n}', 'w').close()") for n in range(5)))
    assert [(result.stdout, result.files) for result in results] == [(f"{n}\n", [f"{n}"]) for n in range(5)]


async def test_a_call_wakes_a_kernel_that_is_frozen_in_the_call_ahead(kernel, fake):
    frozen = asyncio.create_task(run(kernel, "while not fake.steps['wake']: pass\nx = 1"))
    await busy(kernel)
    await kernel.suspend(grace=0)
    assert (await value(kernel, "x"), frozen.done()) == (1, True)


@pytest.mark.parametrize("ahead", ["a notebook's cell", "another call"])
async def test_a_timeout_in_the_queue_withdraws_the_cell_and_interrupts_nobody(kernel, ahead):
    peer = Peer(kernel)
    theirs = asyncio.create_task(run(kernel, "input()") if "call" in ahead else peer.execute("input()"))
    await busy(kernel)
    late = await asyncio.wait_for(execute(kernel, "x = 1", timeout=0.05), BOUND)
    assert (late.status, "the cell was not run" in late.error.value) == ("timeout", True)
    await peer.send("input_reply", {"value": ""}, Lane.STDIN)
    if "call" in ahead:
        await theirs
    else:
        assert (await peer.next("execute_reply")).read(dict)["status"] == "ok"
    assert await value(kernel, "'x' in dir()") is False


@pytest.mark.parametrize("step", ["restore", "changed_files"])
async def test_a_timeout_holds_however_slow_the_way_to_the_cell_is(kernel, fake, step):
    await run(kernel, "x = 1")
    await kernel.suspend()
    fake.hold(step)
    waiting = asyncio.create_task(execute(kernel, "x = 2", timeout=0.05))
    done, _ = await asyncio.wait([waiting], timeout=BOUND)
    fake.release(step)
    assert (bool(done), (await waiting).status, await value(kernel, "x")) == (True, "timeout", 1)


async def test_a_cell_that_is_done_is_reported_though_its_files_cannot_be_listed_in_time(
    kernel, fake, monkeypatch
):
    monkeypatch.setattr(module, "_LISTING_TIMEOUT", 0.01, raising=False)
    result = await asyncio.wait_for(execute(kernel, "fake.hold('changed_files'); 7", timeout=0.5), BOUND)
    assert (result.status, result.text, result.truncated) == ("ok", "7", True)
    fake.release("changed_files")


async def test_a_cell_is_told_when_its_files_have_not_reached_the_hosts_disk(kernel):
    full = f"OSError({errno.ENOSPC}, {os.strerror(errno.ENOSPC)!r})"
    result = await run(kernel, f"files['f'] = b''; fake.fail('changed_files', {full})")
    assert "saved once there is room" in result.stderr


async def test_a_stuck_listener_does_not_turn_a_timeout_into_a_restart(kernel):
    code = "x = 1; print()\nwhile True: pass"
    result = await execute(kernel, code, timeout=0.3, listener=lambda _: asyncio.Event().wait())
    assert ("was interrupted" in result.error.value, await value(kernel, "x")) == (True, 1)


async def test_a_caller_that_stops_listening_is_told_the_truth_and_its_cell_is_interrupted(
    kernel, monkeypatch
):
    monkeypatch.setattr(subscribers, "TIMEOUT", 0.1)
    reading = asyncio.Event()
    asyncio.get_running_loop().call_later(1, reading.set)
    code = f"x = 1\n{FLOOD}\nwhile True: pass"
    result = await execute(kernel, code, listener=lambda _: reading.wait())
    assert (result.status, result.error.name) == ("error", "OutputNotRead")
    assert "so the cell was interrupted" in result.error.value
    assert await value(kernel, "x") == 1


async def test_clients_that_read_nothing_are_dropped_together_and_another_callers_cell_goes_on(
    kernel, monkeypatch
):
    monkeypatch.setattr(subscribers, "BYSTANDER_TIMEOUT", 0.2, raising=False)
    deaf = [Peer(kernel) for _ in range(60)]
    assert (await execute(kernel, FLOOD, timeout=BOUND)).status == "ok"
    assert all("was holding up the kernel" in peer.client.closed for peer in deaf)


async def test_a_client_that_holds_up_an_interrupt_is_dropped_and_the_variables_stay(kernel, monkeypatch):
    monkeypatch.setattr(module, "INTERRUPTS", 2)
    monkeypatch.setattr(module, "_INTERRUPTS_BEFORE_BLAMING_CLIENTS", 1, raising=False)
    behind = Peer(kernel)
    result = await execute(kernel, f"x = 1\n{FLOOD}", timeout=0.3)
    assert ("was interrupted" in result.error.value, bool(behind.client.closed)) == (True, True)
    assert await value(kernel, "x") == 1


@pytest.mark.parametrize("fault", ["no such subshell", "no code", "no such request"])
async def test_a_request_that_ipykernel_drops_gets_an_error_and_holds_up_nobody(kernel, monkeypatch, fault):
    monkeypatch.setattr(relay, "PROBE_AFTER", 0.05)
    peer = Peer(kernel)
    kind = "dance_request" if fault == "no such request" else "execute_request"
    request = Message.new(Lane.SHELL, kind, {} if fault == "no code" else {"code": "1"}, session="test")
    if fault == "no such subshell":
        request.header = request.header.replace(b"{", b'{"subshell_id": "none",', 1)
    await dispatch.send(kernel, peer.client, request)
    answers = await asyncio.wait_for(peer.answers(request), BOUND)
    assert reply(answers)["ename"] == "RequestDropped"
    assert [message.type for message in answers].count("status") == 2
    await until(lambda: not kernel.process.activity.pending)


async def test_a_request_that_only_waits_is_not_taken_for_dropped(kernel, monkeypatch):
    monkeypatch.setattr(relay, "PROBE_AFTER", 0.01)
    peer, machine = Peer(kernel), kernel.process.machine
    machine.disk_error = "held still"
    request = await peer.execute("print(1)")
    await until(lambda: len(kernel.process.activity.pending) == 2)  # the probe has been sent
    machine.fill_disk(None)
    answers = await peer.answers(request)
    assert (reply(answers)["status"], printed(answers).endswith("1\n")) == ("ok", True)
