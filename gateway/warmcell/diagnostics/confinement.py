"""Looks at a running VMM from outside, as the host's kernel describes it."""

import os
from collections.abc import Collection
from pathlib import Path

from warmcell.diagnostics.harness import Harness, require
from warmcell.machine.base import DISKS

_NAMESPACES = ("user", "mnt", "pid", "ipc", "net")
_DEVICES = {"null", "zero", "full", "random", "urandom", "tty", "pts", "kvm"}
# A host that has loaded a tunnel driver gives every new namespace one of these. They are down.
_PLACEHOLDER_DEVICES = {
    "lo",
    "tunl0",
    "sit0",
    "gre0",
    "gretap0",
    "erspan0",
    "ip6tnl0",
    "ip6gre0",
    "ip_vti0",
    "ip6_vti0",
}
_LOCKED_DOWN = {"CapPrm": 0, "CapEff": 0, "CapBnd": 0, "CapAmb": 0, "NoNewPrivs": 1, "Seccomp": 2}


async def vmm_jail(harness: Harness) -> str:
    async with harness.kernel() as kernel:
        found = faults(kernel.vmm_pid, harness.canary_file, harness.template.backend.writable_paths)
    require(not found, "the VMM " + "; ".join(found))
    return "own namespaces, seccomp, no capabilities or environment, not root; only its disks are writable"


def faults(pid: int, host_file: Path, writable: Collection[str] = DISKS) -> list[str]:
    """Each way in which a process is not jailed."""
    process = Path("/proc", str(pid))
    lines = (process / "status").read_text(errors="replace").splitlines()
    status = {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
    found = [
        f"shares our {name} namespace"
        for name in _NAMESPACES
        if os.readlink(process / "ns" / name) == os.readlink(f"/proc/self/ns/{name}")
    ]
    found += [
        f"has {name} {status[name][0]}" for name, ok in _LOCKED_DOWN.items() if int(status[name][0], 16) != ok
    ]
    devices = [line.split(":")[0].strip() for line in (process / "net/dev").read_text().splitlines()[2:]]
    symptoms = {
        "runs as the host's root": "0" in status["Uid"] + status["Gid"] + status["Groups"],
        "has an environment": (process / "environ").read_bytes(),
        "has a network device": not _PLACEHOLDER_DEVICES.issuperset(devices),
        "sees the host's files": os.path.exists(f"{process}/root{host_file}"),
    }
    found += [fault for fault, present in symptoms.items() if present]
    allowed = {*writable, *(f"/dev/{name}" for name in _DEVICES)}
    return found + [f"can write {path}" for path in _writable_mounts(process) if path not in allowed]


def _writable_mounts(process: Path) -> list[str]:
    mounts = (line.split() for line in (process / "mountinfo").read_text(errors="replace").splitlines())
    return [fields[4] for fields in mounts if "rw" in fields[5].split(",")]
