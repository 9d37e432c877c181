import pytest

from warmcell import Sandbox


@pytest.fixture(params=["embedded", "gateway"])
def where(request, template):
    """A Sandbox's arguments. Each test that uses this runs both ways."""
    if request.param == "embedded":
        return {}
    gateway = request.getfixturevalue("gateway")
    return {"url": gateway.url, "token": gateway.token}


@pytest.fixture
def box(where):
    with Sandbox(**where) as opened:
        yield opened
