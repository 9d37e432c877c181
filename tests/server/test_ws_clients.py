"""The gateway's WebSocket, with a real kernel behind it."""

import contextlib
import json
import multiprocessing.connection
import os
import subprocess
import sys

import httpx
import psutil
import pytest

from gateways import V1, Gateway, Server, begin_request
from helpers import DEADLINE, wait_for
from warmcell.server.inflight import MAX_OPEN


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


def test_a_crash_is_announced_and_the_kernel_restarts(gateway, kernel):
    with gateway.channels(kernel) as channels:
        request = channels.execute("import os; os._exit(1)")
        assert "status 1" in channels.next("error")["content"]["evalue"]
        reply = channels.next("execute_reply")
        assert (reply["parent_header"]["msg_id"], reply["content"]["ename"]) == (request, "KernelDead")
        channels.next("status", execution_state="idle")
        channels.next("status", execution_state="restarting")
        assert channels.printed(channels.execute("print(len(In))")) == "2\n"


def test_one_owners_flood_and_stalled_requests_neither_stall_another_nor_fill_the_gateway(gateway):
    hog, other = gateway.owner("hog"), gateway.owner("other")
    memory = psutil.Process(gateway.process.pid).memory_info
    with hog.kernel() as loud, other.kernel() as quiet, contextlib.ExitStack() as stack:
        before = memory().rss
        unread = stack.enter_context(hog.channels(loud, max_queue=1))
        request = unread.execute("n = 0\nwhile True: print('x' * 50_000); n += 1")
        stalled = [
            stack.enter_context(begin_request(hog, "POST /api/kernels", 1000)) for _ in range(MAX_OPEN)
        ]
        # The WebSocket has one place. A request made before the rest are taken could cost a second its own.
        [refused] = multiprocessing.connection.wait(stalled, DEADLINE)
        assert (refused.recv(12), hog.http.get("/api/kernels").status_code) == (b"HTTP/1.1 429", 429)

        def cpu_after_the_others_cell():
            assert other.execute(quiet, "import time; time.sleep(0.5); 1")["text"] == "1"
            return gateway.http.get(loud).json()["warmcell"]["usage"]["cpu_seconds"]

        wait_for(lambda: -cpu_after_the_others_cell() + cpu_after_the_others_cell() < 0.05)
        assert memory().rss - before < 48 << 20
        gateway.http.post(f"{loud}/interrupt")
        lines = unread.printed(request).count("\n")
        assert lines - int(gateway.execute(loud, "n")["text"]) in (0, 1)
        stack.close()
        wait_for(lambda: hog.http.get("/api/kernels").status_code == 200)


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
