"""A kernel's folder holds all that another host needs to take it up."""

import asyncio
import dataclasses
import shutil

import pytest

import fake as fake_backend
from helpers import Peer, create, run, until, value
from warmcell.bundle import manifest
from warmcell.errors import IntegrityError, InvalidInput, Unavailable
from warmcell.image import template
from warmcell.manager import checkpoints
from warmcell.manager.durable_host import Bundle, open_host
from warmcell.storage import pins
from warmcell_guest.shared.wire import MIB


@pytest.fixture
async def hosts(template, settings, tmp_path):
    async with open_host(tmp_path / "a", settings) as first, open_host(tmp_path / "b", settings) as second:
        yield first, second


async def test_one_kernel_moves_to_another_host_and_back(hosts):
    first, second = hosts
    leaving, staying = await create(first, env={"KEY": "secret-value"}), await create(first)
    await run(leaving.kernel, "x = 1")
    await checkpoints.create(leaving, "one")
    await run(leaving.kernel, "x = 2; files['f'] = b'kept'")

    bundle = await first.release(leaving)
    assert list(first.kernels.values()) == [staying]
    assert b"secret-value" not in (bundle.folder / "manifest.json").read_bytes()
    with pytest.raises(Unavailable):
        await leaving.kernel.resume()

    moved = await second.adopt(bundle)
    assert await value(moved.kernel, "x, files['f'], env['KEY']") == (2, b"kept", "secret-value")
    again = await second.release(moved)
    back = await first.adopt(again)
    await checkpoints.roll_back(back, "one")
    assert (await value(back.kernel, "x"), back.record.owner) == (1, "ada")
    assert back.record.generation > again.generation > bundle.generation


async def test_a_copy_that_is_stale_partial_or_already_here_is_refused_and_left(hosts, tmp_path):
    first, second = hosts
    bundle = await first.release(await create(first))
    stale = shutil.copytree(bundle.folder, tmp_path / "stale" / bundle.folder.name)
    latest = await second.release(await second.adopt(bundle))
    with pytest.raises(IntegrityError, match="adopt the copy that was released last"):
        await first.adopt(Bundle(stale, latest.generation))
    ignore = shutil.ignore_patterns("snapshot*")
    partial = shutil.copytree(latest.folder, tmp_path / "partial" / stale.name, ignore=ignore)
    with pytest.raises(IntegrityError, match="lacks its snapshot"):
        await first.adopt(Bundle(partial, latest.generation))
    await first.adopt(latest)
    with pytest.raises(InvalidInput, match="already has"):
        await first.adopt(Bundle(stale, 0))
    assert (stale / "manifest.json").exists()


async def test_a_host_with_another_host_key_refuses_it(hosts, settings, tmp_path):
    bundle = await hosts[0].release(await create(hosts[0]))
    async with open_host(tmp_path / "c", dataclasses.replace(settings, home=tmp_path / "home")) as stranger:
        with pytest.raises(IntegrityError, match="another host key"):
            await stranger.adopt(bundle)
    await hosts[1].adopt(bundle)


async def test_a_message_that_had_not_crossed_the_link_runs_on_the_next_host(hosts):
    first, second = hosts
    managed = await create(first)
    peer = Peer(managed.kernel)
    await peer.execute("while 'go' not in files: pass")
    await until(lambda: managed.kernel.execution_state == "busy")
    await peer.execute(f"ran = 1  # {'x' * 5 * MIB}")
    await peer.execute("ran += 1")
    await managed.kernel.suspend(grace=0)
    moved = await second.adopt(await first.release(managed))
    await moved.kernel.resume()
    moved.kernel.process.machine.agent.files["go"] = b""
    assert await value(moved.kernel, "ran") == 2


async def test_a_kernel_whose_template_has_gone_restarts_in_its_own_size(open_manager, settings):
    async with open_manager(memory_mib=777, given=frozenset({"memory_mib"})) as host:
        managed = await create(host)
        await run(managed.kernel, "files['f'] = b'kept'")
    shutil.rmtree(settings.home / "templates" / managed.record.template)
    async with open_manager() as host:
        kernel = host.kernels[managed.record.id].kernel
        await kernel.restart()
        assert (kernel.template.size.memory_mib, await value(kernel, "files")) == (777, {"f": b"kept"})


async def test_a_restart_takes_a_newer_template_and_a_checkpoint_keeps_its_own(
    open_manager, settings, monkeypatch
):
    async with open_manager() as host:
        managed = await create(host)
        await run(managed.kernel, "x = 1; files['f'] = b'kept'")
        await checkpoints.create(managed, "old")
        id, old = managed.record.id, managed.kernel.template
    monkeypatch.setitem(fake_backend.KERNEL_INFO, "banner", "a later release")
    async with open_manager() as host:
        await host.restart(host.kernels[id])
        new = host.kernels[id].kernel.template
        assert manifest.read(host.kernels[id].kernel.folder).template == new.id != old.id
    assert {*old.paths, *new.paths} <= pins.pinned(settings.home, host._store.folder)
    async with open_manager() as host:
        assert await value(host.kernels[id].kernel, "files") == {"f": b"kept"}
        await checkpoints.roll_back(host.kernels[id], "old")
    async with open_manager() as host:
        assert (await value(host.kernels[id].kernel, "x"), host.kernels[id].kernel.template.id) == (1, old.id)


async def test_a_restart_does_not_wait_for_a_build(open_manager, monkeypatch):
    obtain, may_end, built = template.obtain, asyncio.Event(), []

    async def build_once(recipe, image, choice, size, progress):
        if not built:
            progress("Booting the image")
            await may_end.wait()
        built.append(await obtain(recipe, image, choice, size, progress))
        return built[-1]

    async with open_manager() as host:
        managed = await create(host)
        old = managed.kernel.template.id
        monkeypatch.setitem(fake_backend.KERNEL_INFO, "banner", "a later release")
        monkeypatch.setattr(template, "obtain", build_once)
        await host.restart(managed)
        assert managed.kernel.template.id == old
        may_end.set()
        await until(lambda: built)
        await host.restart(managed)
        assert managed.kernel.template.id == built[0].id != old


async def test_a_suspend_that_a_release_had_to_wait_for_is_not_undone_by_the_next_host(hosts, fake):
    managed = await create(hosts[0])
    flushes = fake.steps["flush"]
    fake.hold("flush")
    suspending = asyncio.create_task(managed.kernel.suspend())
    await until(lambda: fake.steps["flush"] > flushes)
    releasing = asyncio.create_task(managed.release())
    await asyncio.sleep(0)  # it now waits for its turn
    fake.release("flush")
    await asyncio.gather(suspending, releasing)
    assert not manifest.read(managed.kernel.folder).interrupted
