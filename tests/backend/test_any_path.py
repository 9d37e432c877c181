"""The file API at absolute paths: all of the user's rights, and none of the agent's."""

import asyncio
import errno
import os
import signal

import pytest

from helpers import DEADLINE, run, until, value
from warmcell.errors import InvalidInput, LimitExceeded, NotFound
from warmcell.kernel import files
from warmcell.kernel.command import run_command
from warmcell.kernel.lifecycle import State
from warmcell.protocol.processes import Command
from warmcell.workspace import Download
from warmcell_guest.shared import calls
from warmcell_guest.shared.wire import MIB

# The agent's children that have not become another program.
WORKERS = """
import glob, os
def workers():
    found = []
    for folder in glob.glob("/proc/[0-9]*"):
        try:
            if folder != "/proc/1" and "agent.main" in open(folder + "/cmdline").read():
                found.append(int(folder[6:]))
        except OSError:
            pass
    return found
"""


async def sh(kernel, command):
    done = await run_command(kernel, Command(command, DEADLINE))
    assert done.exit_code == 0, done
    return done.stdout


async def pieces(*data):
    for piece in data:
        yield piece() if callable(piece) else piece


async def read(kernel, path):
    async with files.open_path(kernel, path) as found:
        return b"".join([chunk async for chunk in found.chunks]) if isinstance(found, Download) else found


async def refusal(action):
    with pytest.raises((InvalidInput, NotFound)) as raised:
        await action
    return getattr(raised.value, "errno", errno.ENOENT)


async def test_nothing_of_the_agents_can_be_reached(kernel):
    await sh(kernel, "ln -s /proc/1/root/run/mounts /tmp/mounts; ln -s /proc/self/mem /tmp/mem")
    own = ["mem", "environ", "maps", "cmdline", *(f"fd/{number}" for number in range(20))]
    for path in (
        *(f"/proc/1/{name}" for name in (*own, "fd", "root/etc/passwd")),
        *(f"/proc/self/{name}" for name in own),
        *("/proc/thread-self/maps", "/tmp/mem", "/tmp/mounts", "/run/mounts", "/dev/vda", "/dev/fuse"),
    ):
        assert await refusal(read(kernel, path)), path
    for path in (
        "/proc/self/mem",
        "/proc/1/mem",
        "/run/hostname",
        "/run/warmcell/x",
        "/tmp/mounts/x",
        "/etc/x",
    ):
        assert await refusal(files.write(kernel, path, pieces(b"x"))) != errno.EINTR, path
    for action in (
        files.make_folder(kernel, "/run/new"),
        files.remove(kernel, "/run/hostname"),
        files.remove(kernel, "/mnt/data"),
        files.move(kernel, "/run/warmcell", "/tmp/taken"),
        files.move(kernel, "/tmp/mem", "/run/hostname"),
        files.stat(kernel, "/tmp/mounts/share", follow_links=True),
    ):
        assert await refusal(action) in (errno.EACCES, errno.EPERM)
    assert b"MemTotal" in await read(kernel, "/proc/meminfo")


async def test_the_work_is_the_users_and_holds_only_its_own_descriptors(kernel):
    await run(kernel, WORKERS)
    assert await refusal(files.move(kernel, "missing", "other")) == errno.ENOENT
    async with files.upload(kernel, pieces(b"x"), to="/tmp/f"):
        [pid] = await value(kernel, "workers()")
        status = dict(line.split(":") for line in (await sh(kernel, f"cat /proc/{pid}/status")).splitlines())
        assert set(status["Uid"].split()) == {"1000"}
        assert (int(status["CapEff"], 16), int(status["CapPrm"], 16), int(status["Seccomp"])) == (0, 0, 2)
        assert await sh(kernel, f"(exec </proc/{pid}/mem) 2>/dev/null || echo refused") == "refused\n"
    assert len(await read(kernel, "/proc/self/fd")) <= 6  # the standard three, its socket, and this folder
    assert await sh(kernel, "ls -A /tmp | grep -c -e warmcell- -e '^f$' || true") == "0\n"
    await run(kernel, "import time\nwhile workers(): time.sleep(0.1)")


async def test_pipes_devices_and_stopped_processes_hold_nothing_up(kernel):
    await sh(kernel, "mkdir /tmp/d; mkfifo /tmp/d/pipe; ln -s loop /tmp/loop")
    async with asyncio.timeout(DEADLINE):
        for path in ("/tmp/d/pipe", "/dev/zero", "/dev/ptmx", "/dev/stdin"):
            assert await refusal(read(kernel, path)) in (errno.EINVAL, errno.EACCES)
            assert await refusal(files.write(kernel, path, pieces(b"x"))) in (errno.EINVAL, errno.EACCES)
        assert await refusal(read(kernel, "/tmp/loop")) == errno.ELOOP
        assert await refusal(files.move(kernel, "/tmp/d", "d")) == errno.EINVAL
        assert await sh(kernel, "ls -A /workspace /tmp/d") == "/tmp/d:\npipe\n\n/workspace:\n"

        await run(kernel, WORKERS)
        await kernel.call(calls.OpenPath(handle=1, path="/etc/passwd", offset=0))
        await run(kernel, f"[worker] = workers(); os.kill(worker, {signal.SIGSTOP:d})")
        stuck = asyncio.create_task(files._call(kernel, "", calls.ReadFile(handle=1)))
        await files.write(kernel, "other", pieces(b"1"))
        assert (await read(kernel, "/mnt/data/other"), stuck.done()) == (b"1", False)
        await run(kernel, f"os.kill(worker, {signal.SIGKILL:d})")
        assert await refusal(stuck) == errno.EINTR
        await kernel.call(calls.OpenPath(handle=2, path="/etc/passwd", offset=0))
        await kernel.call(calls.CloseFile(handle=2))
        await run(kernel, "for pid in workers(): os.kill(pid, 9)\nwhile workers(): pass")
        assert await read(kernel, "/mnt/data/other") == b"1"


async def test_a_write_is_as_a_cells_but_whole_or_not_at_all(kernel):
    await sh(
        kernel, "mkdir /tmp/d; cd /tmp/d; echo old | tee f >locked; chmod 750 f; chmod 400 locked; ln -s f l"
    )
    await files.write(kernel, "/tmp/d/l", pieces(b"new"))
    assert await refusal(files.write(kernel, "/tmp/d/locked", pieces())) == errno.EACCES
    with pytest.raises(ZeroDivisionError):
        await files.write(kernel, "/tmp/d/f", pieces(bytes(3 * MIB), lambda: 1 / 0))
    for folder in ("/tmp", "/tmp/d/..", "/../workspace", "/home/user"):
        assert await refusal(files.remove(kernel, folder))
        assert await refusal(files.move(kernel, folder, "/var/tmp/moved"))
    await sh(kernel, "fallocate -l $(($(df -B1 --output=avail /tmp | tail -1) - 1000000)) /tmp/filler")
    with pytest.raises(LimitExceeded, match="memory_mib"):
        await files.write(kernel, "/tmp/d/f", pieces(bytes(3 * MIB)))
    assert await sh(kernel, "cd /tmp/d; ls -A; stat -c '%a %U' f; cat f") == "f\nl\nlocked\n750 user\nnew"


async def test_mnt_data_is_the_workspace_and_what_is_put_there_survives_a_killed_vmm(kernel):
    assert (await run(kernel, "open('/mnt/data/cell', 'w').write('1')")).files == ["cell"]
    await sh(kernel, "mkdir /tmp/d; echo 2 >/tmp/d/f; ln -s f /tmp/d/link")
    await files.move(kernel, "/tmp/d", "moved/d")
    await files.make_folder(kernel, "empty")
    await files.write(kernel, "/mnt/data/written", pieces(b"3"))
    os.kill(kernel.process.machine.jail.pid, signal.SIGKILL)
    await until(lambda: kernel.state is State.DEAD)
    await kernel.restart()
    assert await sh(kernel, "cd /mnt/data; ls -A empty; cat cell moved/d/link written") == "12\n3"


async def test_a_transfer_lasts_through_a_sleep(kernel):
    async def slowly():
        yield b"a" * (3 * MIB)
        await kernel.suspend()
        yield b"b"

    await files.write(kernel, "/tmp/f", slowly())
    async with files.open_path(kernel, "/tmp/f") as found:
        first = await anext(found.chunks)
        await kernel.suspend()
        assert b"".join([first, *[chunk async for chunk in found.chunks]]) == b"a" * (3 * MIB) + b"b"
