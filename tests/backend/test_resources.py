"""What a kernel keeps in its files, and what it gives back of its memory and of the processor."""

import contextlib
import os
from pathlib import Path

import psutil

from helpers import Peer, run, until, value
from warmcell.manager import housekeeping
from warmcell_guest.shared.wire import MIB, Lane

MAKE = """
import mmap, os
os.makedirs("d/empty")
with open("d/data", "wb") as file:
    file.write(os.urandom(3 << 20))
    file.seek(9 << 20)
    file.write(b"end")
os.link("d/data", "same")
os.symlink("d/data", "link")
os.chmod("same", 0o750)
os.utime("same", (1, 2))
removed = open("removed", "w+")
os.remove("removed")
removed.write("still here"), removed.flush()
"""
MAP = 'with open("d/data", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped: mapped[:5] = b"start"'
LOOK = """
import glob, hashlib, os
def look(path):
    found = os.lstat(path)
    data = open(path, "rb").read() if os.path.isfile(path) else b""
    return path, found.st_mode, found.st_uid, int(found.st_mtime), hashlib.md5(data).hexdigest()
sorted(map(look, glob.glob("**", recursive=True))), os.path.samefile("same", "d/data")
"""
HOARD = "import os; kept = os.urandom(1 << 20); digest = hash(kept); hoard = bytearray(kept) * 150"


async def test_files_of_every_kind_survive_a_suspend_and_a_restart_while_asleep(kernel):
    await run(kernel, MAKE)
    await kernel.suspend()
    await run(kernel, MAP)
    before = await value(kernel, LOOK)
    await kernel.suspend()
    assert await value(kernel, "removed.seek(0), removed.read()") == (0, "still here")
    await kernel.suspend()
    await kernel.restart()
    assert (await value(kernel, LOOK), len(before[0])) == (before, 5)


async def test_memory_that_was_freed_is_not_stored(kernel):
    await kernel.suspend()
    before = kernel.suspended_bytes
    await run(kernel, HOARD + "\ndel hoard")
    await kernel.suspend()
    assert kernel.suspended_bytes < before + 20 * MIB


async def test_memory_that_was_freed_goes_back_to_the_host(kernel, monkeypatch):
    monkeypatch.setattr(housekeeping, "SHED_AFTER", 0.1)
    await run(kernel, HOARD)
    full = kernel.process.machine.usage().memory_bytes
    await run(kernel, "del hoard")
    await until(
        lambda: (machine := kernel.process.machine) and 0 < machine.usage().memory_bytes < full - 120 * MIB
    )
    assert await value(kernel, "hash(bytes(bytearray(kept))) == digest")


def late_threads(kernel):
    """For each thread of its VMM, whether the host may put off its timers by over a millisecond."""
    found = set()
    for thread in psutil.Process(kernel.process.machine.jail.pid).threads():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            found.add(int(Path(f"/proc/{thread.id}/timerslack_ns").read_text()) > 1e6)
    return found


async def test_only_gvisor_dozes_and_only_between_cells(template, start, kernel):
    dozing = {template.backend.name == "gvisor"}
    await until(lambda: late_threads(kernel) == dozing)
    peer = Peer(kernel)
    await peer.execute("input()", allow_stdin=True)
    await peer.next("input_request")
    other = await start()
    await until(lambda: late_threads(other) == dozing)
    assert late_threads(kernel) == {False}  # though it has been silent for longer than the other
    await peer.send("input_reply", {"value": ""}, Lane.STDIN)
    await until(lambda: late_threads(kernel) == dozing)


async def test_a_kernel_starts_whatever_numbers_our_descriptors_have(start):
    """gVisor's Sentry takes 256 to 258 for itself, and fails if it has inherited one of them."""
    with contextlib.ExitStack() as held:
        for first_free in range(226, 259, 3):
            while held.enter_context(open(os.devnull)).fileno() < first_free - 1:
                pass
            await (await start()).remove()
