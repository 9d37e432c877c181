"""One client or owner cannot cost another its kernel, its turn, or the gateway's memory."""

import asyncio
import contextlib
import dataclasses
import json
import os
import resource
import socket
import urllib.parse

import httpx
import psutil
import pytest
from websockets.exceptions import ConnectionClosed

from gateways import V1, begin_request, wait_until_read
from helpers import create, until, wait_for
from warmcell.errors import LimitExceeded
from warmcell.kernel.lifecycle import State
from warmcell_guest.shared.wire import MIB

LIMITS = {
    "manager.backlog:INTERVAL": 0.05,
    "manager.backlog:_GRACE": 0.1,
    "manager.backlog:MAX_UNREAD": 50 * MIB,
    "manager.backlog:MAX_OWNER_REPLAY": 6 * MIB,
    "manager.backlog:MAX_TOTAL_REPLAY": 9 * MIB,
    "server.inflight:MAX_IN_TRANSIT": 24 * MIB,
}
TIMEOUTS = {
    "manager.backlog:INTERVAL": 0.05,
    "manager.backlog:REPLAY_TTL": 0.1,
    "server.channels:PING_INTERVAL": 0.1,
    "server.channels:PING_TIMEOUT": 1,
    "server.streaming:UPLOAD_TIMEOUT": 1,
    "server.sockets:SEND_TIMEOUT": 1,
}


@pytest.fixture(scope="module")
def small(serve, tmp_path_factory):
    """A gateway with small budgets."""
    with serve(tmp_path_factory.mktemp("small"), constants=LIMITS) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def hasty(serve, tmp_path_factory):
    """A gateway with short timeouts."""
    with serve(tmp_path_factory.mktemp("hasty"), constants=TIMEOUTS) as gateway:
        yield gateway


def silent_websocket(server, kernel, session="", protocol=None):
    """A client that shakes hands, and then neither reads nor answers pings."""
    address = urllib.parse.urlsplit(server.url)
    connection = socket.create_connection((address.hostname, address.port))
    headers = [
        f"GET {kernel}/channels?token={server.token}&session_id={session} HTTP/1.1",
        *("Host: localhost", "Upgrade: websocket", "Connection: Upgrade"),
        *("Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==", "Sec-WebSocket-Version: 13"),
        *([f"Sec-WebSocket-Protocol: {protocol}"] if protocol else []),
    ]
    connection.sendall("\r\n".join([*headers, "", ""]).encode())
    assert connection.recv(12) == b"HTTP/1.1 101"
    return connection


def connections(server, kernel):
    return server.http.get(kernel).json()["connections"]


def resident_mib(gateway):
    return psutil.Process(gateway.process.pid).memory_info().rss / MIB


def replayed_mib(server, kernel):
    """What the session that left gets when it comes back, and whether it is told of a gap."""
    with server.channels(kernel) as channels:
        request, text = channels.execute("print('end')"), ""
        while (message := channels.receive())["parent_header"]["msg_id"] != request:
            text += message["content"].get("text", "")
        text += message["content"].get("text", "")
    return text.count("x" * MIB), "earlier messages were dropped" in text


def leave_output_behind(server, kernel, mib):
    with server.channels(kernel):
        pass
    wait_for(lambda: not connections(server, kernel))
    server.execute(kernel, f"for _ in range({mib}): print('x' * 2**20)")


def test_sockets_that_do_not_read_share_one_copy_of_an_output(small):
    with small.kernel() as kernel, contextlib.ExitStack() as stack:
        for number in range(60):
            stack.enter_context(silent_websocket(small, kernel, protocol=V1 if number % 2 else None))
        reader = stack.enter_context(small.channels(kernel))
        before = resident_mib(small)
        reader.execute("print('é' * 10 * 2**20)")
        assert reader.next("stream")["content"]["text"] == "é" * 10 * MIB + "\n"
        assert (resident_mib(small) - before < 200, connections(small, kernel)) == (True, 61)


def test_an_owner_past_the_budget_for_unread_output_loses_a_socket_and_nobody_else_does(small):
    hog, other = small.owner("hog"), small.owner("other")
    with contextlib.ExitStack() as stack:
        kernels = [(owner, stack.enter_context(owner.kernel())) for owner in (other, hog, hog, hog)]
        for owner, kernel in kernels:
            stack.enter_context(silent_websocket(owner, kernel))
            with owner.channels(kernel, session="") as channels:
                channels.execute("print('x' * 20 * 2**20)")
                channels.next("stream")
        wait_for(lambda: sum(connections(*pair) for pair in kernels[1:]) == 2)
        assert connections(*kernels[0]) == 1


def test_output_for_a_reconnect_is_bounded_for_each_owner_and_in_total(small):
    hog, modest = small.owner("hog"), small.owner("modest")
    with modest.kernel() as little, hog.kernel() as old, hog.kernel() as new, small.kernel() as third:
        for owner, kernel, mib in ((modest, little, 2), (hog, old, 5), (hog, new, 5), (small, third, 5)):
            leave_output_behind(owner, kernel, mib)
        wait_for(lambda: small.metric("warmcell_replay_bytes") < 9 * MIB)
        kept = [replayed_mib(*pair) for pair in ((modest, little), (hog, old), (hog, new), (small, third))]
    assert kept == [(2, False), (0, True), (3, True), (3, True)]


def test_output_for_a_reconnect_expires(hasty):
    with hasty.kernel() as kernel:
        leave_output_behind(hasty, kernel, 1)
        wait_for(lambda: not hasty.metric("warmcell_replay_bytes"))
        assert replayed_mib(hasty, kernel) == (0, True)


def test_a_socket_that_answers_no_ping_loses_its_place_and_a_quiet_one_keeps_it(hasty):
    with hasty.kernel() as kernel, hasty.channels(kernel) as quiet, silent_websocket(hasty, kernel, "gone"):
        wait_for(lambda: connections(hasty, kernel) == 1)
        assert quiet.printed(quiet.execute("print(1)")) == "1\n"


@pytest.mark.parametrize("method", ["PUT", "GET"])
def test_silent_transfers_give_their_places_back(hasty, method):
    with hasty.kernel() as kernel, contextlib.ExitStack() as stack:
        hasty.execute(kernel, "files['big'] = bytes(8 * 2**20)")

        def count(code):
            return int(hasty.execute(kernel, code)["text"])

        begun = f"fake.steps[{'create_file' if method == 'PUT' else 'read_file'!r}]"
        before = count(begun)
        for _ in range(64 if method == "PUT" else 1):
            stack.enter_context(begin_request(hasty, f"{method} {kernel}/files/big", 9 * (method == "PUT")))
        wait_for(lambda: count(begun) > before)
        wait_for(lambda: not count("sum(len(one.agent._open) for one in fake.machines)"))
        assert hasty.http.put(f"{kernel}/files/f", content=b"x").status_code == 204


def test_an_owners_requests_in_transit_are_bounded(small):
    hog = small.owner("hog")
    with hog.kernel() as kernel, contextlib.ExitStack() as stack:
        for _ in range(2):
            connection = stack.enter_context(begin_request(hog, "POST /api/kernels", 16 * MIB))
            connection.sendall(bytes(11 * MIB))
            wait_until_read(connection)  # or the next request could have this one refused in its place
        large = {"code": " " * 3 * MIB}
        assert hog.http.post(f"{kernel}/execute", json=large).status_code == 429
        assert small.http.post(f"{kernel}/execute", json=large).status_code == 200
        with hog.channels(kernel) as channels, pytest.raises(ConnectionClosed, match="in transit"):  # noqa: PT012
            channels.execute(large["code"])
            channels.receive()
        stack.close()
        wait_for(lambda: hog.http.post(f"{kernel}/execute", json=large).status_code == 200)


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_body_that_is_too_large_gets_413_even_from_a_client_that_sends_it_all_first(small, is_chunked):
    headers = f"POST /api/kernels HTTP/1.1\r\nHost: localhost\r\nAuthorization: token {small.token}\r\n"
    headers += "Transfer-Encoding: chunked" if is_chunked else f"Content-Length: {40 * MIB}"
    address = urllib.parse.urlsplit(small.url)
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(f"{headers}\r\n\r\n".encode())
        for _ in range(40):
            connection.sendall(b"100000\r\n%s\r\n" % bytes(MIB) if is_chunked else bytes(MIB))
        answer = connection.makefile("rb").read()
    assert (answer[:12], b"may hold 16 MiB" in answer) == (b"HTTP/1.1 413", True)


@pytest.mark.parametrize("route", ["/api/kernels", "/api/sessions", "KERNEL/fork"])
def test_a_kernel_whose_creator_has_hung_up_is_removed(small, route):
    body = json.dumps({"path": "a"} if "sessions" in route else {}).encode()
    with small.kernel() as control, small.kernel() as parent:
        hang_ups = (audit := small.state_dir / "audit.jsonl").read_text().count('"hung_up": true')
        restores = small.execute(control, "fake.hold('restore'); fake.steps['restore']")["text"]
        with begin_request(small, f"POST {route.replace('KERNEL', parent)}", len(body)) as connection:
            connection.sendall(body)
            wait_for(lambda: small.execute(control, "fake.steps['restore']")["text"] != restores)
        small.execute(control, "fake.release('restore')")
        wait_for(lambda: audit.read_text().count('"hung_up": true') > hang_ups)
        assert (len(small.http.get("/api/kernels").json()), len(list(small.state_dir.glob("kernels/*")))) == (
            2,
            2,
        )


def test_a_gateway_that_runs_out_of_descriptors_says_so_and_heals(small):
    pid, limit = small.process.pid, resource.RLIMIT_NOFILE
    with small.kernel() as kernel:
        small.execute(kernel, "x = 1")
        _, most = resource.prlimit(pid, limit, (3, resource.prlimit(pid, limit)[1]))
        try:
            with pytest.raises(httpx.TimeoutException):
                httpx.get(f"{small.url}/healthz", timeout=0.2, verify=False)
            assert "Too many open files" in small.http.post("/api/kernels").json()["message"]
        finally:
            resource.prlimit(pid, limit, (most, most))
        assert small.owner("late").http.get("/api/kernels").json() == []
        assert small.execute(kernel, "x")["text"] == "1"
    assert 0 < small.log.read_text().count("could not accept a connection") < 50


async def test_a_claim_that_can_never_fit_suspends_nobody(open_manager, settings):
    async with open_manager(max_memory_mib=2 * settings.memory_mib) as manager:
        neighbours = [await create(manager, "bob") for _ in range(2)]
        manager.settings = dataclasses.replace(manager.settings, memory_mib=4 * settings.memory_mib)
        with pytest.raises(LimitExceeded, match="max_memory_mib"):
            await create(manager)
        assert [managed.kernel.state for managed in neighbours] == [State.RUNNING] * 2


async def test_a_crowd_of_starts_leaves_a_neighbour_its_turn_and_half_of_the_processors(
    open_manager, fake, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    async with open_manager() as manager:
        await create(manager, "bob")
        before = fake.steps["restore"]
        fake.hold("restore")
        crowd = [asyncio.create_task(create(manager, "hog")) for _ in range(20)]
        await until(lambda: len(manager.admission.reservations) == 21 and fake.steps["restore"] > before + 1)
        starting = fake.steps["restore"] - before
        bobs = asyncio.create_task(create(manager, "bob"))
        await until(lambda: fake.steps["restore"] - before > starting)
        for task in crowd[10:]:
            task.cancel()
        fake.release("restore")
        await asyncio.wait([bobs, *crowd])
        assert (starting, list(manager.kernels.values()).index(bobs.result()) <= 3) == (2, True)
        assert (len(manager.kernels), len(manager.admission.reservations)) == (12, 12)
