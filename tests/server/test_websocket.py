"""The gateway's WebSocket."""

import contextlib
import json
import os
import subprocess
import sys

import httpx
import pytest
from websockets.exceptions import ConnectionClosed

from gateways import V1, Gateway, Server
from helpers import wait_for


@pytest.fixture
def kernel(gateway):
    with gateway.kernel() as path:
        yield path


@pytest.mark.parametrize("protocol", [None, V1])
def test_both_framings_carry_every_channel_and_buffers(gateway, kernel, protocol):
    echo = "lambda channel, message: channel.send({}, buffers=message['buffers'])"
    buffers = [os.urandom(11 << 20), b"", b"\0"]
    with gateway.channels(kernel, protocol=protocol) as channels:
        code = f"import comm; comm.get_comm_manager().register_target('echo', {echo}); print(input())"
        request = channels.execute(code, allow_stdin=True)
        assert channels.next("input_request")["channel"] == "stdin"
        channels.send("input_reply", {"value": "日本語"}, "stdin")
        assert channels.printed(request) == "日本語\n"
        channels.send("comm_open", {"comm_id": "c", "target_name": "echo", "data": {}}, buffers=buffers)
        assert channels.next("comm_msg")["buffers"] == buffers
        channels.send("kernel_info_request", {}, "control")
        assert channels.next("kernel_info_reply")["channel"] == "control"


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


def test_a_crash_is_announced_and_the_kernel_restarts(gateway, kernel):
    with gateway.channels(kernel) as channels:
        channels.execute("import os; os._exit(1)")
        assert "status 1" in channels.next("error")["content"]["evalue"]
        channels.next("status", execution_state="restarting")
        assert channels.printed(channels.execute("print(len(In))")) == "2\n"


def test_deleting_the_kernel_closes_its_connections(gateway, kernel):
    with gateway.channels(kernel) as channels:
        gateway.http.delete(kernel)
        with pytest.raises(ConnectionClosed, match="the kernel was stopped"):
            channels.receive()


def test_a_stock_jupyter_server_drives_it_through_a_suspend(template, tmp_path):
    command = [
        sys.executable,
        "-m",
        "jupyter_server",
        "--allow-root",
        "--port=0",
        "--IdentityProvider.token=t",
    ]
    with Gateway(tmp_path, "--idle-suspend", "1") as gateway:
        env = os.environ | {"JUPYTER_GATEWAY_AUTH_TOKEN": gateway.token, "JUPYTER_RUNTIME_DIR": str(tmp_path)}
        with subprocess.Popen([*command, "--gateway-url", gateway.url], env=env, cwd=tmp_path) as process:
            try:
                info = tmp_path / f"jpserver-{process.pid}.json"
                wait_for(lambda: info.exists() and info.read_text().endswith("}"))
                jupyter = Server(json.loads(info.read_text())["url"].rstrip("/"), "t")
                wait_for(lambda: is_listening(jupyter))
                assert "warmcell" in jupyter.http.get("/api/kernelspecs").json()["kernelspecs"]
                with jupyter.kernel() as kernel, jupyter.channels(kernel) as channels:
                    assert (
                        channels.printed(channels.execute("import os; print(os.getcwd())")) == "/workspace\n"
                    )
                    wait_for(lambda: gateway.state(kernel) == "suspended")
                    channels.send("kernel_info_request", {})
                    channels.next("kernel_info_reply")
                    assert jupyter.http.get(kernel).json()["execution_state"] == "idle"
                    assert gateway.state(kernel) == "suspended"
                    assert channels.printed(channels.execute("print(os.sep)")) == "/\n"
                assert gateway.http.get("/api/kernels").json() == []
            finally:
                process.terminate()


def is_listening(server):
    with contextlib.suppress(httpx.ConnectError):
        return server.http.get("/api").is_success
