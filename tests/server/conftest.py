import pytest

from gateways import Gateway


@pytest.fixture(scope="module")
def gateway(template, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway")) as running:
        yield running
