"""Ports in: `forward`, and previews."""

import concurrent.futures
import os
import re
import secrets
import signal
import socket
import subprocess
import urllib.parse

import httpx
import pytest

from gateways import connect
from helpers import DEADLINE, WARMCELL, result_of, wait_for
from warmcell import AsyncSandbox, Sandbox
from warmcell.errors import InvalidInput, Unsupported
from web_app import APP

ECHO = """
import socket, socketserver, threading
def echo(connection, *_):
    while data := connection.recv(1 << 16):
        connection.sendall(data)
    connection.sendall(b"bye")
server = socketserver.ThreadingTCPServer(("localhost", 7000), echo)
threading.Thread(target=server.serve_forever, daemon=True).start()
"""


def dial(port):
    return socket.create_connection(("127.0.0.1", port), DEADLINE)


def echoed(port, data):
    with dial(port) as client, concurrent.futures.ThreadPoolExecutor() as pool:
        answer = pool.submit(client.makefile("rb").read)
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        return answer.result()


def test_a_forward_carries_bytes_and_wakes_its_kernel(where):
    with Sandbox(**where) as box, box.forward(7000) as port:
        with pytest.raises(ConnectionResetError):
            dial(port).recv(1)  # nothing listens yet
        result_of(box, ECHO)
        data = os.urandom(3 << 20)
        assert echoed(port, data) == data + b"bye"
        with dial(port) as silent:
            silent.sendall(b"?")
            silent.recv(1)
            box.suspend()
            with pytest.raises(ConnectionResetError):
                silent.recv(1)
        assert (box.state, echoed(port, b"hello "), box.state) == ("suspended", b"hello bye", "running")
    with pytest.raises(ConnectionRefusedError):
        dial(port)


async def test_with_no_gateway_there_are_no_previews_and_a_port_must_be_one(template):
    async with AsyncSandbox() as box:
        with pytest.raises(Unsupported, match="use `forward`"):
            await box.preview_url(8000)
        with pytest.raises(InvalidInput, match="port"):
            box.forward(70000)


def test_the_command_forwards_a_named_kernels_port(template):
    with Sandbox.named(name := secrets.token_hex(4)) as box:
        try:
            result_of(box, ECHO)
            # A job in the background inherits SIGINT as ignored.
            forward = ["env", "--default-signal=INT", *WARMCELL, "forward", name, "7000", "--local"]
            with subprocess.Popen(forward, stdout=subprocess.PIPE) as command:
                try:
                    port = int(re.match(rb"127.0.0.1:(\d+) leads to", command.stdout.readline())[1])
                    assert echoed(port, b"hello ") == b"hello bye"
                finally:
                    command.send_signal(signal.SIGINT)
            assert command.returncode == 0
        finally:
            box.close()


@pytest.fixture
def app(gateway):
    with Sandbox(url=gateway.url, token=gateway.token) as box:
        result_of(box, APP)
        yield box


def visit(gateway, link, path="/", method="GET", **options):
    headers = {"Host": urllib.parse.urlsplit(link).netloc, **options.pop("headers", {})}
    return httpx.request(method, gateway.url + path, headers=headers, timeout=DEADLINE, **options)


def test_a_preview_passes_http_and_websockets_to_its_one_port(gateway, app):
    link = app.preview_url(8000)
    assert re.fullmatch(r"http://[a-z2-7]{61}\.localhost:\d+/", link)
    app.suspend()
    assert "<h1>" in visit(gateway, link).text
    body = os.urandom(3 << 20)
    assert visit(gateway, link, method="POST", content=body).content == body
    with connect(f"ws{link[4:]}count", sock=dial(urllib.parse.urlsplit(link).port)) as websocket:
        websocket.send("more")
        assert [websocket.recv(DEADLINE), websocket.recv(DEADLINE)] == ["0", "1"]
    answer = visit(gateway, app.preview_url(8001))
    assert (answer.status_code, "nothing in the kernel listens on port 8001" in answer.text) == (502, True)


def test_a_preview_reaches_no_route_and_nothing_past_its_own_origin(gateway, app):
    link, token = app.preview_url(8000), {"Authorization": f"token {gateway.token}"}
    answer = visit(gateway, link, "/api/kernels", headers=token)
    assert (answer.status_code, answer.text) == (404, visit(gateway, link, "/no-page-of-the-apps").text)
    assert gateway.http.get("/api/kernels", headers={"Origin": link.rstrip("/")}).status_code == 403
    headers = visit(gateway, link, "/wide").headers
    assert (headers["Set-Cookie"], "Clear-Site-Data" in headers) == ("a=1; Path=/", False)
    assert headers["Referrer-Policy"] == "same-origin"


def test_a_link_cannot_be_altered_and_ends_with_its_time_or_its_kernel(gateway, app):
    link = app.preview_url(8000)
    for at in range(len("http://"), len("http://") + 61):
        altered = link[:at] + ("b" if link[at] == "a" else "a") + link[at + 1 :]
        assert "not a link that this gateway has made" in visit(gateway, altered).text
    brief = app.preview_url(8000, expires=1)
    wait_for(lambda: "this link has expired" in visit(gateway, brief).text)
    with app.fork() as fork:
        link = fork.preview_url(8000)
        assert visit(gateway, link).status_code == 200
    assert visit(gateway, link).status_code == 404
