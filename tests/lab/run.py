"""Runs the backend suite on an emulated host that has KVM, vhost-vsock and cgroup v2.

That tests function, not speed. Each setup gets a host of its own, on one core.
"""

import argparse
import asyncio
import dataclasses
import os
import re
import shlex
import sys
import time

import msgspec

import host
from warmcell._util import text
from warmcell.image import images, recipe
from warmcell.settings import Settings

SILENCE_TIMEOUT = 1200  # seconds that a lab host may print nothing for. Each test has a shorter limit
TEST_TIMEOUT = 900
TEST_TOOLS = ("hypothesis", "psutil", "pytest", "pytest-asyncio", "pytest-timeout")

# What each must end up with, and its settings. Two of them leave the choice to `auto`.
SETUPS = {
    "serial": ("qemu kvm virtio-serial", {}),
    "vsock": ("qemu kvm vsock", {"WARMCELL_BACKEND": "qemu", "WARMCELL_TRANSPORT": "vsock"}),
    "firecracker": ("firecracker kvm vsock", {"WARMCELL_FIRECRACKER": "/workspace/firecracker"}),
}

# Each defines `run`. The ordinary user is as a service's: in the devices' group, and alone in its own cgroup.
USERS = {
    "root": 'run() { "$@"; }',
    "ordinary": """
        chown -R 1000:1000 /workspace
        chgrp 993 /dev/kvm /dev/vhost-vsock && chmod 660 /dev/kvm /dev/vhost-vsock
        echo "+cpu +memory +pids" > /sys/fs/cgroup/cgroup.subtree_control
        run() (
            cgroup=$(mktemp -d -p /sys/fs/cgroup) && chown -R 1000:1000 $cgroup && chmod 755 $cgroup
            echo 0 > $cgroup/cgroup.procs
            HOME=/tmp exec setpriv --reuid 1000 --regid 1000 --groups 993 "$@"
        )
    """,
}
USUAL_USERS = {"serial": "ordinary", "vsock": "root", "firecracker": "ordinary"}

FULL_SUITE = ["tests/backend", "tests/lab"]
SHORT_SUITE = [
    "tests/lab/test_lab.py::test_the_backend_is_the_one_that_this_lab_is_for",
    "tests/lab/test_lab.py::test_a_guest_is_offered_no_hypervisor_of_its_own",
    "tests/backend/test_clones.py::test_clones_differ_in_every_part_of_their_identity",
    "tests/backend/test_clones.py::test_the_clock_is_right_at_start_and_at_resume",
    "tests/backend/test_channels.py::test_shell_and_iopub",
    "tests/backend/test_channels.py::test_stdin_goes_to_the_client_that_asked",
    "tests/backend/test_channels.py::test_control_answers_during_a_cell",
    "tests/backend/test_channels.py::test_interrupt_stops_the_cell_and_keeps_the_state",
    "tests/backend/test_interrupt_lines.py",
    "tests/backend/test_datasets.py::test_each_is_read_only_at_its_name",
    "tests/backend/test_branches.py::test_kernels_and_checkpoints_come_back_from_disk",
]

# Two things that make a template slow to build here: warming up Jedi, and clearing all memory at boot,
# which a guest with half of its host's memory does not do.
QUICK_BUILD = {"WARMCELL_IMAGE": "quick", "WARMCELL_MEMORY_MIB": str(host.MEMORY_MIB // 2)}
NO_JEDI = recipe.Hooks(ready="get_ipython().Completer.use_jedi = False")


@dataclasses.dataclass(frozen=True)
class Plan:
    """What each lab host is to run."""

    pytest_arguments: list[str]
    env: dict[str, str]


def plan_for(options, pytest_arguments):
    if options.short:
        return Plan([*SHORT_SUITE, *pytest_arguments], QUICK_BUILD)
    if options.resumes:
        arguments = ["tests/lab/test_resumes.py", "--capture=no", "--timeout=0", *pytest_arguments]
        return Plan(arguments, {**QUICK_BUILD, "LAB_RESUMES": str(options.resumes)})
    return Plan(pytest_arguments or FULL_SUITE, {"WARMCELL_IMAGE": "small", "WARMCELL_MEMORY_MIB": "512"})


async def obtain_image(home):
    """Build the one root file system that serves both the lab host and its guests."""
    locked = (host.ROOT / "requirements/dev.txt").read_text()
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", locked, re.MULTILINE))
    small = recipe.load(host.ROOT / "tests/small.toml")
    source = msgspec.structs.replace(
        small,
        debian=[*small.debian, "bubblewrap"],
        python=[*small.python, *(f"{name}=={pins[name]}" for name in TEST_TOOLS)],
        requirements=(host.ROOT / "requirements/run.txt").read_text(),
    )
    image = await images.obtain(home, source, lambda step: print(step, flush=True))
    images.remember(home, source)
    images.remember(home, msgspec.structs.replace(source, name="quick", hooks=NO_JEDI))
    return image


def job(setup, plan, user):
    expected, settings = SETUPS[setup]
    env = {
        "PATH": "/usr/local/bin:/usr/bin:/usr/sbin",
        "PYTHONPATH": "/workspace/gateway:/workspace/guest_image",
        "WARMCELL_HOME": "/workspace/home",
        "LAB_EXPECTS": expected,
        **settings,
        **plan.env,
    }
    pytest = ["pytest", "-v", "--color=no", "--tb=short", f"--timeout={TEST_TIMEOUT}", "--durations=5"]
    tests = shlex.join(pytest + plan.pytest_arguments)
    return f"""
        export {" ".join(f"{name}={shlex.quote(value)}" for name, value in env.items())}
        cd /workspace
        {USERS[user]}
        echo "The lab host is up, for the {user} user"
        (run python3 tests/lab/build.py && run python3 -m {tests}) 2>&1 | cat
        echo "lab status ${{PIPESTATUS[0]}}"
        sleep infinity
    """


async def run(setup, image, script, core, firecracker):
    start = time.monotonic()
    async with host.running(image, script, core, firecracker) as (jail, console):
        try:
            while raw := await asyncio.wait_for(console.readline(), SILENCE_TIMEOUT):
                line = text.escaped(raw.decode(errors="replace").rstrip())
                print(f"{setup} {time.monotonic() - start:4.0f} s | {line}", flush=True)
                if line.startswith("lab status "):
                    return "passed" if line == "lab status 0" else "FAILED"
        except TimeoutError:
            return f"FAILED: the lab host printed nothing for {SILENCE_TIMEOUT} s"
        return f"FAILED: the lab host stopped. {jail.last_words()}"


async def main(setups, plan, user):
    settings = Settings.load()
    image = await obtain_image(settings.home / "lab")
    free_cores = asyncio.Queue()
    for core in os.sched_getaffinity(0):
        free_cores.put_nowait(core)

    async def outcome(setup):
        if setup == "firecracker" and not settings.firecracker:
            return "SKIPPED: set WARMCELL_FIRECRACKER to the program to run it"
        firecracker = settings.firecracker if setup == "firecracker" else None
        core = await free_cores.get()
        try:
            return await run(setup, image, job(setup, plan, user or USUAL_USERS[setup]), core, firecracker)
        finally:
            free_cores.put_nowait(core)

    outcomes = await asyncio.gather(*map(outcome, setups))
    for setup, result in zip(setups, outcomes, strict=True):
        print(f"{SETUPS[setup][0]}: {result}")
    return any(result.startswith("FAILED") for result in outcomes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments go to pytest.", allow_abbrev=False
    )
    parser.add_argument("--setup", action="append", choices=SETUPS, help="run only this one")
    parser.add_argument("--user", choices=USERS, help="run as this one; by default only vsock runs as root")
    part = parser.add_mutually_exclusive_group()
    part.add_argument("--short", action="store_true", help="only clones, identity, channels and suspends")
    part.add_argument("--resumes", type=int, metavar="N", help="only resume a kernel, this many times")
    options, rest = parser.parse_known_args()
    sys.exit(asyncio.run(main(options.setup or list(SETUPS), plan_for(options, rest), options.user)))
