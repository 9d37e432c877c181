"""A real `warmcell serve`, and a WebSocket client that frames messages with Jupyter Server's own code."""

import contextlib
import functools
import json
import re
import signal
import socket
import subprocess
import urllib.parse
from pathlib import Path

import httpx
from click.testing import CliRunner
from jupyter_client.jsonutil import json_default
from jupyter_client.session import Session
from jupyter_server.services.kernels.connection import base as framing
from websockets.sync import client

from helpers import DEADLINE, WARMCELL, wait_for
from warmcell.cli import main

V1 = "v1.kernel.websocket.jupyter.org"

# With no pings of its own, whose answers would wait behind output that a test has yet to read.
connect = functools.partial(client.connect, open_timeout=DEADLINE, ping_interval=None)


class Server:
    """Anything that speaks Jupyter's kernel API."""

    def __init__(self, url, token, **options):
        self.url, self.token = url, token
        self.http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"token {token}"} if token else {},
            timeout=DEADLINE,
            **{"verify": False, **options},  # loading the system's certificates takes longer than most tests
        )

    def create(self, **body):
        created = self.http.post("/api/kernels", json=body)
        assert created.status_code == 201, created.text
        return f"/api/kernels/{created.json()['id']}"

    def execute(self, kernel, code, **body):
        return self.http.post(f"{kernel}/execute", json={"code": code, **body}).json()

    def state(self, kernel):
        return self.http.get(kernel).json()["warmcell"]["state"]

    @contextlib.contextmanager
    def kernel(self, **body):
        path = self.create(**body)
        try:
            yield path
        finally:
            self.http.delete(path)

    @contextlib.contextmanager
    def channels(self, kernel, session="s", protocol=None, **options):
        url = f"{self.url.replace('http', 'ws', 1)}{kernel}/channels?session_id={session}&token={self.token}"
        with connect(
            url, subprotocols=protocol and [protocol], max_size=None, close_timeout=1, **options
        ) as websocket:
            assert websocket.subprotocol == protocol
            yield Channels(websocket)


class Gateway(Server):
    """Another on the same `folder` finds this one's kernels."""

    def __init__(self, folder, *flags, program=WARMCELL, launch=None, token=None, **options):
        flags += ("--token", token) if token else ()
        self.log, self.state_dir = folder / "gateway.log", folder / "state"
        with self.log.open("w") as log:
            command = [*program, "serve", "--port", "0", "--state-dir", self.state_dir, *flags]
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=subprocess.PIPE, stderr=log, text=True, **(launch or {})
            )
        banner = self.process.stdout.readline() + self.process.stdout.readline()
        assert "serving" in banner, self.log.read_text()
        token = token or re.search(r"token: (\S+)", banner)[1]
        super().__init__(re.search(r"https?://\S+", banner)[0], token, **options)
        self.exit_code = 0  # that it is expected to end with

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        self.process.communicate(timeout=DEADLINE)
        assert "Traceback" not in self.log.read_text(), self.log.read_text()
        assert self.process.returncode == self.exit_code
        assert self.token not in self.log.read_text()

    def kill(self):
        self.exit_code = -signal.SIGKILL
        self.process.kill()
        self.process.wait()

    def tokens(self, *arguments):
        result = CliRunner().invoke(main, ["token", *arguments, "--state-dir", str(self.state_dir)])
        assert result.exit_code == 0, result.output
        return result.stdout.strip()

    def owner(self, *arguments):
        return Server(self.url, self.tokens("create", *arguments))

    def metric(self, name):
        return float(
            re.search(rf"^{re.escape(name)} (\S+)$", self.http.get("/metrics").text, re.MULTILINE)[1]
        )


def begin_request(server, line, length):
    """A connection on which a request's headers have been sent, and none of its body."""
    address = urllib.parse.urlsplit(server.url)
    connection = socket.create_connection((address.hostname, address.port), DEADLINE)
    headers = f"Host: localhost\r\nAuthorization: token {server.token}\r\nContent-Length: {length}"
    connection.sendall(f"{line} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
    return connection


def wait_until_read(connection):
    """Wait until a server on this host has read all that was sent to it, so that neither end has a queue."""
    ports = {f"{port:04X}" for _, port in (connection.getsockname(), connection.getpeername())}

    def queues():
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
        return [row[4] for row in rows if {row[1][-4:], row[2][-4:]} == ports]

    wait_for(lambda: queues() == ["00000000:00000000"] * 2)


class Channels:
    def __init__(self, websocket):
        self.socket = websocket
        self.session = Session()

    def send(self, kind, content, channel="shell", buffers=()):
        message = self.session.msg(kind, content)
        if self.socket.subprotocol == V1:
            parts = [
                self.session.pack(message[key]) for key in ("header", "parent_header", "metadata", "content")
            ]
            self.socket.send(framing.serialize_msg_to_ws_v1([*parts, *buffers], channel))
        elif buffers:
            self.socket.send(
                framing.serialize_binary_message({**message, "channel": channel, "buffers": buffers})
            )
        else:
            self.socket.send(json.dumps({**message, "channel": channel}, default=json_default))
        return message["msg_id"]

    def execute(self, code, **options):
        return self.send("execute_request", {"code": code, "silent": False, **options})

    def receive(self):
        frame = self.socket.recv(DEADLINE)
        if self.socket.subprotocol != V1:
            return json.loads(frame) if isinstance(frame, str) else framing.deserialize_binary_message(frame)
        channel, parts = framing.deserialize_msg_from_ws_v1(frame)
        message = dict(
            zip(("header", "parent_header", "metadata", "content"), map(json.loads, parts[:4]), strict=True)
        )
        return {
            **message,
            "msg_type": message["header"]["msg_type"],
            "channel": channel,
            "buffers": parts[4:],
        }

    def next(self, kind, **content):
        while True:
            message = self.receive()
            if message["msg_type"] == kind and content.items() <= message["content"].items():
                return message

    def printed(self, request):
        pieces = []
        while True:
            message = self.receive()
            if message["parent_header"].get("msg_id") == request:
                if message["content"].get("execution_state") == "idle":
                    return "".join(pieces)
                pieces.append(message["content"].get("text", ""))
