"""The lab's parts are started as tests need them. They all end with its namespaces."""

import contextlib
import os
import secrets

import control_plane
import network
import node
import pytest
import stores
from programs import run
from release import eventually, is_ready, listed

from helpers import WARMCELL


@pytest.fixture(scope="session")
def api_server():
    assert "LAB_KUBERNETES" in os.environ, "run these with `scripts/test kubernetes`"
    control_plane.start_all()


@pytest.fixture(scope="session")
def nodes(api_server):
    """By name."""
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(node.running(number)) for number in network.NODES]

        def are_ready():
            for one in started:
                one.check_alive()
            return sum(map(is_ready, listed("nodes"))) == len(started)

        eventually(are_ready)
        yield {one.name: one for one in started}


@pytest.fixture(scope="session")
def variables(nodes):
    """The Secret's. Templates are published from the host's home, as no Pod can reach a mirror."""
    variables = stores.start_all() | {
        "WARMCELL_TOKEN": secrets.token_hex(24),
        "WARMCELL_HOST_KEY": run(*WARMCELL, "cluster", "key").strip(),
    }
    run(*WARMCELL, "cluster", "publish", env=os.environ | variables)
    return variables
