"""Kernels that start from a saved state, and forks that share their memory."""

import contextlib
import fcntl
import os
from pathlib import Path

import pytest

from helpers import create, run, value
from warmcell._util import sparse
from warmcell._util.units import MIB
from warmcell.diagnostics.probes import IDENTITY
from warmcell.errors import IntegrityError
from warmcell.kernel import storage
from warmcell.manager import checkpoints
from warmcell.models import NewFork

HOARD = 64 * MIB
LOAD = (
    f"import os; hoard = bytearray(b'x') * {HOARD}; os.mkdir('d'); os.chdir('d'); open('f', 'w').write('1')"
)
GET = "bytes(hoard[:1] + hoard[-1:]), open('f').read()"


@pytest.fixture
async def manager(open_manager):
    async with open_manager(egress_allow=("127.0.0.1:9",)) as opened:
        yield opened


@pytest.fixture
def shares(template):
    if not template.backend.shares_memory:
        pytest.skip("each of gVisor's kernels gets a copy")


def save(manager, managed, name="loaded"):
    return manager.data.save(managed, name, by_admin=False)


def own_bytes(managed):
    return managed.kernel.process.machine.changed_bytes()


def unpacked():
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            found += [link] * ("memfd:warmcell-state" in os.readlink(link))
    return found


async def test_each_has_the_variables_and_files_and_is_a_kernel_of_its_own(manager, template):
    services = {"old": "tcp://127.0.0.1:9"}
    parent = await create(manager, env={"OLD": "1", "LANG": "C"}, services=services)
    await parent.kernel.restart()  # so that it has both disks mounted
    await run(parent.kernel, LOAD)
    entry = await save(manager, parent)
    assert any("gets a copy" in warning for warning in entry.state.warnings) != template.backend.shares_memory

    one = await create(manager, start_from="loaded", env={"NEW": "2"}, services={"new": services["old"]})
    await run(one.kernel, "hoard[0] = ord('y'); open('f', 'w').write('2')")
    two = await create(manager, start_from="loaded", services=services)
    found = [await value(managed.kernel, GET) for managed in (parent, one, two)]
    assert found == [(b"xx", "1"), (b"yx", "2"), (b"xx", "1")]

    variables = "sorted(name for name in os.environ if name[-3:] in ('OLD', 'NEW')), os.environ['LANG']"
    assert await value(one.kernel, variables) == (["NEW", "WARMCELL_SERVICE_NEW"], "C.UTF-8")
    assert await value(two.kernel, variables) == (["WARMCELL_SERVICE_OLD"], "C.UTF-8")
    identities = [await value(managed.kernel, IDENTITY) for managed in (parent, one, two)]
    assert [part for part in identities[0] if len({str(each[part]) for each in identities}) < 3] == []

    await one.kernel.restart()
    assert await value(one.kernel, "'hoard' in dir(), open('d/f').read()") == (False, "2")


async def test_it_outlives_its_name_and_its_gateway(open_manager):
    async with open_manager() as manager:
        await run((parent := await create(manager)).kernel, LOAD)
        await save(manager, parent)
        await manager.remove(parent)
    async with open_manager() as manager:
        child = await create(manager, start_from="loaded")
        await checkpoints.create(child, "one")
        await run(child.kernel, "hoard[-1] = ord('z')")
        await manager.data.remove(manager.data.catalog.find("states", "ada", "loaded"))
        assert list(manager.data.catalog.folder.iterdir()) == []
    async with open_manager() as manager:
        [child] = manager.kernels.values()
        assert await value(child.kernel, GET) == (b"xz", "1")
        await save(manager, child, "again")
        await child.kernel.restart()
        await checkpoints.roll_back(child, "one")
        assert await value(child.kernel, GET) == (b"xx", "1")
        await manager.remove(child)
        assert await value((await create(manager, start_from="again")).kernel, GET) == (b"xz", "1")


async def test_nothing_of_it_is_in_the_clear_and_a_change_is_refused(manager):
    canary = os.urandom(32).hex()
    parent = await create(manager)
    await run(parent.kernel, f"canary = bytes.fromhex('{canary}'); open('f', 'wb').write(canary)")
    folder = manager.data.catalog.folder / (await save(manager, parent)).id

    def holds_canary(path):
        return any(bytes.fromhex(canary) in data for _, data in sparse.read(path))

    assert holds_canary(parent.kernel.folder / "disk")
    assert not any(map(holds_canary, folder.iterdir()))
    for path in (folder / "disk", *folder.glob("base-*")):
        original = path.read_bytes()
        path.write_bytes(original[:-40] + bytes([original[-40] ^ 1]) + original[-39:])
        with pytest.raises(IntegrityError, match="changed or cut short"):
            await create(manager, start_from="loaded")
        path.write_bytes(original)
    assert await value((await create(manager, start_from="loaded")).kernel, "canary.hex()") == canary


async def test_saving_warns_of_what_every_kernel_would_have_in_common(manager):
    parent = await create(manager, env={"API_TOKEN": "0123456789"})
    await run(parent.kernel, "import random, tempfile; tempfile.mkdtemp(); random.random()")
    warnings = (await save(manager, parent)).state.warnings
    assert [warning.split()[0] for warning in warnings if "copy" not in warning] == ["$API_TOKEN"]
    await run(parent.kernel, "model = {'dice': random.Random()}; password = 'hunter2!!'")
    warnings = "\n".join((await save(manager, parent)).state.warnings)
    assert "same random numbers from model['dice'];" in warnings
    assert "password looks like a secret" in warnings
    assert "hunter2" not in warnings


async def test_its_memory_is_held_once_and_no_vm_can_change_it(manager, shares):
    await run((parent := await create(manager)).kernel, LOAD)
    entry = await save(manager, parent)
    children = [await create(manager, start_from="loaded") for _ in range(2)]
    for child in children:
        assert await value(child.kernel, "hoard.count(b'x', 0, 1 << 25)") == 1 << 25
        assert own_bytes(child) < HOARD / 2
    [memory] = unpacked()
    with memory.open("r+b", 0) as file:
        assert fcntl.fcntl(file, fcntl.F_GET_SEALS) & fcntl.F_SEAL_WRITE
        with pytest.raises(PermissionError):
            file.write(b"x")
    await manager.data.remove(entry)
    for child in children:
        await child.kernel.suspend()
        assert child.kernel.process.snapshot.page_bytes < HOARD / 2
    assert unpacked() == []


@pytest.mark.parametrize("asleep", [False, True])
async def test_forks_share_a_large_memory(manager, shares, monkeypatch, asleep):
    monkeypatch.setattr(storage, "WORTH_SHARING", HOARD // 2)
    await run((parent := await create(manager)).kernel, LOAD)
    if asleep:
        await parent.kernel.suspend()
    children = [await manager.fork(parent, NewFork()) for _ in range(3)]
    await run(children[0].kernel, "hoard[0] = ord('y')")
    assert len(unpacked()) == 1
    assert max(map(own_bytes, children if asleep else [parent, *children])) < HOARD / 2
    assert await value(parent.kernel, GET) == (b"xx", "1")
    await manager.remove(parent)
    for child in children:
        await child.kernel.suspend()
    assert [(await value(child.kernel, GET))[0] for child in children] == [b"yx", b"xx", b"xx"]
