"""A real JupyterHub on loopback, with its proxy and its users' servers, in an environment of its own."""

import contextlib
import filecmp
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
from uv import find_uv_bin

from gateways import Server
from helpers import DEADLINE, ROOT, wait_for
from listeners import free_port

ENVIRONMENT = ROOT / ".venv/hub"

_NODE = ENVIRONMENT / "node"
_EXAMPLE_URL = "https://kernels.example.com/warmcell"


def install():
    """Bring the environment up to date with the lock files."""
    uv, lock = find_uv_bin(), ROOT / "requirements/hub.txt"
    subprocess.run(
        [uv, "venv", "-q", "--allow-existing", "--python", sys.executable, ENVIRONMENT], check=True
    )
    sync = [uv, "pip", "sync", "-q", "--python", ENVIRONMENT, "--compile-bytecode", "--require-hashes", lock]
    subprocess.run(sync, check=True)

    source, installed = Path(__file__).with_name("node"), _NODE / "installed"
    if not (installed.exists() and filecmp.cmp(source / "package-lock.json", installed, shallow=False)):
        shutil.copytree(source, _NODE, dirs_exist_ok=True)
        subprocess.run(["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"], cwd=_NODE, check=True)
        shutil.copy(source / "package-lock.json", installed)


class Hub:
    """Its address is known before it runs, since it and the gateway each need the other's."""

    def __init__(self, folder):
        self.folder, self.log = folder, folder / "hub.log"
        self.url, self._own_url, self._proxy_url = (f"http://127.0.0.1:{free_port()}" for _ in range(3))
        self.api_url = f"{self._own_url}/hub/api"
        self.service_token = secrets.token_hex(16)  # of a service that may do anything
        self.http = Server(self.api_url, self.service_token).http

    @contextlib.contextmanager
    def running(self, gateway_url):
        config = self.folder / "jupyterhub_config.py"
        config.write_text(self._configuration(gateway_url))
        path = os.pathsep.join(
            map(str, [ENVIRONMENT / "bin", _NODE / "node_modules/.bin", os.environ["PATH"]])
        )
        with self.log.open("w") as log:
            self._process = psutil.Popen(
                [ENVIRONMENT / "bin/jupyterhub", "--config", config],
                cwd=self.folder,
                env=os.environ | {"PATH": path},
                stdout=log,
                stderr=log,
            )
        try:
            wait_for(lambda: "is now running" in self.log.read_text() or self._process.poll() is not None)
            assert self._process.poll() is None, self.log.read_text()
            yield self
        finally:
            self._stop()

    def ask(self, method, path, **body):
        answer = self.http.request(method, path, json=body or None)
        assert answer.is_success, answer.text
        return answer.json() if answer.content else None

    def new_token(self, name, **options):
        """Its model, with `token` and `id`. By default it has all of its user's scopes."""
        return self.ask("POST", f"/users/{name}/tokens", note="for a test", **options)

    def spawn(self, *names):
        """These users' servers, as each reaches its own through the proxy."""
        for name in names:
            self.ask("POST", f"/users/{name}/server")
        for name in names:
            self.http.get(f"/users/{name}/server/progress")  # which ends when the start does
            assert self._server_of(name).get("ready"), self.log.read_text()
        return [UserServer(f"{self.url}/user/{name}", self.new_token(name)["token"]) for name in names]

    def stop_server(self, name):
        self.ask("DELETE", f"/users/{name}/server")
        wait_for(lambda: not self._server_of(name))

    def server_process(self, name):
        return psutil.Process(self._server_of(name)["state"]["pid"])

    def server_token(self, name):
        """What the user's server sends to the gateway."""
        return self.server_process(name).environ()["JUPYTER_GATEWAY_AUTH_TOKEN"]

    def _server_of(self, name):
        return self.ask("GET", f"/users/{name}")["servers"].get("", {})

    def _configuration(self, gateway_url):
        """The one that is shipped, and what a Hub needs beside it to run here."""
        shipped = (ROOT / "deploy/jupyterhub_config.py").read_text()
        assert _EXAMPLE_URL in shipped
        own = {
            "JupyterHub.bind_url": self.url,
            "JupyterHub.hub_bind_url": self._own_url,
            "ConfigurableHTTPProxy.api_url": self._proxy_url,
            "JupyterHub.authenticator_class": "dummy",
            "JupyterHub.spawner_class": "simple",
            "JupyterHub.tornado_settings": {"slow_spawn_timeout": 0},  # so that two start at once
            "JupyterHub.services": [{"name": "tests", "api_token": self.service_token}, {"name": "other"}],
            "JupyterHub.load_roles": [{"name": "admin", "services": ["tests"], "users": ["admin"]}],
            "Authenticator.allowed_users": {"ada", "bob", "cy", "admin"},
            "SimpleLocalProcessSpawner.home_dir_template": f"{self.folder}/{{username}}",
            "Spawner.args": ["--allow-root"],
            "Spawner.http_timeout": DEADLINE,
        }
        lines = [f"c.{name} = {value!r}" for name, value in own.items()]
        return "\n".join(["c = get_config()", *lines, shipped.replace(_EXAMPLE_URL, gateway_url)])

    def _stop(self):
        """The proxy and the servers have sessions of their own, and would outlive a Hub that has failed."""
        self.http.close()
        if self._process.poll() is None:
            started = [self._process, *self._process.children(recursive=True)]
            self._process.terminate()
            psutil.wait_procs([self._process], DEADLINE)
            for process in started:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


class UserServer(Server):
    def channels(self, kernel):
        """Under a Hub, a server takes no token from a query."""
        return super().channels(kernel, additional_headers={"Authorization": f"token {self.token}"})
