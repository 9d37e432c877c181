"""The tests in this folder run on the fake backend. They are of the host's own logic, and need no VM."""

import asyncio
import dataclasses
import os

import pytest

import fake as fake_backend
from gateways import Gateway
from warmcell._util import aio
from warmcell.image.prepare import prepare
from warmcell.manager import admission


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(autouse=True)
def fake(home, monkeypatch):
    """The backend, with its controls."""
    monkeypatch.setenv("WARMCELL_HOME", str(home))
    monkeypatch.setattr(aio, "RETRY_DELAY", 0.01)
    monkeypatch.setattr(admission, "_CPU_SAMPLE_TIME", 0.01)
    backend = fake_backend.install(monkeypatch.setattr)
    yield backend
    assert not backend.machines, "a machine is left"


@pytest.fixture(autouse=True)
def _no_vm_is_left():
    """There are none to look for."""


@pytest.fixture
def settings(user_settings, home):
    return dataclasses.replace(user_settings, home=home)


@pytest.fixture
def template(fake, settings):
    return asyncio.run(prepare(settings))


@pytest.fixture(scope="session")
def serve(home):
    """Starts a gateway in a process of its own. `constants` are set there, by module:NAME."""

    def start(folder, *flags, constants=None, wrapper=(), **options):
        changes = [f"{name}={value}" for name, value in (constants or {}).items()]
        launch = {"env": os.environ | {"WARMCELL_HOME": str(home)}}
        program = [*wrapper, *fake_backend.WARMCELL, *changes]
        return Gateway(folder, *flags, program=program, launch=launch, **options)

    return start


@pytest.fixture(scope="module")
def gateway(serve, tmp_path_factory):
    with serve(tmp_path_factory.mktemp("gateway")) as running:
        yield running
