"""Resumes, rollbacks and restarts that fail, agents that are slow, and a host that runs short."""

import asyncio
import errno
import gc
import io
import os
import tracemalloc

import pytest

from fleet.test_model import agree_with_the_model
from helpers import Peer, create, printed, reply, run, until, value
from warmcell import workspace
from warmcell.errors import HostError, IntegrityError, KernelDead, LinkError, MachineError, Unavailable
from warmcell.fleet import checkpoints
from warmcell.fleet.view import kernel_model
from warmcell.kernel import files
from warmcell.kernel.execute import execute
from warmcell.kernel.lifecycle import State
from warmcell.machine import link
from warmcell.models import NewFork
from warmcell_guest.wire import MIB


def shortage(number=errno.EMFILE):
    return OSError(number, os.strerror(number))


@pytest.fixture
async def fleet(open_fleet):
    async with open_fleet() as opened:
        yield opened


@pytest.fixture
async def member(fleet):
    member = await create(fleet)
    await run(member.kernel, "x = 1; files['f'] = b'1'")
    return member


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(link, "PATIENCE", 0.2)


@pytest.mark.parametrize("seed", range(8))
async def test_the_fleet_agrees_with_the_model(open_fleet, fake, seed):
    await agree_with_the_model(open_fleet, seed, lambda: len(fake.machines), delays=[0, 0.001, 0.01])


async def test_a_stopped_kernel_refuses_everything(kernel):
    await kernel.stop()
    await kernel.stop()
    for action in (
        kernel.suspend,
        kernel.resume,
        kernel.restart,
        kernel.signal,
        lambda: execute(kernel, "1"),
    ):
        with pytest.raises(KernelDead, match="it was stopped"):
            await action()


@pytest.mark.parametrize("step", ["restore", "proceed", "open_link", "wake"])
async def test_a_resume_that_fails_keeps_the_snapshot(fleet, member, fake, impatient, step):
    await member.kernel.suspend()
    fake.hold(step) if step == "wake" else fake.fail(step, MachineError("out of memory"))
    with pytest.raises(MachineError):
        await member.kernel.resume()
    assert (member.kernel.state, fleet.room.occupants, fake.machines) == (State.SUSPENDED, {}, set())
    fake.release(step)
    assert await value(member.kernel, "x") == 1


async def test_a_resume_that_fails_after_the_guest_wrote_says_that_memory_is_lost(member, fake):
    await Peer(member.kernel).execute(
        "while 'wake' not in fake._held: pass\nfiles['f'] = b'2'; fsync(); input()"
    )
    await until(lambda: member.kernel.execution_state == "busy")
    await member.kernel.suspend(grace=0)
    fake.hold("wake")
    resuming = asyncio.create_task(member.kernel.resume())
    await until(lambda: fake.machines and member.kernel.life.machine.agent.files["f"] == b"2")
    await until(lambda: member.kernel.life.machine.agent.python._wants_input)
    member.kernel.life.link.close("the VM closed its link")
    with pytest.raises(KernelDead):
        await resuming
    fake.release("wake")
    after = await run(member.kernel, "'x' in dir(), files['f']")
    assert (after.text, "memory was lost" in after.stderr) == ("(False, b'2')", True)


@pytest.mark.parametrize("asleep", [False, True])
@pytest.mark.parametrize("victim", ["snapshot-*", "disk"])
async def test_a_rollback_to_a_damaged_checkpoint_is_refused(member, victim, asleep):
    checkpoint = await checkpoints.create(member, "one")
    await run(member.kernel, "x = 2; files['f'] = b'2'")
    if asleep:
        await member.kernel.suspend()
    [path] = (member.kernel.folder / checkpoint.folder).glob(victim)
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(IntegrityError, match="cut short"):
        await checkpoints.roll_back(member, "one")
    assert await value(member.kernel, "x, files['f']") == (2, b"2")


async def test_a_message_on_its_way_to_the_guest_outlives_a_stop_and_reaches_a_fork(open_fleet):
    async with open_fleet() as fleet:
        parent = await create(fleet)
        peer = Peer(parent.kernel)
        await peer.execute("runs = []\nwhile 'go' not in files: pass")
        for number in range(3):  # the first fills the guest's window, so the others wait with us
            await peer.send("execute_request", {"code": f"runs += [{number}]"}, buffers=[bytes(3 * MIB)])
        await parent.kernel.suspend(grace=0)
        await fleet.fork(parent, NewFork())
    async with open_fleet() as fleet:
        for member in fleet.members.values():
            await files.write(member.kernel, "go", workspace.chunks(io.BytesIO()))
        assert [await value(member.kernel, "runs") for member in fleet.members.values()] == [[0, 1, 2]] * 2


async def test_a_crash_during_a_shortage_is_an_error_and_then_a_recovery(fleet, member, fake):
    fake.fail("restore", *(shortage() for _ in range(1000)))
    assert (await execute(member.kernel, "crash(1)")).status == "died"
    async with asyncio.timeout(10):
        with pytest.raises(KernelDead, match="Too many open files"):
            await execute(member.kernel, "1")
    assert (fleet.room.occupants, member.expiry < float("inf")) == ({}, True)
    await until(lambda: fake.steps["restore"] > 7)  # more tries than a kernel that crashes is given
    fake._failures.clear()
    await until(lambda: member.kernel.state is State.RUNNING)
    assert await value(member.kernel, "files") == {"f": b"1"}


async def test_a_resume_during_a_shortage_gives_its_place_back(fleet, member, fake):
    await member.kernel.suspend()
    expiry = member.expiry
    fake.fail("restore", shortage())
    with pytest.raises(HostError, match="raise the limit on open files"):
        await member.kernel.resume()
    assert (fleet.room.occupants, member.expiry) == ({}, expiry)
    assert await value(member.kernel, "x") == 1


@pytest.mark.parametrize("error", [shortage(), ZeroDivisionError()])
async def test_the_pool_fills_again_whatever_went_wrong(open_fleet, fake, error):
    fake.fail("restore", error)
    async with open_fleet(pool=1) as fleet, asyncio.timeout(10):
        await until(lambda: len(fleet.pool))


async def test_an_idle_suspend_that_fails_is_tried_again(fleet, fake):
    fake.fail("snapshot", ZeroDivisionError(), shortage())
    member = await create(fleet, idle_suspend=0.01)
    async with asyncio.timeout(10):
        await until(lambda: member.kernel.state is State.SUSPENDED)


async def test_a_call_that_is_cancelled_does_not_keep_its_answer(member, fake):
    kernel = member.kernel
    await run(kernel, f"files['big'] = bytes({MIB})")
    downloads = [files.Download(kernel, "big") for _ in range(8)]
    for download in downloads:
        await download.open()
    fake.hold("read_file")
    tracemalloc.start()
    for download in downloads:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(download.chunks()), 0.01)
    fake.release("read_file")
    assert await value(kernel, "x") == 1  # and its late answers did not count as unasked-for
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 4 * MIB


@pytest.mark.parametrize("is_old", [False, True])
async def test_a_slow_agent_is_waited_for(member, fake, impatient, is_old):
    """A new agent answers pings meanwhile. An old one cannot, but its VM is seen to be computing."""
    kernel, before = member.kernel, fake.steps["flush"]
    fake.has_old_agent = kernel.life.machine.is_computing = is_old
    fake.hold("flush")
    suspending = asyncio.create_task(kernel.suspend())
    await until(lambda: fake.steps["flush"] > before)
    await asyncio.wait([suspending], timeout=3 * link.PATIENCE)
    fake.release("flush")
    await suspending
    assert await value(kernel, "x") == 1


async def test_a_call_that_takes_too_long_fails_and_the_kernel_lives(member, fake, impatient, monkeypatch):
    monkeypatch.setattr(link, "MAX_WAIT", 0.2)
    fake.hold("flush")
    with pytest.raises(Unavailable, match="still at work on flush"):
        await member.kernel.suspend()
    fake.release("flush")
    await member.kernel.suspend()
    assert await value(member.kernel, "x") == 1


async def test_a_guest_that_neither_answers_nor_computes_has_hung(kernel, fake, impatient):
    fake.has_old_agent = True
    fake.hold("flush")
    with pytest.raises((KernelDead, LinkError), match="the guest stalled"):
        await kernel.suspend()
    assert kernel.state is State.DEAD


async def test_a_slow_call_holds_up_no_message_and_no_idle_suspend_cuts_it_short(member, fake):
    fake.hold("remove_file")
    removing = asyncio.create_task(files.remove(member.kernel, "f"))
    await until(lambda: fake.steps["remove_file"])
    async with asyncio.timeout(10):
        peer = Peer(member.kernel)
        assert printed(await peer.answers(await peer.execute("print(x)"))) == "1\n"
        await member.kernel.signal()
        assert not await member.kernel.suspend_if_idle(0)
    fake.release("remove_file")
    await removing


async def test_an_old_agents_upload_is_synced_before_it_is_acknowledged(kernel, fake):
    fake.has_old_agent = True
    await files.write(kernel, "up", workspace.chunks(io.BytesIO(b"whole")))
    kernel.life.link.close("the VM was killed")
    await until(lambda: kernel.state is State.DEAD)
    await kernel.restart()
    assert await value(kernel, "files") == {"up": b"whole"}


async def test_a_kernel_that_waits_for_room_says_so_refuses_to_lose_its_files_and_goes_on(
    member, fake, impatient
):
    kernel, peer = member.kernel, Peer(member.kernel)
    machine, request = kernel.life.machine, await peer.execute("while 'go' not in files: pass")
    await until(lambda: kernel.execution_state == "busy")
    machine.fill_disk()
    assert "waiting for the host's disk (No space left" in (await peer.next("stream")).read(dict)["text"]
    assert "No space left" in kernel_model(member).warmcell.waiting_for
    for action in (kernel.suspend, kernel.restart, lambda: checkpoints.create(member, "one")):
        with pytest.raises(Unavailable, match="free some space"):
            await action()
    asking = asyncio.create_task(kernel.cpu_seconds())
    late = await execute(kernel, "1", timeout=3 * link.PATIENCE)
    assert (late.status, "waiting for the host's disk" in late.error.value) == ("timeout", True)
    machine.fill_disk(None)
    await files.write(kernel, "go", workspace.chunks(io.BytesIO()))
    assert (reply(await peer.answers(request))["status"], await asking) == ("ok", 0)
    await until(lambda: fake.steps["wake"])  # its clock stood still meanwhile


async def test_a_restart_is_refused_if_the_files_cannot_be_saved(member, fake):
    fake.fail("flush", shortage(errno.ENOSPC))
    with pytest.raises(HostError, match="No space left"):
        await member.kernel.restart()
    assert await value(member.kernel, "x") == 1


async def test_a_stop_that_cannot_suspend_a_kernel_fails_and_spares_the_others(open_fleet):
    with pytest.raises(HostError, match="1 of 2 kernels could not be suspended"):  # noqa: PT012
        async with open_fleet() as fleet:
            stuck, other = await create(fleet), await create(fleet)
            await run(other.kernel, "x = 2")
            stuck.kernel.life.machine.fill_disk()
    async with open_fleet() as fleet:
        assert [member.kernel.memory_lost for member in fleet.members.values()] == [True, False]
