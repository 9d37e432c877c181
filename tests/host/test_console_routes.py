"""What the console needs of a gateway. Any client may use it."""

import urllib.parse

import pytest
from websockets.exceptions import InvalidStatus

from gateways import V1, connect
from helpers import wait_for


@pytest.fixture
def kernel(gateway):
    with gateway.kernel() as path:
        yield path


def test_a_token_may_be_a_subprotocol_and_is_not_sent_back(gateway, kernel):
    def dial(token):
        offers = [V1, f"v1.token.websocket.jupyter.org.{urllib.parse.quote(token, safe='')}"]
        return connect(f"{gateway.url.replace('http', 'ws', 1)}{kernel}/channels", subprotocols=offers)

    with dial(gateway.token) as websocket:
        assert websocket.subprotocol == V1
    with pytest.raises(InvalidStatus, match="401"):
        dial("wrong")


def test_a_client_that_names_its_last_message_gets_the_rest_again(gateway, kernel):
    with gateway.channels(kernel, session="page&after=") as channels:
        request = channels.execute("for n in range(5): print(n, flush=True)")
        last = channels.next("stream", text="1\n")["header"]["msg_id"]
        assert channels.printed(request) == "2\n3\n4\n"
    wait_for(lambda: gateway.http.get(kernel).json()["connections"] == 0)
    with gateway.channels(kernel, session=f"page&after={last}") as channels:
        assert channels.printed(request) == "2\n3\n4\n"


def test_a_glance_neither_wakes_a_kernel_nor_counts_as_a_use(gateway, kernel):
    gateway.http.put(f"{kernel}/files/a.txt", content=b"abc").raise_for_status()
    used = gateway.http.get(kernel).json()["last_activity"]
    [entry] = gateway.http.get(f"{kernel}/glance?path=").json()
    assert (entry["name"], entry["size"]) == ("a.txt", 3)
    assert gateway.http.get(kernel).json()["last_activity"] == used
    assert gateway.http.get(f"{kernel}/glance?path=/etc").status_code == 400
    gateway.http.post(f"{kernel}/suspend").raise_for_status()
    assert gateway.http.get(f"{kernel}/glance?path=").json() is None
    assert gateway.state(kernel) == "suspended"


def test_a_caller_is_told_who_they_are_and_an_admin_what_each_owner_uses(gateway):
    grace = gateway.owner("grace")
    caller = grace.http.get("/api/caller").json()
    assert (caller["owner"], caller["admin"], caller["kernel"]) == ("grace", False, None)
    with grace.kernel(), grace.kernel() as asleep:
        grace.http.post(f"{asleep}/suspend").raise_for_status()
        usage = gateway.http.get("/api/usage").json()
    use = usage["owners"]["grace"]
    assert (use["kernels"], use["running"]) == (2, 1)
    assert use["memory_mib"] == caller["sizes"]["warmcell"][0]["memory_mib"]
    assert usage["total"]["kernels"] == sum(one["kernels"] for one in usage["owners"].values())


def test_pages_may_begin_with_the_newest(gateway):
    linus = gateway.owner("linus")
    with linus.kernel(alias="a"), linus.kernel(alias="b"), linus.kernel(alias="c"):
        first = linus.http.get("/api/kernels?limit=2&newest_first=true")
        second = linus.http.get(first.links["next"]["url"])
        assert [model["warmcell"]["alias"] for model in first.json() + second.json()] == ["c", "b", "a"]
