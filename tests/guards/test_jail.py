"""The jail, tried with the host's own programs in the place of a VMM."""

import asyncio
import contextlib
import errno
import fcntl
import os
import resource
import subprocess
import sys
from subprocess import PIPE

import psutil
import pytest

from helpers import WARMCELL, is_alive, until, wait_for
from warmcell.diagnostics import confinement
from warmcell.machine import cgroup, jail, rlimits
from warmcell.machine.cgroup import Limits
from warmcell.machine.jail import MAX_LOG, Jail
from warmcell_guest.shared.wire import MIB

needs_cgroups = pytest.mark.skipif(len(cgroup.parents()) < 3, reason="this host gives us no cgroups")


async def shell(script, **options):
    started = await Jail.start(["/usr/bin/bash", "-c", script], jail.host_programs(**options))
    return await started.wait(), started.log


async def test_the_filter_refuses_new_namespaces():
    assert "Permission denied" in (await shell("/usr/bin/unshare --user /usr/bin/true"))[1]


async def test_only_what_is_given_can_be_seen_and_only_some_of_it_written(tmp_path):
    for name in ("template", "disk", "key"):
        (tmp_path / name).write_text(f"{name} ")
        (tmp_path / name).chmod(0o666)
    _, log = await shell(
        f"cat /vm/* {tmp_path}/key /proc/self/status; "
        "for to in /vm/* /usr/x /x /dev/shm/x; do echo +>>$to; done",
        read_only={"/vm/template": tmp_path / "template"},
        writable={"/vm/disk": tmp_path / "disk"},
    )
    assert log.startswith("disk template ")
    assert (log.count("No such file"), log.count("Read-only file system")) == (2, 4)
    assert [(tmp_path / name).read_text() for name in ("template", "disk")] == ["template ", "disk +\n"]


async def test_a_sealed_file_can_be_read_and_neither_written_nor_made_unreadable():
    with open(os.memfd_create("shared", os.MFD_ALLOW_SEALING), "wb", 0) as file:
        file.write(b"shared ")
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK)
        script = "read -r word </memory; echo $word; echo + >>/memory; exec chmod 0 /memory"
        _, log = await shell(script, sealed={"/memory": file.fileno()})
    assert log.startswith("shared\n")
    assert "write error: Operation not permitted" in log
    assert "changing permissions of '/memory': Permission denied" in log


async def test_the_log_is_bounded_and_escaped():
    _, log = await shell(r"for _ in {1..9}; do printf '%050000d' 0; done; printf '\e]0;title\a\rend'")
    assert log.endswith(r"0\x1b]0;title\x07\x0dend")
    assert len(log) < MAX_LOG + 20


@needs_cgroups
async def test_memory_and_processes_are_capped():
    limits = Limits(cpus=1, memory_bytes=32 * MIB, processes=4)
    hoard = "/usr/bin/dd if=/dev/zero of=/dev/null count=1 bs={}M; exit $?"
    assert [(await shell(hoard.format(mib), limits=limits))[0] for mib in (8, 64)] == [0, 128 + 9]
    _, log = await shell(
        "exec /usr/bin/sh -c 'for n in 1 2 3 4 5; do sleep 99 & echo $n; done'", limits=limits
    )
    assert log.split()[:3] == ["1", "2", "3"]
    assert "4\n" not in log


@needs_cgroups
async def test_the_processor_is_capped():
    limits = Limits(cpus=0.1, memory_bytes=32 * MIB, processes=4)
    spinner = await Jail.start(
        ["/usr/bin/bash", "-c", "while :; do :; done"], jail.host_programs(limits=limits)
    )
    folder = cgroup.parents()["cpu"] / str(spinner.pid)
    try:
        await until(lambda: "nr_throttled 0\n" not in (folder / "cpu.stat").read_text())
    finally:
        await spinner.kill()
    assert not folder.exists()


@needs_cgroups
@pytest.mark.parametrize(("cap_mib", "clears"), [(1100, True), (1000, False)])
async def test_a_guest_clears_its_memory_only_where_our_own_cap_has_room(cap_mib, clears):
    program = "from warmcell.machine.base import Size; input(); print(Size(512, 1, 16).kernel_arguments)"
    with subprocess.Popen([sys.executable, "-c", program], stdin=PIPE, stdout=PIPE, text=True) as process:
        container = cgroup.Cgroup(process.pid)
        container.impose(Limits(1, cap_mib * MIB, 16))
        printed, _ = process.communicate("\n")
    container.remove()
    assert ("panic=-1" in printed, "init_on_free=1" in printed) == (True, clears)


def test_the_inspection_finds_every_fault_in_a_process_with_no_jail(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as free:
        found = "\n".join(confinement.faults(free.pid, tmp_path))
    for fault in (
        "our user",
        "our mnt",
        "our pid",
        "our ipc",
        "our net",
        "CapBnd",
        "environment",
        "host's files",
    ):
        assert fault in found
    assert ("can write /" in found, "host's root" in found) == (True, os.geteuid() == 0)


def test_where_no_jail_can_be_made_nothing_starts_and_the_fix_is_named(template):
    """In a namespace of our own that allows no more of them, as a container's would."""
    forbid = 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"'
    for arguments in (["doctor", "--json"], ["run", "-c", "print('ran')"], ["serve", "--port", "0"]):
        command = ["unshare", "--map-root-user", "sh", "-c", forbid, "sh", *WARMCELL, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert (result.returncode, "ran\n" in result.stdout) == (1, False)
        assert "sysctl user.max_user_namespaces=" in result.stdout + result.stderr


def limits_in_a_jail(prelude):
    """Those of a jail whose maker has run `prelude`: descriptors, cores, and what a core would hold."""
    program = f"""
import asyncio, pathlib, resource
from warmcell.machine import jail
{prelude}
async def look():
    started = await jail.Jail.start(["/usr/bin/sh", "-c", "echo up; exec sleep 999"], jail.host_programs())
    while not (started.log or started.ended):
        await asyncio.sleep(0.02)
    rows = pathlib.Path(f"/proc/{{started.pid}}/limits").read_text().splitlines()
    for name in ("open files", "core file"):
        print(*next(row for row in rows if name in row).split()[-3:-1])
    print(pathlib.Path(f"/proc/{{started.pid}}/coredump_filter").read_text())
    await started.kill()
asyncio.run(look())
"""
    printed = subprocess.run([sys.executable, "-c", program], stdout=PIPE, text=True, check=True).stdout
    files_soft, files_hard, core_soft, core_hard, mappings = printed.split()
    return (files_soft, files_hard), (core_soft, core_hard), int(mappings, 16)


def test_a_jail_dumps_no_core_even_to_a_pipe():
    if resource.getrlimit(resource.RLIMIT_CORE)[1] == 0:
        pytest.skip("our own hard limit is 0")
    assert limits_in_a_jail("")[1:] == (("1", "1"), 0)


def test_where_the_core_limit_cannot_be_raised_to_1_a_dump_has_no_memory():
    assert limits_in_a_jail("resource.setrlimit(resource.RLIMIT_CORE, (0, 0))")[1:] == (("0", "0"), 0)


@pytest.mark.parametrize(("ours", "theirs"), [((4096, 4096), ("2048", "3000")), ((512, 999), ("999", "999"))])
def test_a_jail_has_its_own_limit_on_descriptors_within_ours(ours, theirs):
    prelude = f"jail.rlimits.HARD_DESCRIPTORS = 3000; resource.setrlimit(resource.RLIMIT_NOFILE, {ours})"
    assert limits_in_a_jail(prelude)[0] == theirs


async def test_a_descriptor_with_a_number_above_the_jails_limit_can_be_given(monkeypatch):
    monkeypatch.setattr(rlimits, "SOFT_DESCRIPTORS", 64)
    with contextlib.ExitStack() as stack:
        reader, writer = jail.pipe(stack, stack)
        stack.callback(os.close, high := fcntl.fcntl(reader, fcntl.F_DUPFD_CLOEXEC, 500))
        os.write(writer, b"heard\n")
        assert await shell(f"ulimit -Sn; head -n 1 <&{high}", descriptors=[high]) == (0, "64\nheard\n")


@needs_cgroups
@pytest.mark.skipif(os.geteuid() != 0, reason="it mounts")
def test_cgroups_are_found_where_only_our_own_is_mounted_as_in_a_container():
    program = """
import os, subprocess
from warmcell.machine import cgroup
input()
for own, _ in cgroup._hierarchies():
    if own.name == str(os.getpid()):
        subprocess.run(["mount", "--bind", own, next(filter(os.path.ismount, own.parents))], check=True)
print(sorted(cgroup.parents()))
for folder in set(cgroup.parents().values()):
    folder.rmdir()
"""
    command = ["unshare", "--mount", sys.executable, "-c", program]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) as process:
        container = cgroup.Cgroup(process.pid)
        container.impose(Limits(1, 256 * MIB, 16))
        printed, _ = process.communicate("\n")
    container.remove()
    assert printed == "['cpu', 'memory', 'pids']\n"


def test_a_jail_that_is_half_made_does_not_outlive_us():
    program = """
import asyncio, os, re
from warmcell.machine import jail
async def die(self, info, _):
    print(re.search(rb"[0-9]+", os.read(info, 4096))[0].decode(), flush=True)
    os.kill(os.getpid(), 9)
jail.Jail._confine = die
asyncio.run(jail.probe())
"""
    child = int(subprocess.run([sys.executable, "-c", program], stdout=PIPE).stdout)
    with contextlib.suppress(psutil.NoSuchProcess):
        half_made = psutil.Process(child)
        wait_for(lambda: not is_alive(half_made))


def test_a_jail_that_we_have_only_just_launched_does_not_outlive_us():
    program = """
import asyncio, os
from warmcell.machine import jail
def die(self, launcher, _):
    print(launcher.pid, flush=True)
    os.kill(os.getpid(), 9)
jail.Jail.__init__ = die
asyncio.run(jail.probe())
"""
    session = int(subprocess.run([sys.executable, "-c", program], stdout=PIPE).stdout)

    def is_left(process):
        with contextlib.suppress(ProcessLookupError):
            return os.getsid(process.pid) == session and is_alive(process)

    wait_for(lambda: not any(map(is_left, psutil.process_iter())))


@pytest.mark.parametrize("fault", [None, OSError(errno.EMFILE, "Too many open files")])
async def test_a_start_that_is_cancelled_or_fails_at_the_gate_ends(monkeypatch, fault):
    def at_the_gate(self, limits):
        started.append(psutil.Process(self._pid))
        if fault:
            raise fault
        loop.call_soon_threadsafe(starting.cancel)

    loop, started = asyncio.get_running_loop(), []
    monkeypatch.setattr(cgroup.Cgroup, "impose", at_the_gate)
    starting = asyncio.create_task(shell("sleep 999", limits=Limits(1, 32 * MIB, 4)))
    await until(starting.done)
    assert starting.cancelled() or "Too many open files" in str(starting.exception())
    assert not is_alive(started[0])
