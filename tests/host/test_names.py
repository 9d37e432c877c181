"""Names, labels, lists and sizes, on a gateway and with none."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import gc
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

import fake as fake_backend
from helpers import DEADLINE, create, is_alive, until, wait_for
from warmcell import AsyncSandbox, Catalog, Sandbox, errors
from warmcell.cli import main
from warmcell.jupyter import bridged
from warmcell.manager import sizes
from warmcell.manager.durable_host import open_host
from warmcell.models import KernelUpdate, NewKernel
from warmcell.sdk import sandbox
from warmcell.service.http import daemon
from warmcell.settings import Settings

DAEMON = [*map(str, fake_backend.WARMCELL), "daemon"]


@pytest.fixture(autouse=True)
def _fake_daemon(monkeypatch):
    monkeypatch.setattr(daemon, "COMMAND", DAEMON)
    yield
    gc.collect()  # or sandboxes that were not closed would be suspended at exit, after their gateway's end


@pytest.fixture(params=["no gateway", "gateway"])
def where(request):
    gateway = request.param == "gateway" and request.getfixturevalue("gateway")
    where = {"url": gateway.url, "token": gateway.token} if gateway else {}
    yield where
    for model in Sandbox.list(**where):
        Sandbox.connect(model.id, **where).close()


def test_a_named_kernel_keeps_its_dataset_and_can_be_saved(where, tmp_path):
    catalog = Catalog(**where)
    catalog.add_dataset("sales", tmp_path)
    with Sandbox.named("reader", datasets=["sales"], **where) as box:
        catalog.remove_dataset("sales")
    assert box.run("__import__('os').listdir(datasets['sales'])").text == "[]"
    box.save("read")
    catalog.remove_state("read")
    if not where:
        with pytest.raises(errors.InvalidInput, match="leave `state_dir` unset"):
            Sandbox.named("other", datasets=["sales"], state_dir=tmp_path)


@contextlib.contextmanager
def program(code, home):
    """Another process with the SDK. `named` opens a sandbox there."""
    start = f"""
        import os, sys
        from warmcell import Sandbox
        from warmcell.service.http import daemon
        daemon.COMMAND, named = {DAEMON!r}, Sandbox.named
    """
    command = [sys.executable, "-u", "-c", textwrap.dedent(start) + textwrap.dedent(code)]
    env = os.environ | {"WARMCELL_HOME": str(home)}
    with subprocess.Popen(
        command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        yield process


def printed(code, home):
    with program(code, home) as process:
        return process.communicate(timeout=DEADLINE)[0].split()


def daemons(home):
    log = str(home / "named/log")
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{process.pid}/fd/2") == log and process.cmdline()[-1:] == ["daemon"]:
                found.append(process)
    return found


def has_ended(process):
    """Its sockets stay open until its last thread has gone."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return not is_alive(process) and process.num_threads() <= 1
    return True


def test_a_name_finds_its_kernel_again_until_it_is_closed(where):
    with Sandbox.named("ada/chat 7", labels={"user": "ada"}, **where) as first:
        first.run("x = 1")
    assert (first.is_new, first.state) == (True, "suspended")
    with Sandbox.named("ada/chat 7", labels={"user": "bob"}, **where) as again:
        about = again.info().warmcell
        assert (again.id, again.is_new, again.run("x").text) == (first.id, False, "1")
        assert (about.alias, about.labels) == ("ada/chat 7", {"user": "ada"})
    again.close()
    assert (first.state, Sandbox.list(**where)) == ("dead", [])
    with Sandbox.named("ada/chat 7", **where) as new:
        assert new.run("x").error.name == "NameError"


def test_callers_who_race_get_one_kernel(where):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        boxes = list(pool.map(lambda n: Sandbox.named(f"race {n % 2}", **where), range(8)))
    assert [len({box.id for box in boxes[n::2]}) for n in (0, 1)] == [1, 1]
    assert (sum(box.is_new for box in boxes), len(Sandbox.list(**where))) == (2, 2)


def test_a_named_sandbox_that_is_dropped_keeps_its_kernel_and_no_connection(where):
    Sandbox.named("dropped", **where).run("x = 1")
    before = len(os.listdir("/proc/self/fd"))
    assert {Sandbox.named("dropped", **where).run("x").text for _ in range(10)} == {"1"}
    wait_for(lambda: gc.collect() is None or len(os.listdir("/proc/self/fd")) <= before)


async def test_leaving_does_not_freeze_another_callers_cell(where):
    async with AsyncSandbox.named("shared", **where) as busy:
        started = asyncio.Event()
        cell = asyncio.create_task(busy.run("print(1)\ninput()", on_stdout=lambda _: started.set()))
        await started.wait()
        async with AsyncSandbox.named("shared", **where) as passing:
            pass
        assert (await passing.info()).warmcell.state == "running"
        await passing.interrupt()
        assert (await cell).error.name == "KeyboardInterrupt"


def test_lists_are_filtered_and_paged_and_wake_none(where, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_PAGE", 2)
    boxes = [Sandbox.named(f"k{n}", labels={"user": "ab"[n % 2], "x": "1=2"}, **where) for n in range(4)]
    boxes.append(Sandbox(labels={"user": "a"}, **where))
    for box in boxes:
        box.suspend()

    def ids(**query):
        return [[box.id for box in boxes].index(model.id) for model in Sandbox.list(**query, **where)]

    assert (ids(), ids(labels={"user": "a"}), ids(labels={"user": "a", "x": "1=2"})) == (
        [0, 1, 2, 3, 4],
        [0, 2, 4],
        [0, 2],
    )
    assert (ids(name="k1"), ids(labels={"user": ""}), ids(limit=3)) == ([1], [], [0, 1, 2])
    last = boxes[1].info()
    boxes[1].close()
    assert ids(after=last, limit=2) == [2, 3]
    assert {model.warmcell.state for model in Sandbox.list(**where)} == {"suspended"}
    boxes[-1].close()


def test_a_fork_knows_its_parent_and_has_its_labels_but_not_its_name(where):
    with Sandbox.named("parent", labels={"a": "b"}, **where) as parent, parent.fork() as child:
        about = child.info().warmcell
        assert (about.parent, about.alias, about.labels) == (parent.id, None, {"a": "b"})
    assert [model.id for model in Sandbox.list(**where)] == [parent.id]


def test_a_sandbox_that_is_given_a_name_outlives_its_block(where):
    with Sandbox.named("parent", **where) as parent, parent.fork() as child:
        child.update(alias="kept")
    assert Sandbox.named("kept", **where).id == child.id


def test_an_update_changes_what_it_names_and_refuses_a_name_that_is_taken(where):
    one, other = Sandbox.named("one", labels={"a": "1"}, **where), Sandbox.named("other", **where)
    with pytest.raises(errors.Conflict, match=other.id):
        one.update(alias="other", labels={})
    about = one.update(alias="new", max_lifetime=9999).warmcell
    assert (about.alias, about.labels, about.policy["max_lifetime"]) == ("new", {"a": "1"}, 9999)
    assert (Sandbox.named("new", **where).id, Sandbox.named("one", **where).is_new) == (one.id, True)
    assert one.update(alias=None, labels={"b": "2"}).warmcell.labels == {"b": "2"}
    assert Sandbox.list(name="new", **where) == []
    one.update(idle_suspend=0.01)
    wait_for(lambda: one.state == "suspended")


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("", {}),
        (None, {}),
        ("a\n", {}),
        ("x" * 257, {}),
        ("a", {"k=": "v"}),
        ("a", {"k": 1}),
        ("a", {"": "v"}),
    ],
)
def test_a_bad_name_or_label_is_refused(name, labels):
    with pytest.raises(errors.InvalidInput):
        Sandbox.named(name, labels=labels)


def test_a_kernel_that_ends_with_its_process_cannot_be_named():
    with Sandbox() as box, pytest.raises(errors.InvalidInput, match=r"Sandbox\.named"):
        box.update(alias="late")


def test_processes_that_race_share_one_kernel_and_leave_no_daemon(tmp_path):
    home = tmp_path / ("long" * 30)
    with contextlib.ExitStack() as stack:
        code = "with named('n') as box: box.run(f'p{os.getpid()} = 1'); print(box.id, box.is_new)"
        racers = [stack.enter_context(program(code, home)) for _ in range(3)]
        ids, new = zip(*(racer.communicate(timeout=DEADLINE)[0].split() for racer in racers), strict=True)
    assert (len(set(ids)), sorted(new)) == (1, ["False", "False", "True"])
    wait_for(lambda: not daemons(home))
    total = "+".join(f"p{racer.pid}" for racer in racers)
    assert printed(f"print(named('n').run({total!r}).text)", home) == ["3"]


def test_a_caller_that_is_killed_loses_nothing(tmp_path):
    with program("named('n').run('x = 7'); print(); input()", tmp_path) as process:
        process.stdout.readline()
        [holder] = daemons(tmp_path)
        assert holder not in psutil.Process(process.pid).children(recursive=True)
        process.kill()
    wait_for(lambda: has_ended(holder))
    assert printed("print(named('n').run('x').text)", tmp_path) == ["7"]


@pytest.mark.parametrize(("number", "x"), [(signal.SIGTERM, "7"), (signal.SIGKILL, "None")])
def test_a_caller_goes_on_after_the_daemon_has_ended(tmp_path, number, x):
    code = """
        box = named('n'); box.run('x = 7'); box.files.write('f', 'kept'); print(); input()
        print(box.run('x').text, box.files.read('f').decode())
    """
    with program(code, tmp_path) as process:
        process.stdout.readline()
        [holder] = daemons(tmp_path)
        holder.send_signal(number)
        wait_for(lambda: has_ended(holder))
        assert process.communicate("\n", timeout=DEADLINE)[0].split() == [x, "kept"]


def test_each_caller_with_no_gateway_is_its_own_operator(tmp_path):
    code = """
        for name, size, ttl in (('a', 512, 1000), ('b', 4096, 0)):
            about = named(name, memory_mib=size, suspended_ttl=ttl).info().warmcell
            print(about.size['memory_mib'], about.policy['suspended_ttl'])
    """
    assert printed(code, tmp_path) == ["512", "1000.0", "4096", "0.0"]


def test_the_daemons_folder_is_made_private_and_may_be_removed(tmp_path):
    (folder := tmp_path / "named").mkdir()
    folder.chmod(0o777)
    with program("for _ in range(2): named('n').close(); print('done'); input()", tmp_path) as process:
        process.stdout.readline()
        assert folder.stat().st_mode & 0o077 == 0
        shutil.rmtree(folder)
        assert process.communicate("\n\n", timeout=DEADLINE)[0] == "done\n"
    wait_for(lambda: not daemons(tmp_path))


@pytest.mark.parametrize(("folder", "later"), [("named/state", ["docopt"]), ("gateways", ["rich"])])
async def test_a_named_kernel_keeps_its_makers_pip_allow_only_with_no_gateway(
    settings, tmp_path, folder, later
):
    ours = dataclasses.replace(settings, home=tmp_path, pip_allow=("rich",))
    for allowed in (("docopt",), ("*",)):
        async with open_host(tmp_path / folder, ours) as host:
            callers = dataclasses.replace(ours, pip_allow=allowed)
            managed, _ = await host.find_or_create("ada", "default", NewKernel(alias="n"), callers)
    assert list(managed.pip.allowed) == later


def test_a_daemon_that_cannot_start_says_why(tmp_path):
    (tmp_path / "named").mkdir()
    (tmp_path / "named/state").touch()
    with pytest.raises(errors.HostError, match=r"cannot open the named kernels in .*state"):
        Sandbox.named("n", home=tmp_path)


def test_the_command_lists_and_stops_by_name(where):
    flags = [word for name, value in where.items() for word in (f"--{name}", value)] or ["--local"]
    for name in ("first", "second"):
        Sandbox.named(name, labels={"n": name}, **where).detach()
    assert CliRunner().invoke(main, ["list", "--label", "n=second", *flags]).stdout.split()[-1] == "second"
    [first] = Sandbox.list(name="first", **where)
    Sandbox.named(first.id, **where).detach()
    for word in (first.id, first.id):  # first by its id, and then the one that has that as its name
        assert CliRunner().invoke(main, ["stop", word, *flags]).exit_code == 0
        assert Sandbox.list(name="first", **where) == []
    assert [model.warmcell.alias for model in Sandbox.list(**where)] == ["second"]


def test_over_http_names_are_each_owners_own_and_pages_are_linked(serve, tmp_path):
    with serve(tmp_path) as gateway:
        ada, bob = gateway.owner("ada"), gateway.owner("bob")
        body = {"alias": "chat", "labels": {"q": "a&b ü"}}
        answers = [one.http.post("/api/kernels", json=body) for one in (ada, ada, bob)]
        assert [answer.status_code for answer in answers] == [201, 200, 201]
        gateway.create()
        page, owners = gateway.http.get("/api/kernels", params={"label": "q=a&b ü", "limit": 1}), []
        while page.json():
            owners += [model["warmcell"]["owner"] for model in page.json()]
            page = gateway.http.get(page.links["next"]["url"])
        assert owners == ["ada", "bob"]
        assert ada.http.patch(answers[0].headers["Location"], json={"idle_suspend": 0}).status_code == 400
        tokens = ada.token
    with serve(tmp_path) as gateway:
        assert Sandbox.named("chat", url=gateway.url, token=tokens).id == answers[0].json()["id"]


async def test_an_update_that_cannot_be_saved_changes_nothing(open_manager, monkeypatch):
    async def full(*_, **__):
        raise errors.HostError("the disk is full")

    async with open_manager() as manager:
        managed = await create(manager, alias="old")
        with monkeypatch.context() as patch:
            patch.setattr(manager._store, "save", full)
            with pytest.raises(errors.HostError):
                await manager.update(managed, KernelUpdate(alias="new", labels={"a": "b"}))
        assert (managed.record.alias, managed.record.labels) == ("old", {})


@pytest.mark.parametrize(
    ("asked", "given"),
    [
        ({}, (2048, 1, 4096)),
        ({"memory_mib": 300}, (512, 2, 4096)),
        ({"memory_mib": 2048}, (2048, 1, 4096)),
        ({"memory_mib": 2049}, (4096, 2, 4096)),
        ({"cpus": 2}, (4096, 2, 4096)),
        ({"cpus": 2, "disk_mib": 5000}, (8192, 4, 9000)),
    ],
)
def test_a_request_gets_the_smallest_size_that_fits(asked, given):
    settings = sizes.grant(
        Settings.load({"sizes": "8192x4x9000, 512x2,4096X2"}), "default", NewKernel(**asked)
    )
    assert (settings.memory_mib, settings.cpus, settings.disk_mib) == given


@pytest.mark.parametrize("value", ["8G", "8192x", "8192x99", "1x2x3x4", [{"memory": 1}], [{}]])
def test_a_bad_size_is_refused_with_the_right_form(value):
    with pytest.raises(errors.InvalidInput, match="must be a list"):
        Settings.load({"sizes": value})


def test_a_gateway_gives_its_sizes_and_names_them_in_a_refusal(serve, tmp_path):
    with serve(tmp_path, "--sizes", "8192x2") as gateway:
        where = {"url": gateway.url, "token": gateway.token}
        with Sandbox(memory_mib=4096, **where) as box:
            box.restart()
            assert box.info().warmcell.size == {"memory_mib": 8192, "cpus": 2, "disk_mib": 4096}
        with pytest.raises(
            errors.InvalidInput, match=r"memory_mib=9000.*memory_mib=2048.*memory_mib=8192, cpus=2"
        ):
            Sandbox(memory_mib=9000, **where)


async def test_a_remote_notebook_gets_its_size_or_else_the_default_with_a_warning(serve, tmp_path, caplog):
    with serve(tmp_path, "--sizes", "8192") as gateway:
        for asked, given in ((4096, 8192), (9000, 2048)):
            assert not caplog.text
            settings = Settings.load({"url": gateway.url, "token": gateway.token, "memory_mib": asked})
            async with await bridged._create(settings, NewKernel()) as handle:
                assert (await handle.describe()).warmcell.size["memory_mib"] == given
    assert "no size here has memory_mib=9000" in caplog.text


async def test_another_size_leaves_the_pool_alone(open_manager):
    async with open_manager(pool=2, sizes=((("memory_mib", 4096),),)) as manager:
        await until(lambda: len(manager.pool) == 2)
        spares = list(manager.pool._spares)
        await create(manager, memory_mib=4096)
        assert list(manager.pool._spares) == spares
        assert await create(manager, memory_mib=1024) is spares[0]


def test_a_build_makes_every_size(tmp_path):
    (config := tmp_path / "config.toml").write_text("sizes = [512, {cpus = 4}]")
    env = {"WARMCELL_CONFIG": str(config)}
    assert CliRunner().invoke(main, ["image", "build", "--home", str(tmp_path)], env=env).exit_code == 0
    assert len(list(Path(tmp_path).glob("templates/*/memory"))) == 3
