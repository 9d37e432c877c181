"""The gateway's WebSocket: sessions, reconnects and pings."""

import pytest
from websockets.exceptions import ConnectionClosed

from gateways import V1
from helpers import wait_for


@pytest.fixture
def kernel(gateway):
    with gateway.kernel() as path:
        yield path


def wait_until_done_and_alone(gateway, kernel):
    gateway.execute(kernel, "")  # runs after the cell
    wait_for(lambda: gateway.http.get(kernel).json()["connections"] == 0)


def run_while_away(gateway, kernel, code):
    """Start a cell that waits, leave, and only then let it go on."""
    with gateway.channels(kernel) as channels:
        request = channels.execute(f"input()\n{code}", allow_stdin=True)
        channels.next("input_request")
    wait_for(lambda: gateway.http.get(kernel).json()["connections"] == 0)
    with gateway.channels(kernel, session="") as other:
        other.send("input_reply", {"value": ""}, "stdin")
        other.next("stream")
    wait_until_done_and_alone(gateway, kernel)
    return request


def test_a_client_that_reconnects_gets_what_it_missed(gateway, kernel):
    request = run_while_away(gateway, kernel, "for n in range(50): print(n, flush=True)")
    with gateway.channels(kernel, session="stranger") as stranger:
        stranger.send("kernel_info_request", {})
        assert stranger.receive()["parent_header"]["msg_type"] == "kernel_info_request"
    with gateway.channels(kernel) as channels:
        assert channels.printed(request) == "".join(f"{n}\n" for n in range(50))


def test_what_is_kept_for_a_reconnect_is_bounded_and_says_so(gateway, kernel):
    request = run_while_away(gateway, kernel, "for n in range(20): print('x' * 2**20, n, flush=True)")
    with gateway.channels(kernel) as channels:
        text = channels.printed(request)
    assert "earlier messages were dropped" in text[:100]
    assert text.endswith("x 19\n")
    assert 14 << 20 < len(text) < 16 << 20


def test_a_session_that_dials_again_replaces_its_first_connection(gateway, kernel):
    with gateway.channels(kernel) as first, gateway.channels(kernel) as second:
        assert second.printed(second.execute("print(1)")) == "1\n"
        with pytest.raises(ConnectionClosed, match="connected again"):
            first.receive()


@pytest.mark.parametrize(("protocol", "frame"), [(None, "{"), (None, b"\xff" * 9), (V1, "{}"), (V1, b"")])
def test_a_malformed_frame_closes_only_that_connection(gateway, kernel, protocol, frame):
    with gateway.channels(kernel, protocol=protocol) as channels:
        channels.socket.send(frame)
        with pytest.raises(ConnectionClosed, match="1007"):
            channels.receive()
    assert gateway.execute(kernel, "1")["status"] == "ok"


def test_deleting_the_kernel_closes_its_connections(gateway, kernel):
    with gateway.channels(kernel) as channels:
        gateway.http.delete(kernel)
        with pytest.raises(ConnectionClosed, match="the kernel was stopped"):
            channels.receive()


def test_what_a_client_missed_outlives_the_gateway(serve, tmp_path):
    with serve(tmp_path) as first:
        request = run_while_away(first, kernel := first.create(), "print('kept')")
    with serve(tmp_path) as second, second.channels(kernel) as channels:
        assert channels.printed(request) == "kept\n"
