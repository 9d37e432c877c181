"""Whose saved states and datasets are, what they count for, and when they go."""

import asyncio
import contextlib
import errno
import io
import os
import shutil
import tarfile

import pytest

from fake.faults import each_step
from helpers import create, run, until, value, write_files
from warmcell import Catalog, Sandbox, errors
from warmcell._util.units import MIB
from warmcell.catalog import catalog
from warmcell.kernel import kernel as kernels
from warmcell.kernel.execute import execute
from warmcell.manager import checkpoints
from warmcell.manager.durable_host import open_host
from warmcell.models import NewFork
from warmcell.sdk import folder_tar
from warmcell.storage import pins


@pytest.fixture
def team(serve, tmp_path):
    """The arguments with which each of an admin and two owners reaches a new gateway."""
    with serve(tmp_path) as gateway:
        callers = {"admin": gateway, "ada": gateway.owner("ada"), "bob": gateway.owner("bob")}
        yield {name: {"url": gateway.url, "token": caller.token} for name, caller in callers.items()}


@pytest.fixture
def folder(tmp_path):
    write_files(tmp_path / "data", {"a.txt": "a"})
    return tmp_path / "data"


def save(where, x, name="loaded"):
    with Sandbox(**where) as box:
        box.run(f"x = {x}")
        return box.save(name)


def x_in(where, name="loaded"):
    with Sandbox(start_from=name, **where) as box:
        return box.run("x").text


def add(manager, folder, name="sales"):
    return manager.data.add_dataset("ada", name, folder_tar.stream(folder), manager.settings, by_admin=False)


def test_a_state_is_its_owners_until_an_admin_shares_it(team):
    admin, ada, bob = team.values()
    assert save(ada, 1).owner == "ada"
    for other in (bob, admin):
        with pytest.raises(errors.NotFound, match="no saved state 'loaded'; save one"):
            x_in(other)
    assert (Catalog(**bob).states(), len(Catalog(**admin).states())) == ([], 1)
    with pytest.raises(errors.Forbidden):
        Catalog(**ada).share_state("loaded")

    Catalog(**admin).share_state("loaded", owner="ada")
    assert x_in(bob) == "1"
    with pytest.raises(errors.Forbidden, match="is ada's"):
        Catalog(**bob).remove_state("loaded")
    save(bob, 2)
    assert (x_in(ada), x_in(bob), x_in(admin)) == ("1", "2", "1")
    with pytest.raises(errors.Conflict, match="ada's 'loaded' is shared already"):
        Catalog(**admin).share_state("loaded", owner="bob")
    Catalog(**admin).share_state("loaded", False, owner="ada")
    with pytest.raises(errors.NotFound):
        x_in(admin)


def test_only_an_admins_new_version_stays_shared(team, folder):
    admin, ada, bob = (Catalog(**where) for where in team.values())
    for owner, name in ((admin, "ours"), (ada, "hers")):
        owner.add_dataset(name, folder)
        admin.share_dataset(name, owner="ada" if owner is ada else None)
        assert name in [one.name for one in bob.datasets()]
        owner.add_dataset(name, folder)
    assert [one.name for one in bob.datasets()] == ["ours"]
    with pytest.raises(errors.NotFound, match="no dataset 'hers'; there is ours"):
        Sandbox(datasets=["hers"], **team["bob"])


def test_a_gateway_lists_each_state_as_a_kernelspec(gateway):
    ada, bob = gateway.owner("ada"), gateway.owner("bob")
    save({"url": ada.url, "token": ada.token}, 5, "Sales.v1")
    spec = ada.http.get("/api/kernelspecs").json()["kernelspecs"]["state-Sales.v1"]
    assert spec["spec"]["display_name"] == "Python (warmcell: Sales.v1)"
    assert ada.http.get(spec["resources"]["logo-32x32"]).status_code == 200
    session = ada.http.post(
        "/api/sessions", json={"path": "a.ipynb", "kernel": {"name": spec["name"]}}
    ).json()
    assert session["kernel"]["name"] == spec["name"]
    assert ada.execute(f"/api/kernels/{session['kernel']['id']}", "x")["text"] == "5"
    assert spec["name"] not in bob.http.get("/api/kernelspecs").text
    assert bob.http.post("/api/kernels", json={"name": spec["name"]}).status_code == 404


def test_the_command_a_program_and_the_gateway_have_one_catalog(serve, tmp_path, monkeypatch, folder):
    monkeypatch.setenv("WARMCELL_STATE_DIR", str(tmp_path / "state"))
    with serve(tmp_path) as gateway:
        Catalog().add_dataset("sales", folder)
        save({}, 3)
        assert x_in({"url": gateway.url, "token": gateway.token, "datasets": ["sales"]}) == "3"
        kernel = gateway.create(datasets=["sales"])
        Catalog().remove_dataset("sales")
        assert os.listdir(gateway.execute(kernel, "datasets['sales']")["text"].strip("'")) == ["a.txt"]
        assert gateway.owner("local").http.get("/api/states").json() == []


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"start_from": "../x"}, "a name of up to 63"),
        ({"datasets": ["/etc"]}, "a name of up to 63"),
        ({"datasets": list("abcdefghi")}, "length <= 8"),
        ({"start_from": "loaded", "memory_mib": 8192}, "has memory_mib=2048; save it from a larger"),
    ],
)
def test_a_request_that_cannot_be_met_says_why(where, options, complaint):
    save(where, 1)
    with pytest.raises(errors.InvalidInput, match=complaint):
        Sandbox(**options, **where)


def test_a_state_does_not_start_with_less_than_the_settings_insist_on():
    save({}, 1)
    with pytest.raises(errors.InvalidInput, match="needs `accelerator` to be tcg"):
        Sandbox(start_from="loaded", accelerator="kvm")


@pytest.mark.parametrize("body", [{"datasets": ["/etc"]}, {"start_from": ""}, {"name": "state-../x"}])
def test_no_request_names_a_path_of_the_hosts(gateway, body):
    assert gateway.http.post("/api/kernels", json=body).status_code == 400
    assert gateway.http.put("/api/datasets/etc", json={"path": "/etc"}).status_code == 400
    assert gateway.http.put("/api/datasets/..%2Fx", content=bytes(1024)).status_code == 400


async def test_what_cannot_be_saved_is_refused(open_manager, fake, monkeypatch):
    monkeypatch.setattr(kernels, "SUSPEND_GRACE", 0)
    async with open_manager() as manager:
        with pytest.raises(errors.InvalidInput, match="shares a notebook's project"):
            await manager.data.save(await create(manager, share_with="s"), "a", by_admin=False)
        busy = await create(manager)
        cell = asyncio.create_task(execute(busy.kernel, "while True: pass"))
        await until(lambda: busy.kernel.is_working)
        with pytest.raises(errors.Conflict, match="a cell is running"):
            await manager.data.save(busy, "a", by_admin=False)
        await busy.kernel.interrupt()
        await cell
        fake.has_old_agent = True
        with pytest.raises(errors.Unsupported, match="restart this kernel to use it"):
            await manager.data.save(await create(manager), "a", by_admin=False)
        assert list(manager.data.catalog.folder.iterdir()) == []


async def test_they_count_towards_their_owners_quota_and_shared_memory_counts_once(open_manager, folder):
    def used():
        return sum(held.stored_mib for held in manager.admission.shared_on_disk() if held.owner == "ada")

    async with open_manager() as manager:
        await run((parent := await create(manager)).kernel, f"x = __import__('os').urandom({3 * MIB})")
        entry = await manager.data.save(parent, "loaded", by_admin=False)
        children = [await create(manager, start_from="loaded") for _ in range(3)]
        assert 3 < used() < 4
        await manager.data.remove(entry)
        assert 3 < used() < 4
        for managed in (parent, *children):
            await manager.remove(managed)
        assert used() == 0

    (folder / "big").write_bytes(bytes(6 * MIB))
    async with open_manager(owner_max_stored_mib=10) as manager:
        first = await add(manager, folder)
        with pytest.raises(errors.LimitExceeded, match=r"`owner_max_stored_mib` of 10.*remove a saved state"):
            await add(manager, folder, "second")
        assert os.listdir(manager.data.catalog.folder) == [first.id]
        await manager.data.remove(first)
        await add(manager, folder, "second")


async def test_folders_count_too(open_manager, folder):
    for number in range(300):
        (folder / str(number)).mkdir()
    async with open_manager() as manager:
        assert (await add(manager, folder)).stored_bytes > MIB


async def test_a_rollback_lets_go_of_the_memory_that_forks_shared(open_manager, fake):
    async with open_manager() as manager:
        await checkpoints.create(parent := await create(manager), "before")
        fake.changed_bytes = 1 << 30
        child = await manager.fork(parent, NewFork())
        assert list(parent.kernel.folder.glob("base-*"))
        await checkpoints.roll_back(parent, "before")
        assert not list(parent.kernel.folder.glob("base-*"))

        bundle = await manager.release(child)
        next(bundle.folder.glob("base-*")).unlink()
        with pytest.raises(errors.IntegrityError, match="copy the whole folder"):
            await manager.adopt(bundle)


async def test_a_dataset_is_kept_for_a_released_kernel_and_when_its_users_cannot_be_listed(
    open_manager, folder, monkeypatch
):
    def listdir(path, real=os.listdir):
        if path.name == "released":
            raise OSError(errno.EACCES, "injected")
        return real(path)

    async with open_manager() as manager:
        entry = await add(manager, folder)
        bundle = await manager.release(await create(manager, datasets=["sales"]))
        await manager.data.remove(entry)
        with monkeypatch.context() as patch:
            patch.setattr(os, "listdir", listdir)
            manager.data.catalog.sweep()
        await manager.remove(await manager.adopt(bundle))
        assert os.listdir(manager.data.catalog.folder) == []


def test_a_programs_kernel_keeps_a_dataset_that_is_removed(tmp_path, monkeypatch, folder):
    monkeypatch.setenv("WARMCELL_STATE_DIR", str(tmp_path / "state"))
    Catalog().add_dataset("sales", folder)
    with Sandbox(datasets=["sales"]):
        Catalog().remove_dataset("sales")
        assert len(os.listdir(tmp_path / "state/catalog")) == 1
    assert os.listdir(tmp_path / "state/catalog") == []


async def test_an_owner_may_have_only_so_many(open_manager, folder, monkeypatch):
    monkeypatch.setattr(catalog, "MAX_NAMES", 1)
    async with open_manager() as manager:
        await add(manager, folder)
        await add(manager, folder)
        with pytest.raises(errors.LimitExceeded, match="may have 1 datasets"):
            await add(manager, folder, "second")


async def test_a_state_pins_its_template_until_it_goes(open_manager, template):
    async with open_manager() as manager:
        entry = await manager.data.save(await create(manager), "loaded", by_admin=False)
        place = manager.data.catalog.folder / entry.id
        assert pins.pinned(template.home, place) == set(template.paths)
        await manager.data.remove(entry)
        assert pins.pinned(template.home, place) == set()


async def test_what_cannot_be_read_is_kept_with_all_that_it_needs(open_manager, folder, caplog):
    async with open_manager() as manager:
        root, dataset = manager.data.catalog.folder, await add(manager, folder)
        user = await create(manager, datasets=["sales"])
        state = await manager.data.save(user, "loaded", by_admin=False)
        await manager.data.remove(dataset)
        await manager.remove(user)
    (root / state.id / "entry.json").write_text('{"version": 2}')
    async with open_manager() as manager:
        assert manager.data.catalog.named("states") == []
    assert sorted(os.listdir(root)) == sorted([dataset.id, state.id])
    assert "from a later warmcell" in caplog.text


def test_an_upload_that_is_cut_off_leaves_the_old_version(gateway, folder):
    def cut_off():
        member = tarfile.TarInfo("f")
        member.size = 8 * MIB
        yield member.tobuf() + bytes(5 * MIB)
        raise ConnectionAbortedError

    first = Catalog(url=gateway.url, token=gateway.token).add_dataset("cut", folder)
    with contextlib.suppress(Exception):
        gateway.http.put("/api/datasets/cut", content=cut_off())
    assert gateway.http.put("/api/datasets/cut", content=io.BytesIO(next(cut_off()))).status_code == 400
    assert first in Catalog(url=gateway.url, token=gateway.token).datasets()
    asyncio.run(until(lambda: not list(gateway.state_dir.glob("catalog/*.partial"))))


async def test_a_failure_or_a_kill_at_any_step_of_a_save_leaves_one_whole_version(
    settings, tmp_path, fake, monkeypatch
):
    async def x_of_the_state(manager):
        assert len(os.listdir(manager.data.catalog.folder)) == 1
        found = await value((child := await create(manager, start_from="loaded")).kernel, "x")
        await manager.remove(child)
        return found

    def listener(*_):
        steps.append(None)
        if failing is None:
            copies.append(shutil.copytree(tmp_path / "state/catalog", tmp_path / f"{len(copies)}/catalog"))
        elif len(steps) == failing:
            raise OSError(errno.EIO, "injected")

    monkeypatch.setattr(os, "fsync", lambda _: None)
    steps, copies = [], []
    async with open_host(tmp_path / "state", settings) as manager:
        await run((parent := await create(manager)).kernel, "x = 'first'")
        await manager.data.save(parent, "loaded", by_admin=False)
        await run(parent.kernel, "x = 'second'")
        failing = None
        with each_step(fake, monkeypatch, listener):
            await manager.data.save(parent, "loaded", by_admin=False)
        before, failures = "second", 0
        for failing in range(1, len(steps) + 1):
            await parent.kernel.recovered()
            await run(parent.kernel, f"x = {failing}")
            steps.clear()
            allowed = [failing]
            try:
                with each_step(fake, monkeypatch, listener):
                    await manager.data.save(parent, "loaded", by_admin=False)
            except errors.WarmcellError:
                allowed, failures = [before, failing], failures + 1
            manager.data.catalog.sweep()
            before = await x_of_the_state(manager)
            assert before in allowed
        assert failures > 10
    found = []
    for copy in copies:
        async with open_host(copy.parent, settings) as manager:
            found.append(await x_of_the_state(manager))
    assert found == sorted(found)
    assert set(found) == {"first", "second"}
