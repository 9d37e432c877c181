"""Owners' tokens, and keeping owners out of each other's way."""

import json

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from gateways import Server, begin_request
from helpers import warmcell
from warmcell.server.base import MAX_BODY
from warmcell.server.inflight import MAX_OPEN


def test_only_a_digest_is_stored_and_a_list_shows_no_secret(gateway):
    token = gateway.tokens("create", "grace@example.com", "--expires", "3600")
    _, id, secret = token.split("_")
    [listed] = [row for row in json.loads(gateway.tokens("list", "--json")) if row["id"] == id]
    assert (listed["owner"], listed["reach"], listed["expires_at"] > listed["created_at"]) == (
        "grace@example.com",
        "owner",
        True,
    )
    assert secret not in gateway.tokens("list")
    assert not any(secret.encode() in path.read_bytes() for path in gateway.state_dir.glob("*.*"))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["create", "a\nb"], "cannot name an owner"),
        (["create", "admin"], "add --admin"),
        (["revoke", "x"], "token list"),
    ],
)
def test_a_mistake_is_named(tmp_path, arguments, complaint):
    result = warmcell("token", *arguments, "--state-dir", tmp_path)
    assert (result.returncode, result.stdout, complaint in result.stderr) == (1, "", True)


def test_revoking_ends_open_websockets_and_streams_and_minted_tokens(gateway):
    ada = gateway.owner("ada")
    kernel = ada.create()
    minted = Server(gateway.url, ada.http.post(f"{kernel}/tokens").json()["token"])
    cell = {
        "json": {"code": "print(flush=True)\nwhile True: pass"},
        "headers": {"Accept": "application/x-ndjson"},
    }
    with (
        ada.channels(kernel, "a") as own,
        minted.channels(kernel, "b") as lent,
        ada.http.stream("POST", f"{kernel}/execute", **cell) as stream,
    ):
        gateway.tokens("revoke", ada.token.split("_")[1])
        assert [caller.http.get(kernel).status_code for caller in (ada, minted)] == [401, 401]
        for channels in (own, lent):
            with pytest.raises(ConnectionClosed, match="1008"):
                channels.next("nothing")
        with pytest.raises(httpx.TransportError):
            stream.read()
    assert gateway.execute(kernel, "1")["text"] == "1"
    gateway.http.delete(kernel)


def test_a_minted_token_expires_with_its_websocket_open(gateway):
    with gateway.kernel() as kernel:
        minted = Server(
            gateway.url, gateway.http.post(f"{kernel}/tokens", json={"expires": 1}).json()["token"]
        )
        with minted.channels(kernel) as channels, pytest.raises(ConnectionClosed, match="expired"):
            channels.next("nothing")
        assert gateway.http.post(f"{kernel}/tokens", json={"expires": 10**6}).status_code == 400


def test_two_owners_untitled_notebooks_never_share_a_kernel(gateway):
    callers = [gateway.owner("ada"), gateway.owner("bob"), gateway]
    sessions = [
        caller.http.post("/api/sessions", json={"path": "Untitled.ipynb"}).json() for caller in callers
    ]
    assert [session["kernel"]["warmcell"]["owner"] for session in sessions] == ["ada", "bob", "admin"]
    theft = callers[1].http.patch(
        f"/api/sessions/{sessions[1]['id']}", json={"kernel": {"id": sessions[0]["kernel"]["id"]}}
    )
    assert theft.status_code == 404
    for session in sessions:
        gateway.http.delete(f"/api/sessions/{session['id']}")


def test_quotas_answer_429_and_a_busy_gateway_503(serve, tmp_path):
    with serve(
        tmp_path, "--owner-max-kernels", 1, "--max-running", 1, constants={"manager.admission:TIMEOUT": 0.1}
    ) as gateway:
        ada, bob = gateway.owner("ada"), gateway.owner("bob")
        with ada.kernel() as kernel, ada.channels(kernel) as channels:
            channels.execute("input()", allow_stdin=True)
            channels.next("input_request")
            over, busy = ada.http.post("/api/kernels"), bob.http.post("/api/kernels")
        assert (over.status_code, "`owner_max_kernels` of 1" in over.json()["message"]) == (429, True)
        assert (busy.status_code, busy.headers["Retry-After"]) == (503, "2")
        assert gateway.metric('warmcell_refusals_total{reason="owner_max_kernels"}') == 1


def test_a_body_is_refused_before_it_is_sent(gateway):
    for caller, length, status in (
        (gateway, MAX_BODY + 1, b"413"),
        (Server(gateway.url, "wrong"), 1000, b"401"),
    ):
        with begin_request(caller, "POST /api/kernels", length) as connection:
            assert connection.recv(12) == b"HTTP/1.1 " + status
    with begin_request(gateway, "GET /healthz", 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_refused_websocket_gives_its_place_back(gateway):
    with gateway.kernel() as kernel:
        for _ in range(MAX_OPEN + 1):
            with pytest.raises(InvalidStatus, match="400"), gateway.channels(kernel, session="%ff"):
                pass
