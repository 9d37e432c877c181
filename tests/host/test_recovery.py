"""A gateway that starts on a damaged or foreign state folder deletes nothing that it cannot read."""

import contextlib
import json
import shutil
import sqlite3

import pytest

from helpers import create, run, value
from warmcell.errors import HostError, IntegrityError
from warmcell.manager import checkpoints
from warmcell.storage import pins


@pytest.fixture
async def stored(open_manager, tmp_path):
    """The folders of two suspended kernels, each with a variable, a file, `env` and a checkpoint."""
    async with open_manager() as manager:
        for number in range(2):
            managed = await create(manager, f"owner{number}", env={"N": str(number)})
            await run(managed.kernel, "x = 0")
            await checkpoints.create(managed, "early")
            await run(managed.kernel, f"x = {number + 1}; files['f'] = b'kept'")
    return [managed.kernel.folder for managed in manager.kernels.values()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def sql(state, statement, *values):
    with contextlib.closing(sqlite3.connect(state / "state.sqlite", isolation_level=None)) as database:
        return database.execute(statement, values).fetchall()


async def assert_whole(manager, folder, number):
    managed = manager.kernels[folder.name]
    assert managed.record.owner == f"owner{number}"
    assert await value(managed.kernel, "x, files['f'], env['N']") == (number + 1, b"kept", str(number))
    await checkpoints.roll_back(managed, "early")
    assert await value(managed.kernel, "x") == 0


def overwrite_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\xa5"))


DAMAGE = {
    "removed": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    "half overwritten": overwrite_half,
    "not a database": lambda path: path.write_bytes(b"hello" * 999),
    "without a table": lambda path: sql(path.parent, "DROP TABLE kernels"),
}


@pytest.mark.parametrize("how", DAMAGE)
async def test_kernels_come_back_without_their_database(stored, open_manager, tmp_path, caplog, how):
    DAMAGE[how](database := tmp_path / "state/state.sqlite")
    async with open_manager() as manager:
        assert list(manager.kernels) == [folder.name for folder in stored]
        for number, folder in enumerate(stored):
            await assert_whole(manager, folder, number)
    assert "tokens cannot be rebuilt" in caplog.text
    assert len(sql(database.parent, "SELECT id FROM kernels")) == 2
    assert bool(list(database.parent.glob("set-aside/*/state.sqlite"))) == (how not in ("removed", "emptied"))


async def test_an_older_copy_of_the_database_takes_nothing_back(stored, open_manager, tmp_path, caplog):
    older = (database := tmp_path / "state/state.sqlite").read_bytes()
    async with open_manager() as manager:
        await manager.remove(manager.kernels[stored[0].name])
        await run(manager.kernels[stored[1].name].kernel, "x = 'later'")
        await run((newer := await create(manager)).kernel, "x = 'new'")
    database.write_bytes(older)
    async with open_manager() as manager:
        assert list(manager.kernels) == [stored[1].name, newer.record.id]
        assert [await value(managed.kernel, "x") for managed in manager.kernels.values()] == ["later", "new"]
    assert "has no folder; its record is set aside" in caplog.text


async def test_a_damaged_row_is_written_again_from_the_manifest(stored, open_manager, tmp_path):
    sql(tmp_path / "state", "UPDATE kernels SET record = '{\"id\": 1' WHERE id = ?", stored[0].name)
    async with open_manager() as manager:
        [(row,)] = sql(tmp_path / "state", "SELECT record FROM kernels WHERE id = ?", stored[0].name)
        assert json.loads(row)["owner"] == "owner0"
        await assert_whole(manager, stored[0], 0)


@pytest.mark.parametrize("damage", [lambda text: text[:99], lambda text: text.replace("owner0", "owner7")])
async def test_a_damaged_manifest_is_set_aside_and_the_row_is_used(
    stored, open_manager, tmp_path, caplog, damage
):
    (path := stored[0] / "manifest.json").write_text(damaged := damage(path.read_text()))
    async with open_manager() as manager:
        await assert_whole(manager, stored[0], 0)
    assert [path.read_text() for path in tmp_path.glob("state/set-aside/*/kernels/*/manifest.json")] == [
        damaged
    ]
    assert "its manifest is damaged" in caplog.text


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [("{", "is damaged"), ('{"version": 2}', "from a later warmcell"), (None, "has no manifest")],
)
async def test_a_kernel_that_cannot_be_read_is_left_as_it_is_with_its_pins(
    stored, open_manager, settings, tmp_path, caplog, manifest, cause
):
    original = (path := stored[0] / "manifest.json").read_text()
    path.write_text(manifest) if manifest else path.unlink()
    sql(tmp_path / "state", "DELETE FROM kernels WHERE id = ?", stored[0].name)
    before = contents(stored[0])
    async with open_manager() as manager:
        [other] = manager.kernels.values()
        await manager.remove(other)
    assert (contents(stored[0]), cause in caplog.text) == (before, True)
    assert pins.pinned(settings.home, tmp_path / "state")
    path.write_text(original)
    async with open_manager() as manager:
        await assert_whole(manager, stored[0], 0)


async def test_without_a_manifest_what_the_row_does_not_name_is_set_aside(stored, open_manager, tmp_path):
    """As when a folder of release e38898d meets an older copy of its database."""
    (stored[0] / "manifest.json").unlink(missing_ok=True)
    (stored[0] / "snapshot-0123456789abcdef").write_text("newer")
    async with open_manager() as manager:
        await assert_whole(manager, stored[0], 0)
    assert [path.read_text() for path in tmp_path.glob("state/set-aside/*/kernels/*/snapshot-*")] == ["newer"]


async def test_what_is_not_ours_is_left_alone(stored, open_manager, tmp_path):
    theirs = [
        tmp_path / "state/kernels/python3/kernel.json",
        tmp_path / "state/kernels/a",
        stored[0] / "notes",
    ]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    async with open_manager() as manager:
        assert len(manager.kernels) == 2
    assert [path.read_text() for path in theirs] == ["mine"] * 3


async def test_a_copied_folder_is_not_a_second_kernel(stored, open_manager):
    copy = shutil.copytree(stored[0], stored[0].with_name("00000000-0000-4000-8000-000000000000"))
    async with open_manager() as manager:
        assert (len(manager.kernels), contents(copy) != {}) == (2, True)


async def test_a_kernel_whose_template_is_of_another_machine_is_kept_and_can_restart(
    stored, open_manager, fake
):
    fake.version = "2"
    async with open_manager() as manager:
        managed = manager.kernels[stored[0].name]
        asleep_since = managed.record.asleep_since
        for action in (managed.kernel.resume, lambda: checkpoints.roll_back(managed, "early")):
            with pytest.raises(IntegrityError, match="restart the kernel, which keeps its files"):
                await action()
        assert managed.record.asleep_since == asleep_since
        await managed.kernel.restart()
        assert await value(managed.kernel, "files") == {"f": b"kept"}


def test_a_gateway_starts_on_a_damaged_database_and_says_what_is_gone(serve, tmp_path):
    with serve(tmp_path) as first:
        ada = first.owner("ada")
        ada.execute(kernel := ada.create(), "x = 1")
    overwrite_half(first.state_dir / "state.sqlite")
    with serve(tmp_path) as second:
        assert second.http.get(kernel, headers=ada.http.headers).status_code == 401
        assert second.owner("ada").execute(kernel, "x")["text"] == "1"
    assert "issue new ones with `warmcell token create`" in second.log.read_text()


async def test_state_from_a_later_release_is_refused_and_left_alone(stored, open_manager, tmp_path):
    sql(tmp_path / "state", "PRAGMA user_version = 99")
    before = contents(tmp_path / "state/kernels")
    with pytest.raises(IntegrityError, match="format 99, from a later warmcell"):
        async with open_manager():
            pass
    assert contents(tmp_path / "state/kernels") == before


async def test_two_gateways_cannot_share_a_state_folder(open_manager):
    async with open_manager():
        with pytest.raises(HostError, match="another gateway is using"):
            await open_manager().__aenter__()
