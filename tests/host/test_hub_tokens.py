"""JupyterHub's tokens, against a stub of the Hub. tests/hub has a real one."""

import asyncio
import contextlib
import http.server
import json
import logging
import threading
import types

import pytest
from websockets.exceptions import ConnectionClosed

from gateways import Server, begin_request
from helpers import DEADLINE, until, wait_for
from listeners import Web, _Listener
from warmcell.errors import Forbidden, Unavailable
from warmcell.server import hub as module
from warmcell.server.hub import Hub

ACCESS = "access:services!service=warmcell"


class Stub(_Listener):
    """`asked` has the secret of each question. Answers wait for `release` if their secret is in `held`."""

    def __init__(self):
        super().__init__(_Answer)
        self.url = f"http://{self.address}/hub/api"
        self.models, self.asked, self.cookies = {}, [], []
        self.held, self.release = set(), threading.Event()
        self.fault = None  # a status and a body, in the place of every answer
        self.location = "/"

    def grant(self, name, secret=None, **changes):
        secret = secret or f"secret-{len(self.models)}"
        self.models[secret] = {"kind": "user", "name": name, "scopes": [ACCESS], "token_id": "a1", **changes}
        return secret


class _Answer(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        stub, secret = self.server, self.headers["Authorization"].removeprefix("token ")
        stub.asked.append(secret)
        stub.cookies += self.headers.get_all("Cookie", [])
        model = stub.models.get(secret)
        if secret in stub.held:
            stub.release.wait(DEADLINE)
        status, body = stub.fault or (200 if model else 403, json.dumps(model).encode())
        if status is None:
            self.wfile.write(f"nonsense {secret}\r\n\r\n".encode())
            return
        self.send_response(status if self.path == "/hub/api/user" else 404)
        self.send_header("Set-Cookie", "login=1; Path=/")
        self.send_header("Location", stub.location)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def stub():
    with Stub() as running:
        yield running
        running.release.set()


@pytest.fixture
def clock(monkeypatch):
    """The module's, which moves only when a test adds to `now`."""
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(module, "time", clock)
    return clock


@contextlib.asynccontextmanager
async def opened(url):
    hub = Hub(url, "warmcell")
    try:
        yield hub
    finally:
        await hub.close()


@pytest.fixture
async def hub(stub, clock):
    async with opened(f"{stub.url}/") as hub:
        yield hub


async def settled(hub, token):
    """What `holds` says once the question that it may put has been answered."""
    await hub.holds(token)
    await until(lambda: not hub._asking)
    return await hub.holds(token)


@pytest.mark.parametrize("scope", [ACCESS, "access:services"])
async def test_a_user_with_the_scope_is_an_owner_and_no_admin(hub, stub, scope):
    token = await hub.identify(stub.grant("ada", scopes=["self", scope], admin=True))
    assert (token.owner, token.admin, token.kernel) == ("ada", False, None)
    assert token.id.startswith("hub-a1-")
    assert await hub.holds(token)


@pytest.mark.parametrize(
    "changes",
    [
        {"scopes": []},
        {"scopes": ["access:servers", "access:services!service=other", "read:services"]},
        {"scopes": [f"{ACCESS}2", "access:services!user=ada"]},
        {"kind": "service"},
    ],
)
async def test_any_other_valid_token_is_forbidden(hub, stub, changes):
    with pytest.raises(Forbidden, match=ACCESS):
        await hub.identify(stub.grant("ada", **changes))


async def test_no_user_is_the_gateways_admin_or_another_user(hub, stub):
    names = ["admin", "hub:admin", "hub:hub:admin", "Admin", "åsa@example.com"]
    owners = [(await hub.identify(stub.grant(name))).owner for name in names]
    assert owners == ["hub:admin", "hub:hub:admin", "hub:hub:hub:admin", "Admin", "åsa@example.com"]


@pytest.mark.parametrize(
    "secret", ["", "a b", "a\n", "a\r\nHost: b", "\0", "å", "\udc80", "a" * 4097], ids=len
)
async def test_what_cannot_be_a_token_is_not_sent(hub, stub, secret):
    assert await hub.identify(secret) is None
    assert not stub.accepted


async def test_an_answer_is_kept_for_a_while(hub, stub, clock):
    secret = stub.grant("ada")
    token = await hub.identify(secret)
    del stub.models[secret]
    clock.now += module.GOOD_FOR - 1
    assert (await hub.identify(secret), await settled(hub, token)) == (token, True)
    clock.now = 28  # the docs promise 30 s, and open connections are looked at twice more
    assert [await hub.identify(secret), await hub.identify(secret)] == [None, None]
    assert stub.asked == [secret] * 2

    stub.grant("ada", secret)
    clock.now += module.REFUSED_FOR
    assert await hub.identify(secret) == token


@pytest.mark.parametrize("change", [None, {"scopes": []}, {"name": "bob"}])
async def test_a_token_holds_until_it_is_deleted_or_loses_its_scope_or_its_name(hub, stub, clock, change):
    secret = stub.grant("ada")
    token, namesake = await hub.identify(secret), await hub.identify(stub.grant("ada"))
    clock.now += module.GOOD_FOR
    assert await settled(hub, token)
    stub.models[secret] = change and stub.models[secret] | change
    clock.now += module.GOOD_FOR
    assert (await settled(hub, token), await settled(hub, namesake)) == (False, True)


async def test_callers_share_a_question_which_outlives_any_of_them(hub, stub):
    stub.held.add(secret := stub.grant("ada"))
    first, *others = (asyncio.create_task(hub.identify(secret)) for _ in range(20))
    await until(lambda: stub.asked)
    first.cancel()
    stub.release.set()
    assert {token.owner for token in await asyncio.gather(*others)} == {"ada"}
    assert stub.asked == [secret]


async def test_wrong_tokens_have_an_allowance_which_good_ones_neither_use_nor_need(stub, clock, monkeypatch):
    monkeypatch.setattr(module, "MAX_WRONG", 3)
    async with opened(stub.url) as hub:
        known = [stub.grant("ada") for _ in range(5)]
        assert all([await hub.identify(secret) for secret in known])
        clock.now += 3600
        stub.asked.clear()
        flood = await asyncio.gather(*(hub.identify(f"wrong-{n}") for n in range(50)), return_exceptions=True)
        assert len(stub.asked) == flood.count(None) == 3
        assert all(isinstance(error, Unavailable) for error in flood[3:])
        assert all([await hub.identify(secret) for secret in known])
        clock.now += 2 / module.WRONG_PER_SECOND
        assert await hub.identify(stub.grant("bob"))


async def test_known_tokens_do_not_wait_behind_new_ones(hub, stub, clock):
    token = await hub.identify(secret := stub.grant("ada"))
    clock.now += module.GOOD_FOR
    stub.held = {f"wrong-{n}" for n in range(20)}
    flood = asyncio.gather(*map(hub.identify, stub.held))
    await until(lambda: len(stub.asked) > module.MAX_AT_ONCE)
    assert await hub.identify(secret) == token
    assert len(stub.asked) == module.MAX_AT_ONCE + 2
    stub.release.set()
    assert set(await flood) == {None}


async def test_what_is_remembered_is_bounded_and_keeps_what_is_in_use(hub, stub, monkeypatch):
    monkeypatch.setattr(module, "MAX_REMEMBERED", 3)
    in_use = await hub.identify(stub.grant("ada"))
    for n in range(6):
        await hub.identify(stub.grant("bob"))
        await hub.identify(f"wrong-{n}")
        assert await hub.holds(in_use)
    assert (len(hub._good), len(hub._refused)) == (3, 3)


@pytest.mark.parametrize(
    "fault",
    [
        (503, b""),
        (404, b""),
        (200, b"<html>"),
        (200, b'{"kind": "user", "name": "ada"}'),
        (200, b'{"kind": "user", "name": "", "scopes": ["access:services"]}'),
        (200, b'{"kind": "user", "name": "\xff", "scopes": ["access:services"]}'),
        (None, b""),
    ],
)
async def test_a_failing_hub_admits_nobody_and_cuts_nobody_off(hub, stub, clock, caplog, fault):
    caplog.set_level(logging.INFO)
    token = await hub.identify(secret := stub.grant("ada"))
    clock.now += module.GOOD_FOR
    stub.fault = fault
    assert await settled(hub, token)
    with pytest.raises(Unavailable, match="hub_url") as failure:
        await hub.identify(secret)
    assert len(stub.asked) == 2
    assert str(failure.value) in caplog.text
    assert secret not in caplog.text

    stub.fault = None
    clock.now += module.RETRY_DELAY
    assert await hub.identify(secret) == token


async def test_a_silent_hub_delays_no_look_at_open_connections(hub, stub, clock, monkeypatch):
    token = await hub.identify(secret := stub.grant("ada"))
    clock.now += module.GOOD_FOR
    stub.held.add(secret)
    monkeypatch.setattr(module, "TIMEOUT", 0.2)
    assert await hub.holds(token)
    assert hub._asking
    with pytest.raises(Unavailable, match="no answer"):
        await hub.identify(secret)


async def test_a_hub_that_is_down_is_named(hub, stub):
    stub.__exit__()
    with pytest.raises(Unavailable, match="cannot connect"):
        await hub.identify("secret")


async def test_a_hubs_certificate_is_checked_before_a_token_is_sent(tmp_path):
    with Web(tmp_path) as web:
        async with opened(web.url) as hub:
            with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
                await hub.identify("secret")
        assert not web.requests


async def test_no_redirect_is_followed_and_no_cookie_kept(hub, stub):
    await hub.identify(stub.grant("ada"))
    stub.fault, stub.location = (302, b""), f"{stub.url}/user"
    with pytest.raises(Unavailable, match="302"):
        await hub.identify("another")
    assert (len(stub.asked), stub.cookies) == (2, [])


async def test_closing_does_not_wait_for_the_hub(hub, stub, monkeypatch):
    monkeypatch.setattr(module, "TIMEOUT", DEADLINE)
    stub.held.add("secret")
    asking = asyncio.create_task(hub.identify("secret"))
    await until(lambda: stub.asked)
    await hub.close()
    await asyncio.wait([asking])
    assert asking.cancelled()


@pytest.fixture
def gateway(serve, stub, tmp_path):
    constants = {f"server.hub:{name}": 0.1 for name in ("GOOD_FOR", "RETRY_DELAY")}
    with serve(tmp_path, "--hub-url", stub.url, constants=constants) as running:
        yield running
    assert "secret-" not in running.log.read_text()


def test_each_user_reaches_only_their_own_kernels(gateway, stub):
    ada, again, *others = (Server(gateway.url, stub.grant(name)) for name in ("ada", "ada", "bob", "admin"))
    with ada.kernel() as kernel, gateway.kernel():
        assert again.http.get(kernel).json()["warmcell"]["owner"] == "ada"
        assert gateway.owner("ada").http.get(kernel).status_code == 200
        for other in others:
            assert other.http.get("/api/kernels").json() == []
            assert other.http.get(kernel).status_code == 404
    audit = (gateway.state_dir / "audit.jsonl").read_text()
    assert ("hub-a1-" in audit, "secret-" in audit) == (True, False)


def test_refusals(gateway, stub):
    for secret, status in [("secret-wrong", 401), (stub.grant("ada", scopes=[]), 403)]:
        assert Server(gateway.url, secret).http.get("/api/kernels").status_code == status


def test_warmcells_own_secrets_are_never_passed_on(gateway, stub):
    own = [gateway.token, "wc_1_wrong", "e2b_wrong"]
    statuses = [Server(gateway.url, secret).http.get("/api/kernels").status_code for secret in own]
    assert statuses == [200, 401, 401]
    assert not set(own) & set(stub.asked)


def test_a_caller_who_hangs_up_while_the_hub_is_asked_keeps_no_place(serve, stub, tmp_path):
    with serve(tmp_path, "--hub-url", stub.url, constants={"server.inflight:MAX_OPEN": 1}) as gateway:
        for line, length in [("GET /api/kernels", 0), ("POST /api/kernels", 100)]:
            ada = Server(gateway.url, stub.grant("ada"))
            stub.release.clear()
            stub.held.add(ada.token)
            with begin_request(ada, line, length):
                wait_for(lambda ada=ada: ada.token in stub.asked)
            gateway.http.get("/healthz")  # by when the gateway has seen the connection close
            stub.release.set()
            wait_for(lambda ada=ada: ada.http.get("/api/kernels").status_code == 200)


def test_a_websocket_outlasts_an_outage_but_not_its_token(gateway, stub):
    ada = Server(gateway.url, stub.grant("ada"))
    kernel = ada.create()
    minted = Server(gateway.url, ada.http.post(f"{kernel}/tokens").json()["token"])
    with ada.channels(kernel) as channels:
        stub.fault = (503, b"")
        wait_for(lambda: ada.http.get(kernel).status_code == 503)
        before = len(stub.asked)
        wait_for(lambda: len(stub.asked) >= before + 2)
        channels.send("kernel_info_request", {})
        channels.next("kernel_info_reply")

        stub.models[ada.token] = stub.fault = None
        with pytest.raises(ConnectionClosed):
            channels.next("nothing")
    assert ada.http.get(kernel).status_code == 401
    assert minted.http.get(kernel).status_code == 200
    gateway.http.delete(kernel)
