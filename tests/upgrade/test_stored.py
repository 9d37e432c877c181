"""Today's code opens all that a release stored. Each test begins from the state as the release left it."""

import ast
import hashlib
import json
import shutil

import pytest
from hosts import BACKENDS, Host
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager
from releases import RECIPE, RELEASES, TODAY, install, output
from stored import ENV, GET, KERNELSPEC, SET, UPLOAD, get, post, run, store

import clusters
from gateways import Server
from helpers import DEADLINE, output_of
from listeners import Web

pytestmark = pytest.mark.timeout(900)  # a worker's first test waits for the release's builds

AGENT_DIGEST = """
import hashlib, pathlib, warmcell_guest
modules = sorted(pathlib.Path(warmcell_guest.__file__).parent.rglob("*.py"))
hashlib.sha256(b"".join(map(pathlib.Path.read_bytes, modules))).hexdigest()
"""


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((commit, backend), id=name, marks=pytest.mark.xdist_group(name))
        for commit in RELEASES
        for backend in BACKENDS
        for name in [f"{commit}-{backend}"]
    ],
)
def upgraded(request, tmp_path_factory):
    commit, backend = request.param
    release = install(commit)
    host = Host(tmp_path_factory.mktemp(backend), release, backend)
    try:
        stored = store(host)
        host.install(TODAY)
        host.warmcell("image", "build")
        yield release, host, stored
    finally:
        shutil.rmtree(host.home)


@pytest.fixture
def release(upgraded):
    return upgraded[0]


@pytest.fixture
def host(upgraded):
    upgraded[1].restore("stopped")
    return upgraded[1]


@pytest.fixture
def stored(upgraded):
    return upgraded[2]


@pytest.fixture
def gateway(host):
    with host.gateway() as running:
        yield running


def state_of(server, kernel):
    """The variable `x`, and the file "x"."""
    return ast.literal_eval(run(server, kernel, GET))


def agent_digest(installation):
    modules = sorted((installation.source / "guest_image/warmcell_guest").rglob("*.py"))
    return repr(hashlib.sha256(b"".join(path.read_bytes() for path in modules)).hexdigest())


def test_the_release_runs_its_own_code_in_the_host_and_in_the_guest(release, host, stored, gateway):
    host_code = output(*release.python, "-c", "import warmcell; print(warmcell.__file__)", env=host.env)
    assert host_code.startswith(f"{release.environment}/")
    assert run(gateway, stored.idle, AGENT_DIGEST) == agent_digest(release)


def test_kernels_sessions_and_checkpoints_are_described_as_they_were(stored, gateway):
    listed = {f"/api/kernels/{model['id']}" for model in get(gateway, "/api/kernels")}
    assert listed == {stored.idle, stored.restarted, stored.frozen, stored.lost}
    for kernel, before in stored.models.items():
        after = get(gateway, kernel)
        assert after["name"] == before["name"]
        for key in ("state", "backend", "accelerator", "image", "owner", "created_at", "expires_at"):
            assert after["warmcell"][key] == before["warmcell"][key], key
        for key in ("size", "policy"):
            assert after["warmcell"][key].items() >= before["warmcell"][key].items()

    (checkpoint,) = get(gateway, f"{stored.idle}/checkpoints")
    assert checkpoint.items() >= stored.checkpoints[0].items()
    session = get(Server(gateway.url, stored.tokens["owner"]), f"/api/sessions/{stored.session['id']}")
    assert [session[key] for key in ("path", "name", "type")] == ["a.ipynb", "a", "notebook"]
    assert session["kernel"]["id"] == stored.session["kernel"]["id"]


def test_an_old_kernel_can_have_doors_once_it_is_restarted(host, stored):
    with Web() as web, host.gateway("--egress-allow", web.address) as gateway:
        refused = gateway.http.patch(stored.idle, json=(doors := {"allow": [web.address]}))
        assert "restart this kernel" in refused.json()["message"]
        assert state_of(gateway, stored.idle) == ("idle", "idle")
        post(gateway, f"{stored.idle}/restart")
        assert gateway.http.patch(stored.idle, json=doors).status_code == 200
        code = f"import urllib.request; urllib.request.urlopen('http://{web.address}').status"
        assert run(gateway, stored.idle, code) == "200"
        post(gateway, f"{stored.idle}/checkpoints/{stored.checkpoints[0]['name']}/rollback")
        assert run(gateway, stored.idle, "6 * 7") == "42"  # with its old agent again


def test_a_suspended_kernel_resumes_with_its_memory_files_and_env(stored, gateway):
    kernel = stored.idle
    assert post(gateway, f"{kernel}/resume")["warmcell"]["state"] == "running"
    assert state_of(gateway, kernel) == ("idle", "idle")
    assert run(gateway, kernel, "os.environ['KEY']") == repr(ENV["KEY"])

    assert gateway.http.get(f"{kernel}/files/data/upload").content == UPLOAD
    gateway.http.put(f"{kernel}/files/data/new", content=b"new").raise_for_status()
    gateway.http.delete(f"{kernel}/files/data/upload").raise_for_status()
    assert [entry["name"] for entry in get(gateway, f"{kernel}/files/data")] == ["new"]
    copied = post(gateway, f"{kernel}/execute", code="open('data/copy', 'w').write(open('data/new').read())")
    assert (copied["text"], copied["files"]) == ("3", ["data/copy"])


def test_a_frozen_cell_goes_on_and_its_client_gets_the_output(stored, gateway):
    gateway.http.put(f"{stored.frozen}/files/go").raise_for_status()
    assert state_of(gateway, stored.frozen) == ("frozen", "frozen")  # so the cell ended with no client there
    with gateway.channels(stored.frozen, session="waiting") as channels:
        assert channels.printed(stored.frozen_request).endswith("finished\n")


@pytest.mark.parametrize("backup", ["killed", "stopped"])
def test_a_kernel_that_lost_its_memory_says_so_and_has_its_files(host, stored, backup):
    host.restore(backup)
    with host.gateway() as gateway:
        assert get(gateway, stored.lost)["warmcell"]["memory_lost"]
        execution = post(gateway, f"{stored.lost}/execute", code=GET)
    assert execution["text"] == "(None, 'lost')"
    assert "memory was lost" in execution["stderr"]


@pytest.mark.parametrize("name", ["idle", "restarted"])
def test_a_kernel_is_forked_and_both_come_back_after_another_stop(host, stored, name):
    parent = getattr(stored, name)
    with host.gateway() as gateway:
        child = f"/api/kernels/{post(gateway, f'{parent}/fork')['id']}"
        assert state_of(gateway, child) == (name, name)
        run(gateway, child, SET.format("child"))
        assert state_of(gateway, parent) == (name, name)
        assert post(gateway, f"{parent}/suspend")["warmcell"]["state"] == "suspended"
    with host.gateway() as gateway:
        assert [state_of(gateway, kernel) for kernel in (parent, child)] == [(name, name), ("child", "child")]


def test_a_kernel_rolls_back_to_an_old_checkpoint_and_to_a_new_one(host, stored):
    kernel = stored.idle
    with host.gateway() as gateway:
        post(gateway, f"{kernel}/checkpoints", name="after")
        post(gateway, f"{kernel}/checkpoints/before/rollback")
        assert state_of(gateway, kernel) == ("before", "before")
        assert gateway.http.get(f"{kernel}/files/data/upload").status_code == 404
    with host.gateway() as gateway:
        post(gateway, f"{kernel}/checkpoints/after/rollback")
        assert state_of(gateway, kernel) == ("idle", "idle")
        post(gateway, f"{kernel}/checkpoints/before/rollback")
        assert state_of(gateway, kernel) == ("before", "before")


def test_a_kernel_keeps_its_backend_whatever_new_ones_get(host, stored, monkeypatch):
    own = host.backend
    monkeypatch.setattr(host, "backend", "gvisor")
    with host.gateway() as gateway:
        assert state_of(gateway, stored.idle) == ("idle", "idle")
        kernels = stored.idle, gateway.create()
        assert [get(gateway, kernel)["warmcell"]["backend"] for kernel in kernels] == [own, "gvisor"]


def test_a_restart_keeps_the_files_and_env(stored, gateway):
    for name in ("idle", "restarted"):
        post(gateway, f"{getattr(stored, name)}/restart")
        assert state_of(gateway, getattr(stored, name)) == (None, name)
    assert run(gateway, stored.idle, "import os; os.environ['KEY']") == repr(ENV["KEY"])


def test_each_token_reaches_what_it_did(host, stored, gateway):
    def statuses(name):
        http = Server(gateway.url, stored.tokens[name]).http
        own, others = (http.get(kernel) for kernel in (stored.idle, stored.restarted))
        return own.status_code, others.status_code, http.post(f"{stored.idle}/tokens", json={}).status_code

    listed = json.loads(host.warmcell("token", "list", "--json"))
    for after, before in zip(listed, stored.token_list, strict=True):
        assert after.items() >= before.items()
    assert statuses("owner") == (200, 404, 201)
    assert statuses("minted") == (200, 404, 403)
    assert statuses("revoked") == (401, 401, 401)

    host.warmcell("token", "revoke", next(token["id"] for token in listed if token["reach"] == "owner"))
    assert statuses("owner") == statuses("minted") == (401, 401, 401)


def test_a_new_kernel_starts_from_the_stored_recipe_with_the_agent_of_today(gateway):
    kernel = gateway.create(name=KERNELSPEC)
    assert get(gateway, kernel)["warmcell"]["size"]["memory_mib"] == 512
    made = "import os, sys; 'colorsys' in sys.modules, os.environ['CLONED'], open('/opt/small.toml').read()"
    assert ast.literal_eval(run(gateway, kernel, made)) == (True, "yes", RECIPE.read_text())
    assert run(gateway, kernel, AGENT_DIGEST) == agent_digest(TODAY)


def test_the_installed_kernelspec_launches(host, tmp_path):
    (tmp_path / "note").write_text("beside the notebook")
    specs = KernelSpecManager(kernel_dirs=[str(host.jupyter / "kernels")])
    manager = KernelManager(kernel_name=KERNELSPEC, kernel_spec_manager=specs)
    manager.start_kernel(env=host.env, cwd=tmp_path)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(DEADLINE)
        printed = output_of(client, "import os; print(os.environ['CLONED'], open('note').read())")
        assert printed == "yes beside the notebook\n"
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def test_prune_spares_what_the_old_kernels_need(host, stored):
    """First by the pins that the release wrote, then by today's."""
    for name in ("idle", "restarted"):
        host.warmcell("image", "prune")
        with host.gateway() as gateway:
            assert state_of(gateway, getattr(stored, name)) == (name, name)


def test_an_old_agent_runs_commands_and_has_processes_after_a_restart(stored, gateway):
    kernel, command = stored.idle, {"command": "echo $KEY $MORE", "env": {"MORE": "more"}}
    assert post(gateway, f"{kernel}/commands", **command)["stdout"].split() == [*ENV["KEY"].split(), "more"]
    refused = gateway.http.post(f"{kernel}/processes", json=command)
    assert (refused.status_code, "restart this kernel to use it" in refused.text) == (501, True)
    assert state_of(gateway, kernel) == ("idle", "idle")
    post(gateway, f"{kernel}/restart")
    assert post(gateway, f"{kernel}/processes", **command)["pid"]
    assert (run(gateway, kernel, AGENT_DIGEST), state_of(gateway, kernel)[1]) == (agent_digest(TODAY), "idle")
    post(gateway, f"{kernel}/checkpoints/before/rollback")
    assert state_of(gateway, kernel) == ("before", "before")


def test_a_cluster_imports_it_all_and_needs_the_old_key_no_more(host, stored, tmp_path):
    with clusters.servers(tmp_path) as ports, clusters.Cluster(tmp_path, ports) as cluster:
        imported = cluster.run("cluster", "import", program=host.installed.warmcell, **host.env)
        assert imported.startswith("kernels: 4,")
        flags = "--image=small", *(f"--{name}={value}" for name, value in BACKENDS[host.backend].items())
        cluster.run("cluster", "publish", program=host.installed.warmcell, **host.env)
        worker = cluster.start(*flags, real=True)
        ada = Server(worker.url, stored.tokens["owner"])
        assert (state_of(ada, stored.idle), run(ada, stored.idle, "os.environ['KEY']")) == (
            ("idle", "idle"),
            repr(ENV["KEY"]),
        )
        post(ada, f"{stored.idle}/checkpoints/before/rollback")
        assert (state_of(ada, stored.idle), state_of(worker, stored.lost)) == (
            ("before", "before"),
            (None, "lost"),
        )
        worker.http.put(f"{stored.frozen}/files/go").raise_for_status()
        assert state_of(worker, stored.frozen) == ("frozen", "frozen")
    shutil.rmtree(tmp_path)
