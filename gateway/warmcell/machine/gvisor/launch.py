"""Starts gVisor's kernel, the Sentry, in a jail.

We start it ourselves, with `runsc boot`. The rest of `runsc` is there to make namespaces and to serve the
host's files, which takes capabilities and several processes. Our jail has done the first, and the guest
needs no host file but the image and its datasets. So the Sentry is jailed as a VMM is, except that it may use
ptrace. With datasets it runs as gVisor does by default, with `directfs`: it opens their files itself.
"""

import contextlib
import dataclasses
import fcntl
import json
import os
import socket
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from warmcell._util.units import MIB
from warmcell.link.link import Pipes
from warmcell.machine import jail
from warmcell.machine.base import DATASET_FOLDER, DISKS, INITRD, MEMORY, ROOTFS, Hardware, Size
from warmcell.machine.gvisor import gofer_stub
from warmcell.machine.gvisor.control import Control
from warmcell.machine.gvisor.save_restore import Layout, in_memory
from warmcell.machine.jail import Confinement, Jail
from warmcell_guest.shared import gvisor_abi

NAME = "guest"  # of the one container

_HOST_FACTS = {path: Path(path) for path in ("/proc/cpuinfo", "/proc/sys/vm/mmap_min_addr")}
_OPTIONS = ("--network=none", "--app-huge-pages=false", "--traceback=single")
_LINK_CAPACITY = MIB // 4  # system calls are dear in the guest, so a file is quicker in fewer of them

# The Sentry's descriptors. The jail's shell opens these, so that what is read-only is on a read-only mount.
_OPENED = {ROOTFS: 3, MEMORY: 4, DISKS[0]: 5, DISKS[1]: 6, INITRD: 7}
_NOTHING, _LOG = 8, 9
_FIRST_INHERITED = 300  # clear of those, and of 256 to 258, which the Sentry insists on

_CAPABILITIES = [  # the agent's, inside the sandbox
    f"CAP_{name}"
    for name in "CHOWN DAC_OVERRIDE FOWNER KILL MKNOD SETGID SETPCAP SETUID SYS_ADMIN SYS_PTRACE".split()  # noqa: SIM905
]
# Does the work of the initrd's `init`. A member of a cpio archive has a header of 110 bytes.
_INIT = f"""
import os, sys
with open({gvisor_abi.INITRD}, "rb") as initrd:
    while header := initrd.read(110):
        size, length = int(header[54:62], 16), int(header[94:102], 16)
        name = initrd.read(length + -(110 + length) % 4).rstrip(b"\\0").decode()
        content = initrd.read(size + -size % 4)[:size]
        if name.startswith("warmcell_guest/") and name.endswith((".py", ".flag")):
            os.makedirs(os.path.dirname("/run/warmcell/" + name), exist_ok=True)
            with open("/run/warmcell/" + name, "wb") as file:
                file.write(content)
os.execv(sys.executable, [sys.executable, "-P", "-m", "warmcell_guest.agent.main", "gvisor", *sys.argv[1:]])
"""


class Launched(NamedTuple):
    """A Sentry with no guest yet, and our ends of its connections."""

    jail: Jail
    control: Control
    gofer: socket.socket
    dataset_gofer: socket.socket | None
    link: Pipes


async def launch(
    tools: Path, hardware: Hardware, initrd: Path | None, ours: contextlib.ExitStack, *, has_slots: bool
) -> Launched:
    """With an `initrd`, it is for a boot. `has_slots` is whether the guest has a mount for datasets."""
    folder, size = hardware.disks[0].parent, hardware.size
    read_only, writable = hardware.read_only, dict(zip(DISKS, hardware.disks, strict=True))
    if initrd:
        read_only[INITRD], writable[MEMORY] = initrd, read_only.pop(MEMORY)
    with contextlib.ExitStack() as theirs:
        control = Control(folder, ours, theirs)
        gofer, their_gofer = jail.socket_pair(ours, theirs)
        from_host, to_guest = jail.pipe(theirs, ours, capacity=_LINK_CAPACITY)
        from_guest, to_host = jail.pipe(ours, theirs, capacity=_LINK_CAPACITY)
        descriptors = {
            "specification": in_memory([(0, _specification(size, has_slots))], theirs),
            "control": control.listener.fileno(),
            "started": in_memory([], theirs),
            "volume": theirs.enter_context(tempfile.TemporaryFile(dir=folder)).fileno(),
            "gofer": their_gofer,
            "from_host": from_host,
            "to_host": to_host,
        }
        dataset_gofer = None
        if has_slots:
            dataset_gofer, descriptors["dataset_gofer"] = jail.socket_pair(ours, theirs)
        for name, descriptor in descriptors.items():
            descriptors[name] = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _FIRST_INHERITED)
            theirs.callback(os.close, descriptors[name])
        opening = [f"{_OPENED[path]}<{path}" for path in read_only if path in _OPENED]
        opening += [f"{_OPENED[path]}<>{path}" for path in writable]
        script = f'unset PATH PWD SHLVL; exec "$@" {" ".join(opening)} {_NOTHING}<&0 {_LOG}>&1'
        # Each of the guest's processes has a few threads of its own on the host, and may block the Sentry's.
        processes = hardware.limits.processes + (6 + size.cpus) * gvisor_abi.max_processes(size.memory_mib)
        command = _command(hardware, descriptors, boot=bool(initrd))
        started = await Jail.start(
            ["/usr/bin/busybox", "sh", "-c", script, "sh", *command],
            Confinement(
                tools / "usr",
                read_only | _HOST_FACTS,
                writable,
                descriptors=list(descriptors.values()),
                lowest_descriptor=_FIRST_INHERITED,
                folders=[DATASET_FOLDER],
                limits=dataclasses.replace(hardware.limits, processes=processes),
                may_trace=True,
            ),
        )
    return Launched(started, control, gofer, dataset_gofer, Pipes(from_guest, to_guest))


def _command(hardware: Hardware, descriptors: Mapping[str, int], *, boot: bool) -> list[str]:
    size, gofers = hardware.size, [number for name, number in descriptors.items() if name.endswith("gofer")]
    passed_on = {
        gvisor_abi.FROM_HOST: descriptors["from_host"],
        gvisor_abi.TO_HOST: descriptors["to_host"],
        gvisor_abi.MEMORY: _OPENED[MEMORY],
        **{number: _OPENED[path] for number, path in zip(gvisor_abi.DISKS, DISKS, strict=True)},
        **({gvisor_abi.INITRD: _OPENED[INITRD]} if boot else {}),
    }
    # A guest keeps the number that it booted with. After that this only counts the Sentry's threads.
    processors = size.cpus if boot else size.cpus + 1
    return [
        *("/usr/bin/runsc", *_OPTIONS, f"--directfs={bool(hardware.datasets)}"),
        *("boot", "--bundle=/", "--product-name=warmcell"),
        *(f"--cpu-num={processors}", f"--total-memory={size.memory_mib * MIB}"),
        *(f"--spec-fd={descriptors['specification']}", f"--start-sync-fd={descriptors['started']}"),
        f"--controller-fd={descriptors['control']}",
        # For the root and then each of the specification's bind mounts: what is beneath, and what on top.
        "--gofer-mount-confs=erofs:none,none:anon" + ",lisafs:none" * len(gofers),
        *(f"--io-fds={number}" for number in (_OPENED[ROOTFS], *gofers)),
        f"--gofer-filestore-fds={descriptors['volume']}",
        *(f"--stdio-fds={number}" for number in (_NOTHING, _LOG, 1)),
        *(f"--pass-fd={ours}:{guests}" for guests, ours in passed_on.items()),
        NAME,
    ]


def _specification(size: Size, has_slots: bool) -> bytes:
    """The guest, in the terms of OCI's runtime specification."""
    process = {
        "args": ["/usr/bin/python3", "-c", _INIT, str(Layout.of(size).heaps)],
        "env": ["PYTHONPATH=/run/warmcell", "HOME=/"],
        "cwd": "/",
        "user": {"uid": 0, "gid": 0},
        "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), _CAPABILITIES),
    }
    mounts = [
        {"destination": "/run", "type": "tmpfs", "source": "/", "options": ["mode=755", "size=16m"]},
        {"destination": gvisor_abi.SECOND_ROOT, "type": "tmpfs", "source": "/"},
        {"destination": "/sys/fs/cgroup", "type": "cgroup", "source": "/"},
        {
            "destination": gvisor_abi.VOLUME,
            "type": "bind",
            "source": "/",
            "options": [f"size={size.disk_mib}m"],
        },
    ]
    for path in (gvisor_abi.MEMORY_TO_MAP, *[gvisor_abi.DATASET_SLOTS] * has_slots):
        mounts.append(
            {"destination": path, "type": "bind", "source": "/", "options": gofer_stub.MOUNT_OPTIONS}
        )
    root = {"path": "/", "readonly": True}
    return json.dumps({"ociVersion": "1.0.0", "process": process, "root": root, "mounts": mounts}).encode()
