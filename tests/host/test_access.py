"""Every route, against every kind of caller."""

import pytest
from websockets.exceptions import InvalidStatus

from gateways import Server
from warmcell.server.app import ROUTES
from warmcell.server.operations import operations_of

K, S = "/api/kernels/{id}", "/api/sessions/{session}"
P = K + "/processes/{process}"

# The kernel and the session are ada's. `minted` has a token for that kernel, and `elsewhere` for another of
# hers. A caller with no token, or with a wrong, expired or revoked one, gets 401 unless the route is public.
CALLERS = ("ada", "bob", "admin", "minted", "elsewhere")
TABLE = {
    ("GET", "/"): "public",
    ("GET", "/static/{filename}"): "public",
    ("GET", "/healthz"): "public",
    ("GET", "/readyz"): "public",
    ("GET", "/api"): "public",
    ("GET", "/api/openapi.json"): "public",
    ("GET", "/metrics"): (403, 403, 200, 403, 403),
    ("GET", "/api/caller"): (200, 200, 200, 200, 200),
    ("GET", "/api/usage"): (403, 403, 200, 403, 403),
    ("GET", "/api/workers"): (403, 403, 200, 403, 403),
    ("GET", "/api/kernelspecs"): (200, 200, 200, 200, 200),
    ("GET", "/api/kernelspecs/{name}"): (200, 200, 200, 200, 200),
    ("GET", "/kernelspecs/{name}/{filename}"): (200, 200, 200, 200, 200),
    ("GET", "/api/kernels"): (200, 200, 200, 200, 200),
    ("POST", "/api/kernels"): (201, 201, 201, 403, 403),
    ("GET", K): (200, 404, 200, 200, 404),
    ("PATCH", K): (200, 404, 200, 403, 404),
    ("DELETE", K): (204, 404, 204, 403, 404),
    ("POST", f"{K}/interrupt"): (204, 404, 204, 204, 404),
    ("POST", f"{K}/restart"): (200, 404, 200, 200, 404),
    ("POST", f"{K}/suspend"): (200, 404, 200, 200, 404),
    ("POST", f"{K}/resume"): (200, 404, 200, 200, 404),
    ("POST", f"{K}/fork"): (201, 404, 201, 403, 404),
    ("POST", f"{K}/execute"): (200, 404, 200, 200, 404),
    ("POST", f"{K}/shutdown"): (204, 404, 204, 204, 404),
    ("POST", f"{K}/signal"): (204, 404, 204, 204, 404),
    ("POST", f"{K}/commands"): (200, 404, 200, 200, 404),
    ("POST", f"{K}/packages"): (400, 404, 400, 400, 404),  # the caller is let in, and names a path
    ("GET", f"{K}/processes"): (200, 404, 200, 200, 404),
    ("POST", f"{K}/processes"): (201, 404, 201, 201, 404),
    ("GET", P): (200, 404, 200, 200, 404),
    ("DELETE", P): (204, 404, 204, 204, 404),
    ("GET", f"{P}/output"): (200, 404, 200, 200, 404),
    ("POST", f"{P}/stdin"): (204, 404, 204, 204, 404),
    ("POST", f"{P}/wait"): (200, 404, 200, 200, 404),
    ("POST", f"{P}/signal"): (204, 404, 204, 204, 404),
    ("POST", f"{P}/resize"): (204, 404, 204, 204, 404),
    ("POST", f"{K}/tokens"): (201, 404, 201, 403, 404),
    ("GET", f"{K}/channels"): (101, 404, 101, 101, 404),
    ("GET", f"{K}/ports/{{port}}"): (400, 404, 400, 400, 404),  # let in, and it is no WebSocket
    ("POST", f"{K}/ports/{{port}}/previews"): (201, 404, 201, 403, 404),
    ("POST", f"{K}/save"): (201, 404, 201, 403, 404),
    ("GET", "/api/states"): (200, 200, 200, 403, 403),
    ("GET", "/api/datasets"): (200, 200, 200, 403, 403),
    ("PUT", "/api/datasets/{name}"): (400, 400, 400, 403, 403),  # let in, and it is no tar
    **{  # each names ada as its owner
        (method, f"/api/{kind}/{{name}}"): statuses
        for kind in ("states", "datasets")
        for method, statuses in (("PATCH", (403, 403, 204, 403, 403)), ("DELETE", (204, 403, 204, 403, 403)))
    },
    ("GET", f"{K}/checkpoints"): (200, 404, 200, 200, 404),
    ("POST", f"{K}/checkpoints"): (201, 404, 201, 201, 404),
    ("DELETE", f"{K}/checkpoints/{{name}}"): (204, 404, 204, 204, 404),
    ("POST", f"{K}/checkpoints/{{name}}/rollback"): (200, 404, 200, 200, 404),
    ("GET", f"{K}/files/{{path}}"): (200, 404, 200, 200, 404),
    ("PUT", f"{K}/files/{{path}}"): (204, 404, 204, 204, 404),
    ("DELETE", f"{K}/files/{{path}}"): (204, 404, 204, 204, 404),
    ("GET", f"{K}/file"): (200, 404, 200, 200, 404),
    ("PUT", f"{K}/file"): (204, 404, 204, 204, 404),
    ("DELETE", f"{K}/file"): (204, 404, 204, 204, 404),
    ("GET", f"{K}/glance"): (200, 404, 200, 200, 404),
    ("GET", f"{K}/stat"): (200, 404, 200, 200, 404),
    ("POST", f"{K}/mkdir"): (204, 404, 204, 204, 404),
    ("POST", f"{K}/move"): (204, 404, 204, 204, 404),
    ("POST", f"{K}/share/refresh"): (204, 404, 204, 204, 404),
    ("POST", f"{K}/share/changes"): (200, 404, 200, 200, 404),
    ("GET", "/api/sessions"): (200, 200, 200, 200, 200),
    ("POST", "/api/sessions"): (201, 404, 201, 403, 403),  # on that kernel
    ("GET", S): (200, 404, 200, 404, 404),
    ("PATCH", S): (200, 404, 200, 404, 404),
    ("DELETE", S): (204, 404, 204, 404, 404),
}


def test_every_route_has_a_row():
    assert set(TABLE) == {
        (method, path) for path, handler in ROUTES.items() for method in operations_of(handler)
    }


@pytest.fixture(scope="module")
def callers(gateway):
    ada, revoked = gateway.owner("ada"), gateway.owner("ada", "--admin")
    gateway.tokens("revoke", revoked.token.split("_")[1])
    strangers = [
        revoked,
        gateway.owner("ada", "--expires", "0.001"),
        Server(gateway.url, ada.token[:-1]),
        Server(gateway.url, None),
    ]
    elsewhere = Server(gateway.url, ada.http.post(f"{ada.create()}/tokens").json()["token"])
    return {
        "ada": ada,
        "bob": gateway.owner("bob"),
        "admin": gateway.owner("root", "--admin"),
        "elsewhere": elsewhere,
    }, strangers


def attach(ada, path):
    """A kernel with whatever the route speaks of, and the route's URL."""
    session = ada.http.post("/api/sessions", json={"path": "Untitled.ipynb"}).json()
    kernel = K.format(id=session["kernel"]["id"])
    if path.endswith(("/file", "/stat")):
        path += "?path=f"
    if path.endswith("/glance"):
        path += "?path="
    if path.endswith(("{path}", "path=f", "/move")):
        ada.http.put(f"{kernel}/files/f", content=b"x")
    if "checkpoints/" in path:
        ada.http.post(f"{kernel}/checkpoints", json={"name": "warmcell"})
    if path.startswith(("/api/states/", "/api/datasets/")):
        ada.http.post(f"{kernel}/save", json={"name": "warmcell"})
        ada.http.put("/api/datasets/warmcell", content=bytes(1024))
        path += "?owner=ada"
    names = {"name": "warmcell", "filename": "app.js" if "static" in path else "logo-32x32.png", "path": "f"}
    if "{process}" in path:
        names["process"] = ada.http.post(f"{kernel}/processes", json={"command": "cat"}).json()["id"]
    return kernel, path.format(id=session["kernel"]["id"], session=session["id"], port=80, **names)


def call(caller, method, url, kernel):
    if url.endswith("/channels"):
        try:
            with caller.channels(kernel):
                return 101, ""
        except InvalidStatus as refusal:
            return refusal.response.status_code, ""
    bodies = {
        "execute": {"code": "1"},
        "commands": {"command": "true"},
        "processes": {"command": "true"},
        "packages": {"packages": ["./a.whl"]},
        "mkdir": {"path": "d"},
        "move": {"source": "f", "target": "f"},
        "signal": {"number": 18},
        "checkpoints": {"name": "c"},
        "save": {"name": "s"},
        "warmcell?owner=ada": {"shared": False},
        "sessions": {"path": "b", "kernel": {"id": kernel[13:]}},
    }
    answer = caller.http.request(
        method, url, json=None if method == "GET" else bodies.get(url.rpartition("/")[2], {})
    )
    return answer.status_code, answer.text


@pytest.mark.parametrize(("method", "path"), TABLE)
def test_who_may_call(gateway, callers, method, path):
    known, strangers = callers
    expected = TABLE[method, path]
    before = {kernel["id"] for kernel in gateway.http.get("/api/kernels").json()}
    kernel, url = attach(known["ada"], path)
    for stranger in strangers:
        assert call(stranger, method, url, kernel)[0] == (200 if expected == "public" else 401)
    for name, status in zip(CALLERS, [200] * 5 if expected == "public" else expected, strict=True):
        if method == "DELETE":
            kernel, url = attach(known["ada"], path)
        caller = known.get(name) or Server(
            gateway.url, known["ada"].http.post(f"{kernel}/tokens").json()["token"]
        )
        found, text = call(caller, method, url, kernel)
        assert (name, found) == (name, status), text
        if (method, path) in (("GET", "/api/kernels"), ("GET", "/api/sessions")):
            sees = name in ("ada", "admin") or (name == "minted" and "kernels" in path)
            assert (name, kernel[13:] in text) == (name, sees)
    for kernel in gateway.http.get("/api/kernels").json():
        if kernel["id"] not in before:
            gateway.http.delete(K.format(**kernel))
