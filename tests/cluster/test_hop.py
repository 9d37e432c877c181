"""What passes between workers, and who may pass it."""

import base64
import hashlib
import json
import random
import socket
import ssl

import httpx
import pytest

from clusters import COUNT, value, whole_cell
from gateways import Server, begin_request
from helpers import wait_for
from host.test_e2b_routes import Client, at, kernel_of, owner, within
from listeners import free_port, self_signed
from warmcell._util.units import MIB


@pytest.fixture
def pair(cluster):
    """The holder of a kernel, another worker, and the kernel."""
    holder, other = (cluster.start("--e2b", constants={"server.e2b.sandboxes:_GRACE": 0}) for _ in range(2))
    return holder, other, holder.create()


def test_bodies_pass_whole_and_the_holder_logs_the_real_client(pair):
    holder, other, kernel = pair
    content = random.Random(0).randbytes(20 * MIB)
    transport = httpx.HTTPTransport(local_address="127.0.0.9", verify=False)
    client = Server(other.url, other.token, transport=transport).http
    for body in (content, iter([content[:5], content[5:]])):
        client.put(f"{kernel}/files/f", content=body).raise_for_status()
        assert client.get(f"{kernel}/files/f").content == content
    entries = map(json.loads, (holder.state_dir / "audit.jsonl").read_text().splitlines())
    assert [entry["address"] for entry in entries if "file" in entry["action"]] == ["127.0.0.9"] * 4
    too_large = client.post(f"{kernel}/execute", content=iter([b" " * MIB] * 20))
    assert (too_large.status_code, value(other, kernel, "1")) == (413, 1)


def test_a_refusal_comes_before_the_body_and_a_hang_up_interrupts_the_cell(pair):
    holder, other, kernel = pair
    with begin_request(Server(other.url, "wrong"), f"PUT {kernel}/files/f", 1 << 30) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 401")
    body = json.dumps({"code": "while True: pass"}).encode()
    with begin_request(other, f"POST {kernel}/execute", len(body)) as connection:
        connection.sendall(body)
        wait_for(lambda: holder.http.get(kernel).json()["execution_state"] == "busy")
    assert value(other, kernel, "1") == 1


def test_a_caller_who_may_not_reach_a_sleeping_kernel_does_not_move_it(cluster, pair):
    holder, other, kernel = pair
    cluster.put_away(holder, kernel)
    before = cluster.sql("SELECT epoch FROM placements")
    strangers = Server(other.url, "wrong"), other.owner("bob"), holder.owner("bob")
    assert [one.http.post(f"{kernel}/resume").status_code for one in strangers] == [401, 404, 404]
    assert cluster.sql("SELECT epoch FROM placements") == before


def test_only_a_worker_can_speak_as_one(pair):
    holder, _, kernel = pair
    greeting = holder.http.get("/.warmcell/greeting", headers={"Warmcell-Hop": "nonce"}).headers[
        "Warmcell-Hop"
    ]
    for guess in [*greeting.split(), "-"]:
        for path in (kernel, f"/.warmcell/evict/{kernel[13:]}"):
            assert (
                holder.http.get(path, headers={"Warmcell-Hop": f"{guess} 10.0.0.1 http"}).status_code == 403
            )
    assert holder.state(kernel) == "running"


def test_no_token_goes_to_whatever_has_taken_a_lost_workers_address(cluster):
    holder, other = cluster.start(), cluster.start(constants={"server.routing:PATIENCE": 0})
    kernel = holder.create()
    holder.kill()
    with (
        socket.create_server(("127.0.0.1", httpx.URL(holder.url).port)) as impostor,
        begin_request(other, f"POST {kernel}/resume", 0) as client,
        impostor.accept()[0] as connection,
    ):
        heard = connection.recv(1 << 16)
        connection.sendall(b"HTTP/1.1 204 No Content\r\nWarmcell-Hop: challenge proof\r\n\r\n")
        heard += b"".join(iter(lambda: connection.recv(1 << 16), b""))
        assert client.recv(100).startswith(b"HTTP/1.1 503")
    assert (b"greeting" in heard, other.token.encode() in heard) == (True, False)


def test_workers_that_share_a_certificate_reach_each_other_by_tls(cluster, tmp_path):
    self_signed(tmp_path / "tls.pem")
    holder, other = (
        cluster.start(
            f"--tls-cert={tmp_path / 'tls.pem'}",
            f"--port={port}",
            f"--advertise-url=https://localhost:{port}",
        )
        for port in (free_port(), free_port())
    )
    kernel, trust = holder.create(), ssl._create_unverified_context()
    with other.channels(kernel, ssl=trust) as channels:
        request = channels.execute(COUNT)
        before = channels.next("stream")["content"]["text"]
        other.begin_drain()
        before += whole_cell(channels, request)[0]
    with holder.channels(kernel, ssl=trust) as channels:
        holder.http.put(f"{kernel}/files/stop", content=b"").raise_for_status()
        printed = before + whole_cell(channels, request)[0]
    assert printed.split() == [str(n + 1) for n in range(value(holder, kernel, "n"))]


def test_an_upgrade_that_is_not_granted_leaves_the_connection_as_it_was(cluster, pair):
    _, other, kernel = pair
    assert other.http.get(f"{kernel}/checkpoints", headers={"Upgrade": "websocket"}).json() == []
    assert cluster.holder(other.create()) == other.id


def test_a_signed_url_works_at_any_worker_and_a_lease_ends_with_no_holder(cluster, pair):
    holder, other, _ = pair
    ada = owner(holder, "ada")
    sandbox = ada.create()
    within(other, sandbox).http.post("/files", params={"path": "f"}, content=b"x").raise_for_status()
    digest = hashlib.sha256(f"f:read:user:{sandbox['envdAccessToken']}".encode()).digest()
    query = {
        "path": "f",
        "username": "user",
        "signature": "v1_" + base64.b64encode(digest).decode().rstrip("="),
    }
    assert Client(other).http.get("/files", params=query).content == b"x"
    assert Client(other).http.get("/files", params=query | {"path": "g"}).status_code == 401

    killed, paused = ada.create(), ada.create(autoPause=True)
    for one in (killed, paused):
        ada.http.post(f"{at(one)}/timeout", json={"timeout": 4}).raise_for_status()
    holder.stop()
    wait_for(lambda: other.http.get(kernel_of(killed)).status_code == 404)
    wait_for(lambda: Client(other, ada.key).state(paused) == "paused")
    assert Client(other, ada.key).state(sandbox) == "running"


def test_a_revoked_token_ends_at_every_worker(pair):
    holder, other, _ = pair
    ada = holder.owner("ada")
    kernel, elsewhere = ada.create(), Server(other.url, ada.token)
    minted = Server(holder.url, Server(other.url, other.token).http.post(f"{kernel}/tokens").json()["token"])
    with elsewhere.channels(kernel) as channels:
        holder.tokens("revoke", ada.token.split("_")[1])
        wait_for(lambda: channels.socket.close_code)
    assert [one.http.get(kernel).status_code for one in (ada, elsewhere, minted)] == [401, 401, 200]
