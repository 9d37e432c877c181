"""Has a release store one of everything, through its command and its routes."""

import contextlib
import dataclasses
import json

from gateways import Server

ENV = {"KEY": "hush-hush"}
UPLOAD = bytes(range(256)) * 4096
KERNELSPEC = "warmcell-small"

SET = """
import os
x = {0!r}
with open("x", "w") as file:
    file.write(x)
    file.flush()
    os.fsync(file)
"""
GET = "globals().get('x'), open('x').read()"

_WAIT_FOR_GO = """
import os, time
print("waiting", flush=True)
while not os.path.exists("go"):
    time.sleep(0.2)
print("finished")
"""


@dataclasses.dataclass(init=False)
class Stored:
    """A kernel is given by its route. Each has set `x`, and the file "x", to its name here."""

    idle: str  # ada's; it has ENV, UPLOAD, a session, and the checkpoint "before", at which `x` is "before"
    restarted: str  # so its files are on the VM's second disk
    frozen: str  # by SIGTERM, in a cell that waits for the file "go"
    lost: str  # its gateway was killed while it ran
    frozen_request: str  # the cell's msg_id, from the WebSocket session "waiting"
    session: dict
    models: dict[str, dict]  # of the kernels that were suspended on request
    checkpoints: list[dict]
    tokens: dict[str, str]  # owner, minted and revoked
    token_list: list[dict]


def store(host):
    """Leaves two backups: "killed", with the lost kernel alone, and "stopped", with everything."""
    stored = Stored()
    host.warmcell("image", "build")
    host.warmcell("kernelspec", "install", "--image", "small")

    with host.gateway() as gateway:
        stored.lost = _kernel(gateway, "lost")
        assert get(gateway, stored.lost)["warmcell"]["backend"] == host.backend
        gateway.kill()
    host.back_up("killed")

    with contextlib.ExitStack() as sockets, host.gateway() as gateway:
        stored.tokens = {"owner": host.warmcell("token", "create", "ada")}
        _store_idle(stored, Server(gateway.url, stored.tokens["owner"]))
        _store_revoked(stored, host)

        stored.restarted = _kernel(gateway, "before its restart")
        post(gateway, f"{stored.restarted}/restart")
        run(gateway, stored.restarted, SET.format("restarted"))
        stored.models = {
            kernel: post(gateway, f"{kernel}/suspend") for kernel in (stored.idle, stored.restarted)
        }

        stored.frozen = _kernel(gateway, "frozen")
        channels = sockets.enter_context(gateway.channels(stored.frozen, session="waiting"))
        stored.frozen_request = channels.execute(_WAIT_FOR_GO)
        channels.next("stream")
    stored.token_list = json.loads(host.warmcell("token", "list", "--json"))
    host.back_up("stopped")
    return stored


def get(server, route):
    return _answer(server.http.get(route))


def post(server, route, **body):
    return _answer(server.http.post(route, json=body))


def run(server, kernel, code):
    """The text of a cell's result. The cell must succeed."""
    execution = post(server, f"{kernel}/execute", code=code)
    assert execution["status"] == "ok", execution
    return execution["text"]


def _answer(response):
    assert response.is_success, response.text
    return response.json()


def _kernel(server, x, **body):
    kernel = server.create(**body)
    run(server, kernel, SET.format(x))
    return kernel


def _store_idle(stored, ada):
    stored.idle = kernel = _kernel(ada, "before", env=ENV, suspended_ttl=86_400)
    stored.checkpoints = [post(ada, f"{kernel}/checkpoints", name="before")]
    run(ada, kernel, SET.format("idle"))
    ada.http.put(f"{kernel}/files/data/upload", content=UPLOAD).raise_for_status()
    choice = {"id": kernel.rpartition("/")[2]}
    stored.session = post(ada, "/api/sessions", path="a.ipynb", name="a", type="notebook", kernel=choice)
    stored.tokens["minted"] = post(ada, f"{kernel}/tokens")["token"]


def _store_revoked(stored, host):
    stored.tokens["revoked"] = host.warmcell("token", "create", "bob")
    tokens = json.loads(host.warmcell("token", "list", "--json"))
    host.warmcell("token", "revoke", next(token["id"] for token in tokens if token["owner"] == "bob"))
