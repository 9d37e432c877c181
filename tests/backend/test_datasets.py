"""Datasets, and what a snapshot leaves out because a disk has it."""

import dataclasses
import errno
import hashlib
import os
import random

import pytest

from helpers import create, run, value, write_files
from warmcell._util.units import MIB
from warmcell.catalog import datasets
from warmcell.errors import IntegrityError
from warmcell.manager import checkpoints
from warmcell.models import NewFork
from warmcell.sdk import folder_tar
from warmcell_guest.shared.datasets import SLOTS

READ = "open('/data/sales/a.txt').read()"


@pytest.fixture
async def manager(open_manager):
    async with open_manager() as opened:
        yield opened


@pytest.fixture
def add(tmp_path):
    async def add(manager, name, files, settings=None):
        folder = tmp_path / os.urandom(4).hex()
        folder.mkdir()
        files(folder) if callable(files) else write_files(folder, files)
        tar = folder_tar.stream(folder)
        return await manager.data.add_dataset("ada", name, tar, settings or manager.settings, by_admin=False)

    return add


async def test_each_is_read_only_at_its_name(manager, add):
    names = [f"set-{number}" for number in range(SLOTS)]
    for name in names:
        await add(manager, name, {"who": name})
    kernel = (await create(manager, datasets=names[::-1])).kernel
    look = "{name: open(f'/data/{name}/who').read() for name in __import__('os').listdir('/data')}"
    assert await value(kernel, look) == {name: name for name in names}
    write = """
        def refusal(path):
            try:
                open(path, 'a').close()
            except OSError as error:
                return error.errno
        [refusal(path) for path in ('/data/set-0/who', '/data/set-0/new', '/data/new')]
    """
    assert set(await value(kernel, write)) <= {errno.EROFS, errno.EACCES}
    await kernel.suspend()
    assert len(await value(kernel, look)) == SLOTS


async def test_a_folder_arrives_as_people_keep_one(manager, add):
    def fill(folder):
        write_files(
            folder, {"a b/ü\n.csv": "x", ".zarray": "{}", "empty": "", "run.sh": "#!/bin/sh\necho ran"}
        )
        (folder / "nothing").mkdir()
        (folder / "latest").symlink_to(folder / "a b")
        (folder / "run.sh").chmod(0o700)
        (folder / ".zarray").chmod(0o600)
        os.utime(folder / "empty", (10**9, 10**9))

    await add(manager, "sales", fill)
    look = """
        import os, subprocess
        os.chdir('/data/sales')
        texts = [open(name).read() for name in ('latest/ü\\n.csv', '.zarray', 'empty')]
        texts, os.listdir('nothing'), os.path.getmtime('empty'), subprocess.check_output('./run.sh')
    """
    kernel = (await create(manager, datasets=["sales"])).kernel
    assert await value(kernel, look) == (["x", "{}", ""], [], 10**9, b"ran\n")


async def test_a_kernel_keeps_the_version_that_it_began_with(open_manager, add):
    async with open_manager() as manager:
        first = await add(manager, "sales", {"a.txt": "old"})
        old = await create(manager, datasets=["sales"])
        await checkpoints.create(old, "one")
        await add(manager, "sales", {"a.txt": "new"})
        assert await value((await create(manager, datasets=["sales"])).kernel, READ) == "new"
    async with open_manager() as manager:
        old = manager.kernels[old.record.id]
        assert await value(old.kernel, READ) == "old"
        await checkpoints.roll_back(old, "one")
        await old.kernel.restart()
        child = await manager.fork(old, NewFork())
        await manager.remove(old)
        assert await value(child.kernel, READ) == "old"
        await manager.remove(child)
        assert not (manager.data.catalog.folder / first.id).exists()


async def test_it_can_be_mapped_and_no_snapshot_holds_it(manager, add):
    noise = random.Random(0).randbytes(96 * MIB)
    await add(manager, "sales", lambda folder: [(folder / name).write_bytes(noise) for name in "ab"])
    kernel = (await create(manager, datasets=["sales"])).kernel
    await kernel.suspend()
    empty = kernel.suspended_bytes
    use = """
        import mmap
        with open('/data/sales/a', 'rb') as file:
            mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        with open('/data/sales/b', 'rb', 0) as file:
            while file.read(1 << 20): pass
        sum(mapped[at] for at in range(0, len(mapped), 4096))
    """
    assert await value(kernel, use) == sum(noise[::4096])
    await kernel.suspend()
    assert kernel.suspended_bytes - empty < len(noise) / 4
    assert await value(kernel, "mapped[-8:]") == noise[-8:]


async def test_one_that_was_added_for_another_backend_is_converted(manager, add, template):
    other = "qemu" if template.backend.name == "gvisor" else "gvisor"
    entry = await add(manager, "sales", {"a.txt": "x"}, dataclasses.replace(manager.settings, backend=other))
    assert not (manager.data.catalog.folder / entry.id / datasets.format_for(manager.settings)).exists()
    assert await value((await create(manager, datasets=["sales"])).kernel, READ) == "x"


WRITE_NOISE = """
with open('noise', 'wb') as file:
    for _ in range(96):
        file.write(piece := __import__('os').urandom(1 << 20))
"""


async def test_a_file_that_a_cell_wrote_is_stored_once(manager):
    kernel = (await create(manager)).kernel
    await kernel.suspend()
    empty = kernel.suspended_bytes
    await run(kernel, WRITE_NOISE)
    digest = "__import__('hashlib').file_digest(open('noise', 'rb'), 'md5').hexdigest()"
    before = await value(kernel, digest)
    await kernel.suspend()
    assert kernel.suspended_bytes - empty < 24 * MIB
    assert await value(kernel, digest) == before != hashlib.md5().hexdigest()


async def test_pages_that_gvisor_left_on_the_disk_are_authenticated(manager, template):
    if template.backend.name != "gvisor":
        pytest.skip("only gVisor's snapshot refers to its disk")
    kernel = (managed := await create(manager)).kernel
    await run(kernel, WRITE_NOISE)
    await kernel.suspend()
    with (kernel.folder / "disk").open("r+b") as disk:
        original = os.pread(disk.fileno(), MIB, 40 * MIB)
        os.pwrite(disk.fileno(), bytes(MIB), 40 * MIB)
        with pytest.raises(IntegrityError, match="has changed since its kernel was suspended"):
            await kernel.resume()
        os.pwrite(disk.fileno(), original, 40 * MIB)
    assert await value(kernel, "len(piece)") == MIB
    checkpoint = await checkpoints.create(managed, "one")
    with (kernel.folder / checkpoint.folder / "disk").open("r+b") as disk:
        os.pwrite(disk.fileno(), bytes(MIB), 40 * MIB)
    with pytest.raises(IntegrityError, match="has changed"):
        await checkpoints.roll_back(managed, "one")
    assert await value(kernel, "len(piece)") == MIB
