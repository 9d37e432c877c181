"""The gateway's HTTP routes."""

import concurrent.futures
import contextlib
import datetime
import json
import socket

import httpx
import pytest

from gateways import Gateway
from helpers import is_alive, vmms, warmcell


def test_the_ways_to_give_the_token(gateway):
    url = f"{gateway.url}/api/kernels"
    assert httpx.get(url, headers={"Authorization": f"Bearer {gateway.token}"}).json() == []
    assert httpx.get(url, params={"token": gateway.token}).json() == []
    assert httpx.get(f"{url}/nope", params={"token": gateway.token}).status_code == 404  # logged, without it
    assert httpx.get(f"{gateway.url}/healthz").status_code == 200


def test_it_can_start_nothing_but_our_vms(gateway):
    specs = gateway.http.get("/api/kernelspecs").json()
    assert specs["default"] == "warmcell"
    assert all(name.startswith("warmcell") for name in specs["kernelspecs"])
    logo = gateway.http.get(specs["kernelspecs"]["warmcell"]["resources"]["logo-64x64"])
    assert logo.content.startswith(b"\x89PNG")
    for name in ("python3", "../python3", "warmcell-../x"):
        assert gateway.http.post("/api/kernels", json={"name": name}).status_code == 404
        assert (
            gateway.http.post("/api/sessions", json={"path": "a", "kernel": {"name": name}}).status_code
            == 404
        )
    for path in (
        "/api/contents",
        "/api/terminals",
        "/tree",
        "/kernelspecs/warmcell/..%2Fpython3%2Fkernel.json",
    ):
        assert gateway.http.get(path).status_code == 404


def test_a_kernel_from_creation_to_deletion(gateway):
    with gateway.kernel(env={"KERNEL_USERNAME": "ada"}) as kernel:
        model = gateway.http.get(kernel).json()
        datetime.datetime.strptime(model["last_activity"], "%Y-%m-%dT%H:%M:%S.%fZ")
        assert (model["name"], model["execution_state"], model["connections"]) == ("warmcell", "idle", 0)
        assert list(model["warmcell"])[:7] == [
            *("state", "backend", "accelerator", "transport", "image", "owner", "suspended_bytes")
        ]
        assert [listed["id"] for listed in gateway.http.get("/api/kernels").json()] == [model["id"]]
        assert gateway.execute(kernel, "import os; x = os.environ['KERNEL_USERNAME']; 1 + 1") == {
            "status": "ok",
            "execution_count": 1,
            "stdout": "",
            "stderr": "",
            "text": "2",
            "results": [{"data": {"text/plain": "2"}, "metadata": {}, "main": True}],
            "error": None,
            "files": [],
            "truncated": False,
        }
        for action, state in [("suspend", "suspended")] * 2 + [("resume", "running")] * 2:
            model = gateway.http.post(f"{kernel}/{action}").json()
            assert (model["warmcell"]["state"], model["execution_state"]) == (state, "idle")
            assert bool(model["warmcell"]["suspended_bytes"]) == (state == "suspended")
        assert gateway.execute(kernel, "x")["text"] == "'ada'"
        assert gateway.http.post(f"{kernel}/restart").status_code == 200
        assert gateway.execute(kernel, "x")["error"]["name"] == "NameError"
    assert gateway.http.get(kernel).status_code == 404
    assert vmms(gateway.process.pid) == []


def test_execute_streams_events_and_can_be_interrupted(gateway):
    body = {"code": "import time; print('go', flush=True); time.sleep(1000)"}
    with (
        gateway.kernel() as kernel,
        gateway.http.stream(
            "POST", f"{kernel}/execute", json=body, headers={"Accept": "application/x-ndjson"}
        ) as answer,
    ):
        events = map(json.loads, answer.iter_lines())
        assert next(events) == {"type": "stdout", "text": "go\n"}
        assert gateway.http.post(f"{kernel}/interrupt").status_code == 204
        error, execution = events
    assert (error["type"], error["name"]) == ("error", "KeyboardInterrupt")
    assert (execution["type"], execution["status"], execution["stdout"]) == ("execution", "error", "go\n")


def test_a_caller_that_hangs_up_cancels_its_cell(gateway):
    body = {"code": "print(flush=True)\nwhile True: pass"}
    with gateway.kernel() as kernel:
        with gateway.http.stream(
            "POST", f"{kernel}/execute", json=body, headers={"Accept": "application/x-ndjson"}
        ):
            pass
        assert gateway.execute(kernel, "1")["text"] == "1"


@pytest.mark.parametrize(
    ("route", "body", "complaint"),
    [
        ("/api/kernels", b"{", "malformed"),
        ("/api/kernels", b'{"name": "\xff"}', "malformed"),
        ("/api/kernels", b'{"env": {"A=B": "1"}}', "$.env"),
        ("/api/kernels", b'{"env": {"A": 1}}', "$.env"),
        ("/api/kernels", b'{"env": {"A": "%s"}}' % (b"x" * 200_000), "128 KiB"),
        ("/api/sessions", b"{}", "`path`"),
        ("KERNEL/execute", b"{}", "`code`"),
        ("KERNEL/execute", b'{"code": "1", "timeout": -1}', "$.timeout"),
        ("KERNEL/execute", b'{"code": "1", "timeuot": 1}', "timeuot"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_is_refused_with_its_cause(gateway, route, body, complaint):
    with gateway.kernel() if "KERNEL" in route else contextlib.nullcontext("") as kernel:
        answer = gateway.http.post(route.replace("KERNEL", kernel), content=body)
    assert (answer.status_code, answer.json()["reason"]) == (400, "Bad Request")
    assert complaint in answer.json()["message"]


def test_sessions(gateway):
    body = {"path": "a.ipynb", "name": "a", "type": "notebook", "kernel": {"name": "warmcell"}}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        first, again = pool.map(lambda _: gateway.http.post("/api/sessions", json=body).json(), range(2))
    assert first["id"] == again["id"]
    session = f"/api/sessions/{first['id']}"
    assert gateway.http.patch(session, json={"path": "b.ipynb"}).json()["path"] == "b.ipynb"
    assert gateway.http.patch(session, json={"path": "c", "kernel": {"id": "nope"}}).status_code == 404
    changed = gateway.http.patch(session, json={"kernel": {"name": "warmcell"}}).json()
    [listed] = gateway.http.get("/api/sessions").json()
    assert (listed["path"], listed["kernel"]["id"]) == ("b.ipynb", changed["kernel"]["id"])
    assert [kernel["id"] for kernel in gateway.http.get("/api/kernels").json()] == [changed["kernel"]["id"]]
    assert changed["kernel"]["id"] != first["kernel"]["id"]
    assert gateway.http.delete(session).status_code == 204
    assert (gateway.http.get("/api/kernels").json(), gateway.http.get(session).status_code) == ([], 404)


def test_the_kernel_limit_is_exact_and_no_vm_outlives_the_gateway(template, tmp_path):
    with Gateway(tmp_path, "--max-kernels", "2") as gateway, concurrent.futures.ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda _: gateway.http.post("/api/kernels"), range(4)))
        assert sorted(answer.status_code for answer in answers) == [201, 201, 429, 429]
        running = vmms(gateway.process.pid)
    assert [is_alive(vmm) for vmm in running] == [False, False]


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = warmcell("serve", "--port", taken.getsockname()[1])
    assert (result.returncode, "choose another --ip or --port" in result.stderr) == (1, True)
