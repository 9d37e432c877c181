"""A real gateway, which E2B's clients find by their three variables."""

import contextlib
import http.server
import os
import re
import subprocess
import threading
import time

import pytest
from e2b_code_interpreter import Sandbox

os.environ |= {
    "E2B_DOMAIN": "e2b.invalid",  # so that a client which ignored the variables would reach nothing
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
os.environ.pop("E2B_DEBUG", None)


class Gateway:
    def __init__(self, folder, *flags):
        (folder / "config.toml").touch()
        self._folder, self._flags, self._port = folder, flags, "0"
        self._environment = os.environ | {
            "WARMCELL_CONFIG": str(folder / "config.toml"),
            "WARMCELL_STATE_DIR": str(folder / "state"),
        }

    def run(self, *arguments):
        return subprocess.check_output(["warmcell", *arguments], env=self._environment, text=True).strip()

    def start(self):
        command = ["warmcell", "serve", "--e2b", "--pool=0", f"--port={self._port}", *self._flags]
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                command, env=self._environment, stdout=subprocess.PIPE, stderr=log, text=True
            )
        found = re.search(r"http://\S+:(\d+)", self._process.stdout.readline())
        assert found, (self._folder / "log").read_text()
        self.url, self._port = found[0], found[1]

    def stop(self, *, kill=False):
        self._process.kill() if kill else self._process.terminate()
        self._process.communicate(timeout=120)
        assert "Traceback" not in (log := (self._folder / "log").read_text()), log


@pytest.fixture(scope="session")
def listener():
    """The only address that a sandbox may be allowed."""

    class Hello(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(204)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.2", 0), Hello) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.2:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="session", autouse=True)
def gateway(tmp_path_factory, listener):
    gateway = Gateway(tmp_path_factory.mktemp("gateway"), f"--egress-allow={listener}")
    gateway.start()
    key = gateway.run("token", "create", "--e2b", "ada")
    os.environ |= {"E2B_API_URL": gateway.url, "E2B_SANDBOX_URL": gateway.url, "E2B_API_KEY": key}
    yield gateway
    gateway.stop()


@pytest.fixture
def create():
    """Makes sandboxes, and kills them after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *template, **options: stack.enter_context(Sandbox.create(*template, **options))


@pytest.fixture(scope="module")
def box():
    with Sandbox.create(timeout=3600, envs={"GREETING": "hello"}) as sandbox:
        yield sandbox


@pytest.fixture
def wait_for():
    def wait_for(condition):
        while not (found := condition()):  # pytest's timeout ends it
            time.sleep(0.1)
        return found

    return wait_for
