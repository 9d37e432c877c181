"""Namespaces and cgroups for the lab, and again for each node in it. Nothing in them has a route out."""

import contextlib
import os
import subprocess
from pathlib import Path

import programs
import psutil
from programs import run

from helpers import is_alive, wait_for

FOLDER = programs.FOLDER / "run"  # all that one run of the lab writes, but its logs
LOGS = programs.FOLDER / "logs"

_CGROUPS = Path("/sys/fs/cgroup")
_NAMESPACES = ("--cgroup", "--ipc", "--mount", "--net", "--pid", "--uts")


def hierarchies():
    """For each hierarchy of cgroup v1: its name, and our folder in it."""
    found = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, name, path = line.split(":", 2)
        if name:
            found[name] = _CGROUPS / name.removeprefix("name=") / path.lstrip("/")
    return found


@contextlib.contextmanager
def apart(name, command, **options):
    """Run a command in namespaces and cgroups of its own. They end with this block, or this process."""
    cgroups = [folder / name for folder in hierarchies().values()]

    def join():
        for folder in cgroups:
            (folder / "cgroup.procs").write_text(str(os.getpid()))

    unshare = ["unshare", *_NAMESPACES, "--mount-proc", "--kill-child", programs.INIT, "--"]
    with contextlib.ExitStack() as stack:
        for folder in cgroups:
            _remove_cgroup(folder)  # left by a run that was killed
            folder.mkdir()
            stack.callback(_remove_cgroup, folder)
            for limit in folder.glob("cpuset.[cm][pe][um]s"):  # no process can join until these are set
                limit.write_text((folder.parent / limit.name).read_text())
        words = ["setpriv", "--pdeathsig=KILL", *map(str, [*unshare, *command])]
        launcher = subprocess.Popen(words, preexec_fn=join, **options)
        stack.callback(_end, launcher)
        yield launcher


def _end(launcher):
    """A namespace's first process dies with its launcher, and is not gone until all the others are."""
    first = psutil.Process(launcher.pid).children() if launcher.poll() is None else []
    launcher.kill()
    launcher.wait()
    wait_for(lambda: not any(map(is_alive, first)))


def _remove_cgroup(folder):
    for path, _, _ in os.walk(folder, topdown=False):
        os.rmdir(path)


def settle_in(hostname):
    """The first step of a command that runs `apart`: a /sys and a /run that show nothing of the host's."""
    assert os.getppid() == 1, "this must not be run on the host itself"
    assert not run("ip", "route", "show"), "this must not be run on the host itself"
    run("umount", "--recursive", "/sys")
    run("mount", "--types=sysfs", "--read-only", "sysfs", "/sys")
    mount_memory(_CGROUPS)
    for name, folder in hierarchies().items():
        folder.mkdir()
        options = f"none,{name}" if name.startswith("name=") else name
        run("mount", "--types=cgroup", f"--options={options}", "cgroup", folder)
    mount_memory("/run")
    run("hostname", hostname)
    ip("link set lo up")


def mount_memory(folder):
    run("mount", "--types=tmpfs", "--options=mode=755", "tmpfs", folder)


def cover(path, text):
    """Make a file read as `text`, in this namespace alone."""
    target, stand_in = Path(path).resolve(), Path("/run", path.strip("/").replace("/", "-"))
    if target.is_relative_to("/run"):  # as resolv.conf often is
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch()
    stand_in.write_text(text)
    run("mount", "--bind", stand_in, target)


def ip(*commands):
    run("ip", "-batch", "-", input="\n".join(commands))


def start(log_name, *command, **options):
    """Start a server. It ends with its namespace."""
    with (LOGS / f"{log_name}.log").open("a") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        return subprocess.Popen(list(map(str, command)), **streams, **options)


def flags(**values):
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]
