import asyncio
import contextlib
import dataclasses
import functools
import math
import os

import hypothesis
import pytest

from helpers import vmms, wait_for
from warmcell.image.prepare import prepare
from warmcell.kernel.kernel import Kernel
from warmcell.kernel.supervisor import Supervisor
from warmcell.manager import pool
from warmcell.manager.durable_host import open_host
from warmcell.manager.housekeeping import Housekeeping
from warmcell.settings import Settings

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# These folders run in environments of their own.
LABS = {"lab": "LAB_EXPECTS", "kubernetes": "LAB_KUBERNETES"}
collect_ignore = ["e2b_clients", *(folder for folder, sign in LABS.items() if sign not in os.environ)]


def pytest_addoption(parser):
    parser.addoption("--every-fault", action="store_true", help="inject each kind of fault at each step")


@pytest.fixture(scope="session", autouse=True)
def _own_jupyter_folders(tmp_path_factory):
    """Keep the developer's kernelspecs and configuration out of the tests, and the tests out of them."""
    for name in ("JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        os.environ[name] = str(tmp_path_factory.mktemp(name.lower()))
    config = tmp_path_factory.mktemp("config") / "config.toml"
    config.touch()
    os.environ["WARMCELL_CONFIG"] = str(config)
    os.environ["WARMCELL_POOL"] = "0"  # tests count VMs. Those of spares ask for them


@pytest.fixture(scope="session", autouse=True)
def _no_pins_are_left(user_settings, tmp_path_factory):
    """Or `prune` would keep old templates for ever, for state folders that are gone."""
    yield
    for path in user_settings.home.glob("pins/*"):
        with contextlib.suppress(FileNotFoundError):  # another worker's gateway may be stopping
            if bytes(tmp_path_factory.getbasetemp()) + b"/" in path.read_bytes():
                path.unlink()


@pytest.fixture(scope="session", autouse=True)
def _away_from_the_checkout(tmp_path_factory):
    """A provisioner shares its folder, and writes into it."""
    with contextlib.chdir(tmp_path_factory.mktemp("cwd")):
        yield


@pytest.fixture(autouse=True)
def _no_vm_is_left():
    before = set(vmms())
    yield
    wait_for(lambda: set(vmms()) <= before)


@pytest.fixture(scope="session")
def user_settings(_own_jupyter_folders):
    return Settings.load()


@pytest.fixture(scope="session")
def settings(user_settings):
    return user_settings


@pytest.fixture(scope="session")
def template(settings):
    return asyncio.run(prepare(settings))


@pytest.fixture
async def start(template):
    """Starts kernels, and stops them after the test."""

    def start(idle_suspend=0, **options):
        supervisor = Supervisor()
        kernel = Kernel(template, **{"supervisor": supervisor, **options})
        supervisor.on_move = functools.partial(Housekeeping(kernel).follow, idle_suspend=idle_suspend)
        return stack.enter_async_context(kernel)

    async with contextlib.AsyncExitStack() as stack:
        yield start


@pytest.fixture
async def kernel(start):
    return await start()


@pytest.fixture
def open_manager(template, settings, tmp_path, monkeypatch):
    """Each host finds the kernels of the one before. Its spares do not leave the pool to warm up."""
    monkeypatch.setattr(pool, "_QUIET_PERIOD", math.inf)
    return lambda **changes: open_host(tmp_path / "state", dataclasses.replace(settings, **changes))


@pytest.fixture(scope="module")
def gateway(template, tmp_path_factory):
    from gateways import Gateway  # its clients are not installed in the lab

    with Gateway(tmp_path_factory.mktemp("gateway")) as running:
        yield running


@pytest.fixture(params=["embedded", "gateway"])
def where(request, template):
    """A Sandbox's arguments. Each test that uses this runs both ways."""
    if request.param == "embedded":
        return {}
    gateway = request.getfixturevalue("gateway")
    return {"url": gateway.url, "token": gateway.token}
