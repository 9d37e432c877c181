"""Who keeps spares with no flags, and for how long."""

import asyncio
import os
import subprocess

import pytest
from click.testing import CliRunner
from jupyter_client.manager import KernelManager
from traitlets.config import LoggingConfigurable

import fake as fake_backend
from helpers import DEADLINE, create, until, wait_for
from warmcell import Sandbox
from warmcell._util import portal
from warmcell.cli import main
from warmcell.manager import pool
from warmcell.service.local import embedded
from warmcell.settings import Settings


@pytest.fixture(autouse=True)
def _no_flags(fake, monkeypatch):
    monkeypatch.delenv("WARMCELL_POOL")
    monkeypatch.setattr(pool, "_HEAD_START", 0)
    yield
    portal.wait(embedded._close_unused(but=None))


def host():
    """The one that this process used last."""
    return next(reversed(embedded._hosts().values()))[0]


def test_a_gateway_does(serve, tmp_path):
    with serve(tmp_path) as gateway:
        wait_for(lambda: gateway.metric("warmcell_pool_spares") == Settings().pool > 0)
        gateway.create()
        assert gateway.metric("warmcell_pool_hits_total") == 1


def test_a_program_does_once_it_has_started_a_kernel_and_they_are_like_its_last(fake):
    for memory_mib in (512, 1024, 512):
        Sandbox(memory_mib=memory_mib).close()
        wait_for(lambda: len(host().pool) == Settings().pool)
        wait_for(
            lambda size=memory_mib: size in [one.hardware.size.memory_mib for one in list(fake.machines)]
        )
        spares = {one.record.id for one in list(host().pool._spares)}
        with Sandbox(memory_mib=memory_mib) as box:
            assert box.id in spares


def test_they_go_after_a_quiet_spell_and_come_back_with_the_next_kernel(fake):
    for _ in range(2):
        before = fake.steps["restore"]
        Sandbox(pool_idle=1).close()
        wait_for(lambda before=before: fake.steps["restore"] > before + 1 and not fake.machines)


@pytest.mark.parametrize(
    ("given", "stays"), [({"pool"}, True), ({"pool", "pool_idle"}, False), (set(), False)]
)
async def test_a_pool_that_an_operator_has_set_stays(open_manager, given, stays):
    async with open_manager(pool=1, pool_idle=0.001, given=frozenset(given)) as manager:
        await create(manager)
        await asyncio.sleep(0.002)
        await until(lambda: manager.pool._wanted() or len(manager.pool) or not stays)
        assert bool(manager.pool._wanted() or len(manager.pool)) == stays


def test_a_one_shot_command_and_a_pool_of_0_make_none():
    CliRunner().invoke(main, ["run", "-c", "1"], catch_exceptions=False)
    assert not host().pool._wanted()
    with Sandbox(pool=0):
        assert (host().pool._wanted(), len(host().pool)) == (False, 0)


@pytest.mark.parametrize("in_a_server", [False, True])
def test_a_provisioner_does_only_in_a_jupyter_server(tmp_path, in_a_server):
    parent = LoggingConfigurable()
    if in_a_server:
        parent.root_dir = str(tmp_path)
    manager = KernelManager(kernel_name="warmcell", parent=parent)
    manager.start_kernel(cwd=str(tmp_path))
    try:
        assert host().settings.pool == in_a_server * Settings().pool
        wait_for(lambda: len(host().pool) == in_a_server * Settings().pool)
    finally:
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("delay", [0, 0.3, 0.31, 0.32])
def test_a_program_that_ends_while_spares_are_being_made_says_nothing(delay):
    program = f"import fake, time, warmcell; fake.install(); warmcell.run('1'); time.sleep({delay})"
    ended = subprocess.run(
        [fake_backend.WARMCELL[0], "-c", program],
        env=os.environ | {"PYTHONPATH": str(fake_backend.WARMCELL[1].parents[1])},
        capture_output=True,
        timeout=DEADLINE,
    )
    assert (ended.returncode, ended.stderr) == (0, b"")
