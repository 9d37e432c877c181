"""The tests in this folder run a real JupyterHub, which they install, in front of a real gateway."""

import pytest
from hubs import Hub, install

from gateways import Gateway


@pytest.fixture(scope="session")
def _hub(tmp_path_factory):
    install()
    return Hub(tmp_path_factory.mktemp("hub"))


@pytest.fixture(scope="session")
def gateway(_hub, template, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), "--hub-url", _hub.api_url) as running:
        yield running


@pytest.fixture(scope="session")
def hub(_hub, gateway):
    with _hub.running(gateway.url):
        yield _hub


@pytest.fixture(scope="session")
def servers(hub):
    """Ada's and Bob's."""
    return hub.spawn("ada", "bob")
