"""E2B's routes against every kind of caller, and the leases of sandboxes."""

import json

import httpx
import pytest

from helpers import DEADLINE, wait_for
from warmcell.server.e2b import ROUTES, rpc
from warmcell.server.operations import operations_of

S, F, P = "/sandboxes/{id}", "/filesystem.Filesystem/", "/process.Process/"
KEEPER = "server.e2b.sandboxes"
STREAMS = (f"{P}Start", f"{P}Connect", f"{P}StreamInput", f"{F}WatchDir")
BODY = {
    "timeout": 600,
    "pausedRetentionSeconds": 3600,
    **dict.fromkeys(("path", "source", "destination"), "f"),
    "watcherId": "none",
    "process": {"cmd": "true", "pid": 9},
    "pty": {},
    "input": {},
    "signal": "SIGNAL_SIGKILL",
    "code": "1",
}

# The sandbox is ada's. For the control plane, callers have API keys: `minted` is one for that kernel alone.
KEYS = ("ada", "bob", "admin", "minted")
CONTROL = {
    **{("GET", path): (200, 200, 200, 403) for path in ("/sandboxes", "/v2/sandboxes", "/snapshots")},
    **{("POST", path): (201, 201, 201, 403) for path in ("/sandboxes", "/v2/sandboxes")},
    **{
        route: (status, 404, status, 403)
        for route, status in {
            ("GET", S): 200,
            ("DELETE", S): 204,
            ("POST", f"{S}/connect"): 200,
            ("POST", f"/v2{S}/connect"): 200,
            ("POST", f"{S}/resume"): 200,
            ("POST", f"{S}/pause"): 204,
            ("POST", f"{S}/timeout"): 204,
            ("PUT", f"{S}/paused-retention"): 204,
            ("PUT", f"{S}/network"): 204,
            ("POST", f"{S}/fork"): 201,
            ("GET", f"{S}/metrics"): 200,
            ("POST", f"{S}/snapshots"): 201,
        }.items()
    },
    ("DELETE", "/templates/{path}"): (204, 404, 404, 403),  # ada's snapshot
    **{
        (method, f"/{name}/{{path}}"): (501, 501, 501, 403)
        for name in ("templates", "v2/templates", "v3/templates", "volumes", "secrets")
        for method in ("GET", "POST", "PUT", "PATCH", *["DELETE"] * ("templates" not in name))
    },
}
# What the sandbox's own access token gets. Any other caller gets 401, even with the owner's API key.
IN_SANDBOX = {
    ("GET", "/health"): 204,
    ("GET", "/files"): 200,
    ("POST", "/files"): 200,
    **{("POST", F + name): 200 for name in ("Stat", "Move", "Remove")},
    **{("POST", F + name): 400 for name in ("ListDir", "MakeDir", "CreateWatcher")},  # it is no folder
    **{("POST", F + name): 404 for name in ("GetWatcherEvents", "RemoveWatcher")},
    **{("POST", P + name): 404 for name in ("Update", "SendInput", "CloseStdin", "SendSignal")},
    **{("POST", path): 200 for path in (*STREAMS, f"{P}List", "/execute")},
    ("GET", "/contexts"): 200,
    ("POST", "/contexts"): 500,  # let in, and the fake guest runs no helper
    ("DELETE", "/contexts/{name}"): 400,  # it is the default one
    ("POST", "/contexts/{name}/restart"): 200,
}


class Client:
    def __init__(self, gateway, key=None, headers=None):
        self.key = key
        headers = headers or ({"X-API-KEY": key} if key else {})
        self.http = httpx.Client(base_url=gateway.url, headers=headers, timeout=DEADLINE, verify=False)

    def create(self, headers=None, **body):
        created = self.http.post("/v2/sandboxes", json=body, headers=headers)
        assert created.status_code == 201, created.text
        return created.json()

    def state(self, sandbox):
        return self.http.get(at(sandbox)).json().get("state")

    def call(self, method, path, sandbox):
        url = path.format(id=sandbox["sandboxID"], path="saved", name="python")
        content = rpc.envelope(BODY) if path in STREAMS else json.dumps(BODY)
        headers = {"Content-Type": "application/json"}
        return self.http.request(method, url, params={"path": "f"}, content=content, headers=headers)


def at(sandbox):
    return S.format(id=sandbox["sandboxID"])


def kernel_of(sandbox):
    return f"/api/kernels/{sandbox['sandboxID']}"


def within(gateway, sandbox, **headers):
    return Client(gateway, headers={"X-Access-Token": sandbox["envdAccessToken"], **headers})


def owner(gateway, *arguments):
    return Client(gateway, gateway.tokens("create", "--e2b", *arguments))


def revoke(gateway, client):
    gateway.tokens("revoke", client.key[4:16])
    return client


@pytest.fixture(scope="module")
def gateway(serve, tmp_path_factory):
    with serve(tmp_path_factory.mktemp("gateway"), "--e2b", "--egress-allow=*.example.com") as running:
        yield running


@pytest.fixture(scope="module")
def owners(gateway):
    return {
        "ada": owner(gateway, "ada"),
        "bob": owner(gateway, "bob"),
        "admin": owner(gateway, "root", "--admin"),
    }


@pytest.fixture
def ada(gateway, owners):
    yield owners["ada"]
    for kernel in gateway.http.get("/api/kernels").json():
        gateway.http.delete(f"/api/kernels/{kernel['id']}")


def test_every_route_has_a_row():
    served = {(method, path) for path, handler in ROUTES.items() for method in operations_of(handler)}
    assert {*CONTROL, *IN_SANDBOX} == served


def test_there_are_none_without_the_flag(serve, tmp_path):
    with serve(tmp_path) as plain:
        assert Client(plain, plain.token).http.get("/v2/sandboxes").status_code == 404


@pytest.mark.parametrize(("method", "path"), CONTROL)
def test_who_may_call_the_control_plane(gateway, owners, ada, method, path):
    sandbox = ada.create()
    for key in (None, ada.key[:-1], sandbox["envdAccessToken"], revoke(gateway, owner(gateway, "ada")).key):
        assert Client(gateway, key).call(method, path, sandbox).status_code == 401
    for name, status in zip(KEYS, CONTROL[method, path], strict=True):
        sandbox = ada.create()
        if method == "DELETE":
            ada.http.post(f"{at(sandbox)}/snapshots", json={"name": "saved"})
        minted = gateway.http.post(f"{kernel_of(sandbox)}/tokens").json()["token"]
        answer = (owners.get(name) or Client(gateway, minted)).call(method, path, sandbox)
        assert (name, answer.status_code) == (name, status), answer.text
        if method == "GET" and path.endswith("/sandboxes"):
            assert (sandbox["sandboxID"] in answer.text) == (name in ("ada", "admin"))


@pytest.mark.parametrize(("method", "path"), IN_SANDBOX)
def test_who_may_call_into_a_sandbox(gateway, ada, method, path):
    sandbox, other, leaving = ada.create(), ada.create(), owner(gateway, "ada")
    id, token = sandbox["sandboxID"], sandbox["envdAccessToken"]
    forged = {"envdAccessToken": other["envdAccessToken"].replace(other["sandboxID"], id)}
    of_revoked_key = leaving.http.post(f"{at(sandbox)}/connect").json()
    revoke(gateway, leaving)
    strangers = [
        Client(gateway, headers={"E2b-Sandbox-Id": id}),
        Client(gateway, headers={"E2b-Sandbox-Id": id, "X-API-KEY": ada.key, "X-Access-Token": ada.key}),
        within(gateway, other, **{"E2b-Sandbox-Id": id}),
        within(gateway, forged),
        within(gateway, of_revoked_key),
    ]
    assert [stranger.call(method, path, sandbox).status_code for stranger in strangers] == [401] * 5
    inside = Client(gateway, headers={"E2B-Traffic-Access-Token": token})
    inside.call("POST", "/files", sandbox)
    answer = inside.call(method, path, sandbox)
    assert answer.status_code == IN_SANDBOX[method, path], answer.text
    for step in (f"{at(sandbox)}/pause", None):
        ada.http.post(step) if step else ada.http.delete(at(sandbox))
        answer = inside.call(method, path, sandbox)
        assert (answer.status_code, "was not found" in answer.json()["message"]) == (502, True)


def test_an_access_token_opens_none_of_our_own_routes(gateway, ada):
    sandbox = ada.create()
    headers = {"Authorization": f"token {sandbox['envdAccessToken']}"}
    assert gateway.http.get(kernel_of(sandbox), headers=headers).status_code == 401


def test_a_kernel_of_another_door_is_no_sandbox(gateway, ada):
    sandbox, admin = ada.create(), Client(gateway, gateway.token)
    fork = gateway.http.post(f"{kernel_of(sandbox)}/fork").json()["id"]
    others = [fork, gateway.create()[13:], gateway.create(labels={"e2b.lease": '{"version": 2}'})[13:]]
    assert [one["sandboxID"] for one in admin.http.get("/v2/sandboxes").json()] == [sandbox["sandboxID"]]
    assert [admin.http.delete(f"/sandboxes/{id}").status_code for id in others] == [404] * 3


def test_leases_outlive_the_gateway(serve, tmp_path):
    with serve(tmp_path, "--e2b") as first:
        ada = owner(first, "ada")
        killed, paused, kept = ada.create(), ada.create(autoPause=True), ada.create()
        for sandbox in (killed, paused):  # as if their time ran out while no gateway was running
            labels = first.http.get(kernel_of(sandbox)).json()["warmcell"]["labels"]
            labels["e2b.lease"] = json.dumps(json.loads(labels["e2b.lease"]) | {"ends": 0})
            first.http.patch(kernel_of(sandbox), json={"labels": labels})
    with serve(tmp_path, "--e2b", constants={f"{KEEPER}:_GRACE": 600}) as patient:
        assert Client(patient, ada.key).state(killed) == "running"
    with serve(tmp_path, "--e2b", constants={f"{KEEPER}:_GRACE": 0}) as second:
        wait_for(lambda: second.http.get(kernel_of(killed)).status_code == 404)
        ada = Client(second, ada.key)
        wait_for(lambda: ada.state(paused) == "paused")
        assert within(second, kept).http.get("/health").status_code == 204
    entries = map(json.loads, (second.state_dir / "audit.jsonl").read_text().splitlines())
    expected = {
        ("expire", killed["sandboxID"]),
        ("suspend", paused["sandboxID"]),
        ("create", kept["sandboxID"]),
    }
    assert expected <= {(entry["action"], entry["kernel"]) for entry in entries if entry["owner"] == "ada"}


def test_only_traffic_wakes_a_sandbox_and_only_if_it_asked(gateway, ada):
    sandbox = ada.create(timeout=30, autoPause=True, autoResume={"enabled": True})
    assert [ada.http.post(f"{at(sandbox)}/pause").status_code for _ in range(2)] == [204, 409]
    assert within(gateway, sandbox).http.get("/health").status_code == 502
    assert [ada.call("POST", f"{S}/{name}", sandbox).status_code for name in ("timeout", "fork")] == [
        409,
        409,
    ]
    assert ada.http.get(f"{at(sandbox)}/metrics").json() == []
    assert gateway.state(kernel_of(sandbox)) == "suspended"
    assert within(gateway, sandbox).call("POST", "/execute", sandbox).status_code == 200
    assert ada.state(sandbox) == "running"


def test_one_that_slept_for_being_idle_is_running(gateway, ada):
    sandbox = ada.create()
    gateway.http.post(f"{kernel_of(sandbox)}/suspend")
    assert (ada.state(sandbox), within(gateway, sandbox).http.get("/health").status_code) == ("running", 204)


@pytest.mark.parametrize("step", ["pause", "connect"])
def test_memory_can_be_left_behind(gateway, ada, step):
    sandbox = ada.create()
    gateway.execute(kernel_of(sandbox), "x = 1")
    for name in ("pause", "connect"):
        ada.http.post(f"{at(sandbox)}/{name}", json={"memory": name != step})
    assert gateway.execute(kernel_of(sandbox), "x")["error"]["name"] == "NameError"


def test_a_paused_one_is_kept_for_its_retention(gateway, ada):
    sandbox = ada.create(pausedRetentionSeconds=1)
    assert ada.http.get(at(sandbox)).json()["expiresAt"] is None
    ada.http.post(f"{at(sandbox)}/pause")
    wait_for(lambda: gateway.http.get(kernel_of(sandbox)).status_code == 404)


def test_a_new_retention_counts_from_now(gateway, ada):
    sandbox = ada.create(pausedRetentionSeconds=3600)
    ada.http.post(f"{at(sandbox)}/pause")
    before = ada.http.get(at(sandbox)).json()["expiresAt"]
    ada.call("PUT", f"{S}/paused-retention", sandbox)
    assert ada.http.get(at(sandbox)).json()["expiresAt"] > before


def test_a_paused_one_that_another_door_wakes_is_suspended_again(serve, tmp_path):
    with serve(tmp_path, "--e2b", constants={f"{KEEPER}:_LONGEST_WAIT": 0.05}) as gateway:
        ada = owner(gateway, "ada")
        ada.http.post(f"{at(sandbox := ada.create())}/pause")
        assert gateway.http.post(f"{kernel_of(sandbox)}/resume").status_code == 200
        wait_for(lambda: gateway.state(kernel_of(sandbox)) == "suspended")


def test_connecting_never_shortens_its_time(ada):
    sandbox = ada.create(timeout=600)

    def end_after(timeout):
        ada.http.post(f"{at(sandbox)}/connect", json={"timeout": timeout})
        return ada.http.get(at(sandbox)).json()["endAt"]

    assert ada.http.get(at(sandbox)).json()["endAt"] == end_after(10) < end_after(6000)


def test_a_create_that_is_tried_again_makes_one_sandbox(ada, owners):
    first, again, bobs = (one.create({"Idempotency-Key": "k"}) for one in (ada, ada, owners["bob"]))
    assert first == again != bobs


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_pages(ada, order):
    ids, seen = [ada.create(metadata={"odd": str(n % 2)})["sandboxID"] for n in range(7)], []
    ada.http.post(f"/sandboxes/{ids[0]}/pause")
    query = {"limit": 2, "order": order, "metadata": "odd=0", "state": "running", "nextToken": ""}
    while query["nextToken"] is not None:
        page = ada.http.get("/v2/sandboxes", params=query)
        seen += [one["sandboxID"] for one in page.json()]
        query["nextToken"] = page.headers.get("X-Next-Token")
    assert seen == (ids[2::2] if order == "asc" else ids[:0:-2])
    assert [len(ada.http.get(path).json()) for path in ("/sandboxes", "/v2/sandboxes")] == [6, 7]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"templateID": "ubuntu"}, 404, "one of base, code-interpreter-v1, default"),
        ({"timeout": -1}, 400, "timeout"),
        ({"memoryMB": 65536}, 400, "no size here"),
        ({"metadata": {"e2b.lease": "x"}}, 400, "none may begin"),
        ({"metadata": dict.fromkeys(map(str, range(31)), "")}, 400, "30 keys"),
        ({"metadata": {"a": "two\nlines"}}, 400, "newline"),
        ({"pausedRetentionSeconds": 10**9}, 400, "suspended_ttl"),
        ({"network": {"allowOut": ["0.0.0.0/0"]}}, 400, "name each host"),
        ({"network": {"allowOut": ["example.org"]}}, 403, "egress_allow"),
        ({"network": {"rules": {"a.example.com": []}}}, 501, "`rules`"),
        ({"mcp": {"a": {}}}, 501, "`mcp`"),
        ({"volumeMounts": [{}]}, 501, "`volume_mounts`"),
    ],
)
def test_what_cannot_be_had_is_refused(gateway, ada, body, status, words):
    answer = ada.http.post("/v2/sandboxes", json=body)
    assert (answer.status_code, answer.json()["code"]) == (status, status), answer.text
    assert words in answer.json()["message"]
    assert gateway.http.get("/api/kernels").json() == []


def test_network_options_are_doors_within_the_operators_list(gateway, ada):
    sandbox = ada.create(network={"allowOut": ["a.example.com"]}, allow_internet_access=True)
    assert ada.http.put(f"{at(sandbox)}/network", json={"allowOut": ["example.org"]}).status_code == 403
    assert gateway.http.get(kernel_of(sandbox)).json()["warmcell"]["allow"] == ["a.example.com:443"]
    info = ada.http.get(at(sandbox)).json()
    assert (info["network"], info["allowInternetAccess"]) == ({"allowOut": ["a.example.com"]}, False)


def test_quotas_hold_and_each_fork_says_how_it_went(serve, tmp_path):
    with serve(tmp_path, "--e2b", "--owner-max-kernels=2") as gateway:
        ada = owner(gateway, "ada")
        made, refused = ada.http.post(f"{at(ada.create())}/fork", json={"count": 2}).json()
        assert (ada.state(made["sandbox"]), refused["error"]["code"]) == ("running", 429)
        answer = ada.http.post("/v2/sandboxes")
        assert (answer.status_code, answer.headers["Should-Retry"]) == (429, "false")


def test_an_upload_that_is_cut_short_leaves_the_old_file(gateway, ada):
    inside = within(gateway, ada.create()).http
    inside.post("/files?path=f", content=b"old")
    form = inside.build_request("POST", "/files", files={"file": ("f", b"new" * 100)})
    headers = {"Content-Type": form.headers["Content-Type"]}
    assert inside.post("/files", content=form.read()[:-100], headers=headers).status_code == 400
    assert inside.get("/files?path=f").content == b"old"


def test_a_compressed_form_is_refused_before_it_is_unpacked(gateway, ada):
    inside = within(gateway, ada.create()).http
    answer = inside.post("/files", files={"file": ("f", b"")}, headers={"Content-Encoding": "gzip"})
    assert (answer.status_code, "only if it is not a form" in answer.text) == (501, True)


def test_a_kept_home_cannot_share_a_project(gateway):
    with gateway.kernel(keep_home=True) as kernel:
        gateway.http.post(f"{kernel}/save", json={"name": "housed"})
    for body in ({"keep_home": True}, {"start_from": "housed"}):
        answer = gateway.http.post("/api/kernels", json={"share_with": "s", **body})
        assert (answer.status_code, "a project" in answer.text) == (400, True)
