"""Runs this folder's tests in a Kubernetes of two nodes, which it makes on this machine and removes again.

It needs root, cgroup v1 and micromamba. Arguments go to pytest.
"""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
import zlib
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))

import containers
import control_plane
import isolation
import network
import programs

from helpers import ROOT, WARMCELL
from warmcell.settings import Settings

HERE = Path(__file__).resolve().parent
INSIDE = "LAB_KUBERNETES"


def check_host():
    if os.geteuid() != 0:
        sys.exit("The lab makes namespaces and cgroups, so run this as root.")
    if not {"memory", "pids"} <= set(isolation.hierarchies()):
        sys.exit(
            "The lab needs cgroup v1. Use a host that is booted with systemd.unified_cgroup_hierarchy=0."
        )


def lab_environment():
    """Nothing else is passed in, so no client there has the developer's own cluster, cloud or proxy."""
    return programs.environment() | {
        INSIDE: "1",
        "HOME": str(isolation.FOLDER),
        "KUBECONFIG": str(control_plane.ADMIN),
        "LANG": "C.UTF-8",
        "PYTHONPATH": str(HERE.parent),
        "WARMCELL_HOME": str(Settings.load().home),
        "WARMCELL_BACKEND": "gvisor",
    }


def prepare():
    """All that needs the network."""
    subprocess.run([ROOT / "scripts/setup", "cluster"], check=True)
    programs.install()
    containers.build()
    # With no setting but those that the lab will have, so that it is the template which is wanted there.
    env = {name: value for name, value in os.environ.items() if not name.startswith("WARMCELL_")}
    env |= {name: value for name, value in lab_environment().items() if name.startswith("WARMCELL_")}
    subprocess.run([*WARMCELL, "image", "build"], env=env | {"WARMCELL_CONFIG": os.devnull}, check=True)


def outside(arguments):
    check_host()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))
    programs.FOLDER.mkdir(exist_ok=True)
    with (programs.FOLDER / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit("This checkout's lab is running already.")
        prepare()
        for folder in (isolation.FOLDER, isolation.LOGS):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(mode=0o700)
        command = [sys.executable, HERE / "run.py", *arguments]
        name = f"kubernetes-lab-{zlib.crc32(bytes(HERE)):08x}"  # another checkout may have a lab too
        try:
            with isolation.apart(name, command, env=lab_environment(), cwd=ROOT) as lab:
                return lab.wait()
        finally:
            shutil.rmtree(isolation.FOLDER)
            print(f"The lab is gone. Its logs are in {isolation.LOGS}")


def inside(arguments):
    isolation.settle_in("lab")
    network.make_switch()
    # The other tests' fixtures are left out: they would take the Pods' VMs for leaks.
    options = [f"--confcutdir={HERE}", f"--override-ini=testpaths={HERE}", "--timeout=900", "--verbose"]
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *options, *arguments])


if __name__ == "__main__":
    sys.exit((inside if INSIDE in os.environ else outside)(sys.argv[1:]))
