"""The agent's care of /workspace: what it looks at, what it has put on the disk, and what it holds up."""

import asyncio
import contextlib
import errno
import hashlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import DEADLINE, ROOT, Peer, printed, reply, run, until, value
from warmcell.errors import GuestError, Unavailable
from warmcell.image.prepare import prepare
from warmcell.kernel import files
from warmcell.kernel.kernel import Kernel
from warmcell.kernel.lifecycle import State
from warmcell.settings import Settings
from warmcell_guest.shared import calls
from warmcell_guest.shared.wire import FILE_CHUNK, MIB

# The cell's own inotify sees whoever opens, lists or reads something in a folder.
SPY = """
import ctypes, os
libc = ctypes.CDLL(None)
def spy(folder):
    instance = libc.inotify_init1(os.O_NONBLOCK)
    assert libc.inotify_add_watch(instance, folder.encode(), 0x21) > 0
    return instance
def uses(instance):
    try:
        return len(os.read(instance, 1 << 16))
    except BlockingIOError:
        return 0
"""
DESCEND = """
import os
def descend(top, depth):
    os.chdir("/workspace")
    for name in [top] + ["folder"] * depth:
        os.path.isdir(name) or os.mkdir(name)
        os.chdir(name)
"""


async def upload(kernel, path, data):
    """With the agent's calls alone, so that nothing which the host adds can make up for them."""
    link = kernel.process.link
    await link.call(calls.CreateFile(handle=1))
    try:
        for start in range(0, len(data), FILE_CHUNK):
            await link.call(calls.WriteFile(data=data[start : start + FILE_CHUNK], handle=1))
        await link.call(calls.PublishFile(handle=1, path=path))
    finally:
        await link.call(calls.CloseFile(handle=1))


async def pieces(*data):
    for piece in data:
        yield piece


async def download(kernel, path):
    async with files.open_path(kernel, path) as found:
        return b"".join([chunk async for chunk in found.chunks])


async def crash(kernel):
    os.kill(kernel.process.machine.jail.pid, signal.SIGKILL)
    await until(lambda: kernel.state is State.DEAD)
    await kernel.restart()


async def test_files_that_are_not_touched_are_not_looked_at(kernel):
    await run(kernel, "import os; os.mkdir('old')\nfor n in range(20): open(f'old/{n}', 'w').write('x')")
    await kernel.restart()
    await run(kernel, SPY)
    await run(kernel, "old = spy('old')")
    assert (await run(kernel, "open('new', 'w').write('1')")).files == ["new"]
    await upload(kernel, "uploaded", b"2")
    await kernel.process.link.call(calls.RemoveFile(path="uploaded"))
    await kernel.suspend()
    assert await value(kernel, "uses(old)") == 0
    assert (await run(kernel, "open('old/7', 'a').write('y')")).files == ["old/7"]
    assert await value(kernel, "uses(old)") > 0


async def test_every_way_to_change_a_file_is_reported_and_kept(kernel, template):
    async def changes(code):
        return (await run(kernel, code)).files

    make = "import mmap, os; os.makedirs('d/e'); log = open('d/e/log', 'w+b', 0); os.link('d/e/log', 'same')"
    assert await changes(make) == ["d/e/log", "same"]
    assert await changes("os.rename('d', 'moved')") == ["moved/e/log"]
    assert await changes("log.write(b'1234')") == ["moved/e/log", "same"]
    assert await changes("open('same', 'r+').close(); mapped = mmap.mmap(log.fileno(), 0); log.close()") == []
    seen_at_once = [] if template.backend.name == "gvisor" else ["moved/e/log", "same"]
    assert await changes("mapped[:2] = b'ab'") == seen_at_once
    await changes("open('other', 'w').write('old')")
    await changes("os.link('other', 'brief'); open('brief', 'w').write('new'); os.remove('brief')")
    await kernel.process.link.call(calls.Flush())
    await crash(kernel)
    assert [await download(kernel, path) for path in ("moved/e/log", "other")] == [b"ab34", b"new"]


async def test_changes_are_reported_through_a_shared_folder_too(kernel, template):
    kernel.share_with = "nobody"  # for whom the host answers that there are no files
    await kernel.restart()
    await run(kernel, "import mmap, os; os.mkdir('d'); log = open('d/log', 'w+b', 0); open('d/other', 'w')")
    assert (await run(kernel, "log.write(b'12')")).files == ["d/log"]
    assert (await run(kernel, "os.rename('d', 'e')")).files == ["e/log", "e/other"]
    if template.backend.name != "gvisor":
        assert (await run(kernel, "mapped = mmap.mmap(log.fileno(), 0); mapped[0] = 1")).files == ["e/log"]
    assert (await run(kernel, "log.write(b'3')")).files == ["e/log"]


async def test_slow_calls_hold_up_only_each_other(kernel):
    peer, link, answered = Peer(kernel), kernel.process.link, []

    async def call(request):
        await link.call(request)
        answered.append(request.wire_name)

    deaf = "import signal, time; signal.signal(2, lambda *_: print('halting', flush=True))\n"
    await peer.execute(deaf + "print('ready', flush=True)\nwhile True: time.sleep(1)")
    await peer.next("stream")
    async with asyncio.timeout(DEADLINE / 4), asyncio.TaskGroup() as slow:
        slow.create_task(call(calls.ShutDown(grace=DEADLINE)))  # it waits for the kernel process to end
        slow.create_task(call(calls.ListFiles(path="", after="")))
        slow.create_task(call(calls.Flush()))
        while "halting" not in printed([await peer.next("stream")]):
            pass
        await call(calls.CpuSeconds())
        assert answered == ["cpu_seconds"]
        await call(calls.Signal(number=int(signal.SIGKILL)))
    assert len(answered) == 5  # answers that come in one read wake their callers in any order


async def test_a_large_folder_is_read_once_for_all_its_pages(kernel):
    await run(kernel, "import os; os.mkdir('many')\nfor n in range(1001): os.mknod(f'many/{n:04}')")
    link = kernel.process.link
    first = await link.call(calls.ListFiles(path="many", after=""))
    await run(kernel, "os.mknod('many/late')")
    second = await link.call(calls.ListFiles(path="many", after=first[-1]["name"]))
    assert (len(first), [entry["name"] for entry in second]) == (1000, ["1000"])
    assert [entry.name for entry in await files.entries(kernel, "many")][-2:] == ["1000", "late"]


async def test_what_was_acknowledged_survives_a_killed_vmm(kernel):
    data = os.urandom(2 * MIB)
    await upload(kernel, "doomed/file", b"1")
    await upload(kernel, "data", b"old")
    await kernel.process.link.call(calls.Flush())
    await upload(kernel, "data", data)
    await crash(kernel)
    assert hashlib.md5(await download(kernel, "data")).digest() == hashlib.md5(data).digest()
    await kernel.process.link.call(calls.RemoveFile(path="doomed"))
    await crash(kernel)
    assert [entry.name for entry in await files.entries(kernel, "")] == ["data"]


async def test_any_depth_works(kernel):
    path = "d/" * 1900 + "file"
    async with asyncio.timeout(DEADLINE / 2):
        await upload(kernel, path, b"uploaded")
    beyond_path_max = "descend('made', 700)\n"
    made = await run(kernel, DESCEND + beyond_path_max + "open('file', 'w').write('made'); os.chdir('/')")
    assert made.files == []
    await kernel.restart()
    assert await download(kernel, path) == b"uploaded"
    await run(kernel, DESCEND + beyond_path_max + "found = open('file').read(); os.chdir('/workspace')")
    for top in ("d", "made"):
        await files.remove(kernel, top)
    assert await value(kernel, "found, os.listdir()") == ("made", [])


@pytest.mark.skipif(
    os.geteuid() != 0, reason="only root can mount a small disk for a process that makes jails"
)
def test_gvisor_refuses_on_a_full_host_disk_and_heals(template, tmp_path):
    if template.backend.name != "gvisor":
        pytest.skip("a VM is paused instead")
    script = 'mount -t tmpfs -o size=16m tmpfs "$1" && exec "$0" "$2" "$1"'
    subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, sys.executable, tmp_path, __file__],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path])},
        check=True,
    )


async def on_a_small_disk(disk):
    """The body of the test above, in a mount namespace of its own."""

    def fill(*, but=0):
        with contextlib.suppress(OSError), (disk / "filler").open("ab", 0) as filler:
            while True:
                filler.write(bytes(MIB))
        os.truncate(disk / "filler", (disk / "filler").stat().st_size - but)

    async def cell(code):
        return reply(await peer.answers(await peer.execute(code))).get("evalue", "ok")

    async def is_refused(call):
        with pytest.raises(GuestError) as refusal:
            await call
        return (refusal.value.errno, str(refusal.value)) == (errno.ENOSPC, "The host's disk is full")

    (disk / "kernel").mkdir()
    async with Kernel(await prepare(Settings.load()), folder=disk / "kernel") as kernel:
        peer, link = Peer(kernel), kernel.process.link
        await upload(kernel, "kept", b"old")
        await run(kernel, "import os; data = open('data', 'wb', 0); data.write(b'1' * (2 << 20))")
        fill()
        assert "No space left" in await cell("open('refused', 'wb', 0).write(bytes(1 << 20))")
        assert await is_refused(upload(kernel, "kept", bytes(MIB)))
        with pytest.raises(Unavailable, match="the host's disk has no room for 'kept'"):
            await files.write(kernel, "kept", pieces(bytes(MIB)))
        fill(but=3 * MIB // 2)  # room for an upload, and not for its copy
        assert await is_refused(upload(kernel, "kept", b"n" * MIB))
        assert await download(kernel, "kept") == b"old"

        assert await cell("data.seek(0); data.write(b'2' * (2 << 20)); os.remove('refused')") == "ok"
        fill()
        for request in (calls.ChangedFiles(), calls.Flush(), calls.ShutDown(grace=0)):
            assert await is_refused(link.call(request))
        assert await cell("data.close()") == "ok"

        (disk / "filler").unlink()
        assert [change.path for change in await files.changed(kernel)] == ["data"]
        await crash(kernel)
        assert (await download(kernel, "kept"), set(await download(kernel, "data"))) == (b"old", {ord("2")})


if __name__ == "__main__":
    asyncio.run(on_a_small_disk(Path(sys.argv[1])))
