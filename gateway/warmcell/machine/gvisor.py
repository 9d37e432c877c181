"""The gVisor backend: a user-space kernel, the Sentry, in the place of a VMM.

We start the Sentry ourselves, with `runsc boot`. The rest of `runsc` is there to make namespaces and to
serve the host's files, which takes capabilities and several processes. Our jail has done the first, and
the guest needs no host file but the image. So the Sentry is jailed as a VMM is, but that it may use ptrace.
"""

import contextlib
import dataclasses
import fcntl
import itertools
import json
import os
import socket
import tempfile
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from pathlib import Path
from typing import TypeVar

from warmcell import waiting
from warmcell.errors import MachineError
from warmcell.machine import gvisor_checkpoint as checkpoints
from warmcell.machine import gvisor_gofer, jail, sparse
from warmcell.machine.base import (
    DISKS,
    INITRD,
    MEMORY,
    PATIENCE,
    ROOTFS,
    Backend,
    Hardware,
    Machine,
    Size,
    State,
    Usage,
)
from warmcell.machine.gvisor_checkpoint import Layout
from warmcell.machine.gvisor_control import Control
from warmcell.machine.jail import Confinement, Jail
from warmcell.machine.link import Pipes
from warmcell.machine.sparse import Extent
from warmcell_guest import sentry
from warmcell_guest.wire import MIB

T = TypeVar("T")

_DEVICES = b"warmcell gvisor 1\n"  # all that matters is in the pages
_HOST_FACTS = ("/proc/cpuinfo", "/proc/sys/vm/mmap_min_addr")  # the jail has no /proc
_FIRST_FREE_DESCRIPTOR = 300  # the jail's shell opens the lowest, and the Sentry insists on 256 to 258
_LOOPBACK = {
    "Name": "lo",
    "Addresses": [{"Address": "127.0.0.1", "PrefixLen": 8}, {"Address": "::1", "PrefixLen": 128}],
    "Routes": [  # the masks are in base64
        {"Destination": {"IP": "127.0.0.0", "Mask": "/wAAAA=="}},
        {"Destination": {"IP": "::1", "Mask": "/////////////////////w=="}},
    ],
}
_CAPABILITIES = [  # the agent's, inside the sandbox
    f"CAP_{name}"
    for name in "CHOWN DAC_OVERRIDE FOWNER KILL MKNOD SETGID SETPCAP SETUID SYS_ADMIN SYS_PTRACE".split()  # noqa: SIM905
]
# Does the work of the initrd's `init`. A member of a cpio archive has a header of 110 bytes.
_INIT = f"""
import os, sys
os.makedirs("/run/warmcell/warmcell_guest")
with open({sentry.INITRD}, "rb") as initrd:
    while header := initrd.read(110):
        size, length = int(header[54:62], 16), int(header[94:102], 16)
        name = initrd.read(length + -(110 + length) % 4).rstrip(b"\\0").decode()
        content = initrd.read(size + -size % 4)[:size]
        if name.startswith("warmcell_guest/"):
            with open("/run/warmcell/" + name, "wb") as file:
                file.write(content)
os.execv(sys.executable, [sys.executable, "-P", "-m", "warmcell_guest.agent", "gvisor", *sys.argv[1:]])
"""


class GvisorMachine(Machine):
    vmm = "gVisor"

    def __init__(
        self, jail: Jail, hardware: Hardware, control: Control, link: Pipes, owned: contextlib.ExitStack
    ) -> None:
        super().__init__(jail, hardware)
        self._control = control
        self._link = link
        self._owned = owned
        self._layout = Layout.of(hardware.size)
        self._booted = False
        self._until_running = owned.enter_context(contextlib.ExitStack())
        self._checkpoint: int | None = None  # which `proceed` has yet to load
        self._saving: Generator[Extent, None, None] | None = None

    async def boot(self, gofer: socket.socket) -> None:
        with self._until_running:
            await self._furnish(gofer)
            await self._ask(self._control.call, "containerManager.StartRoot", "guest")
            self._until_running.callback(os.close, image := os.open(self._inside(ROOTFS), os.O_RDONLY))
            where = {"ContainerID": "guest", "Destination": sentry.SECOND_ROOT, "FsType": "erofs"}
            await self._ask(self._control.call, "containerManager.Mount", where, [image])
        self._booted = True

    async def make_ready(self, gofer: socket.socket, state: State) -> None:
        """gVisor cannot load a checkpoint without running it, so that is left to `proceed`."""
        if state.devices != _DEVICES:
            raise MachineError("this snapshot is not gVisor's, or is from a later warmcell")
        if state.pages:
            self._checkpoint = await waiting.in_thread(
                checkpoints.in_memory, state.pages, self._until_running
            )
        template = await self._furnish(gofer)
        self._checkpoint = self._checkpoint or template

    async def open_link(self, patience: float = PATIENCE) -> Pipes:
        return Pipes(*map(os.dup, self._link))

    async def snapshot(self) -> State:
        await self._ask(self._control.call, "containerManager.Pause")
        self._saving = self._save()
        return State(_DEVICES, self._saving)

    async def proceed(self) -> None:
        if self._checkpoint is not None:
            with self._until_running:
                checkpoint, self._checkpoint = self._checkpoint, None
                await self._ask(checkpoints.load, self._control, self._layout, checkpoint)
        else:
            self._stop_saving()
            await self._ask(self._control.call, "containerManager.Resume")

    async def kill(self) -> None:
        with self._owned:
            await super().kill()
            self._stop_saving()

    def usage(self) -> Usage:
        """The guest's processes are the Sentry's descendants, and their memory is in a file of its."""
        with contextlib.suppress(OSError):
            if not self.jail.ended:
                seconds = sum(Usage.of(pid).cpu_seconds for pid in _family(self.jail.pid))
                files = Path(f"/proc/{self.jail.pid}/fd").iterdir()
                held = sum(file.stat().st_blocks for file in files if "memfd:runsc-" in os.readlink(file))
                return Usage(seconds, super().usage().memory_bytes + held * 512)
        return Usage()

    def _save(self) -> Generator[Extent, None, None]:
        try:
            yield from checkpoints.save(self._control, self._layout)
        except OSError as error:
            raise MachineError(f"gVisor could not take a snapshot: {error}") from error
        if self._booted:
            yield from sparse.read(self.hardware.memory)

    def _stop_saving(self) -> None:
        """If not all of the pages were wanted, the Sentry finds its pipes closed and gives up."""
        if self._saving:
            self._saving.close()

    async def _furnish(self, gofer: socket.socket) -> int:
        """Give the Sentry its loopback and the memory file, which is returned."""

        def furnish() -> int:
            self._control.call("Network.CreateLinksAndRoutes", {"LoopbackLinks": [_LOOPBACK]})
            memory = os.open(self._inside(MEMORY), os.O_RDONLY)
            self._until_running.callback(os.close, memory)
            gvisor_gofer.offer(gofer, memory)
            return memory

        return await self._ask(furnish)

    def _inside(self, path: str) -> str:
        """What is opened this way is on the jail's mount, and so is read-only if that is."""
        return f"/proc/{self.jail.pid}/root{path}"

    async def _ask(self, request: Callable[..., T], *arguments: object) -> T:
        try:
            return await waiting.in_thread(request, *arguments)
        except OSError as error:
            raise await self.failure(error) from error


class Gvisor(Backend):
    name, accelerator, transport = "gvisor", "systrap", "pipe"

    def most_stored_mib(self, size: Size) -> int:
        """/workspace is in a file of its own, twice on the disk while that is updated, and in a snapshot."""
        return size.memory_mib + 4 * size.disk_mib

    async def boot(self, hardware: Hardware, initrd: Path) -> Machine:
        for path in (hardware.memory, *hardware.disks):
            path.chmod(0o600)  # the guest keeps these modes, and anyone there can try a file through /proc
        async with self._launched(hardware, initrd) as (machine, gofer):
            await machine.boot(gofer)
            return machine

    async def restore(self, hardware: Hardware, state: State) -> Machine:
        async with self._launched(hardware, None) as (machine, gofer):
            await machine.make_ready(gofer, state)
            return machine

    @contextlib.asynccontextmanager
    async def _launched(
        self, hardware: Hardware, initrd: Path | None
    ) -> AsyncIterator[tuple[GvisorMachine, socket.socket]]:
        """A Sentry with no guest yet, which is killed if the block fails."""
        folder, size = hardware.disks[0].parent, hardware.size
        read_only = {ROOTFS: hardware.rootfs, **({INITRD: initrd} if initrd else {MEMORY: hardware.memory})}
        writable = dict(zip(DISKS, hardware.disks, strict=True)) | (
            {MEMORY: hardware.memory} if initrd else {}
        )
        # The jail's shell opens these, so that the Sentry holds what is read-only by a read-only mount.
        opened = {path: number for number, path in enumerate([*read_only, *writable], start=3)}
        redirections = " ".join(
            f"{number}{'<>' if path in writable else '<'}{path}" for path, number in opened.items()
        )
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            control = Control(folder, ours, theirs)
            (from_host, to_guest), (from_guest, to_host) = jail.pipe(theirs, ours), jail.pipe(ours, theirs)
            gofer, their_gofer = jail.socket_pair(ours, theirs)
            inherited: list[int] = []

            def given(descriptor: int) -> int:
                inherited.append(fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _FIRST_FREE_DESCRIPTOR))
                theirs.callback(os.close, inherited[-1])
                return inherited[-1]

            guests = {
                sentry.FROM_HOST: given(from_host),
                sentry.TO_HOST: given(to_host),
                sentry.MEMORY: opened[MEMORY],
                **{number: opened[path] for number, path in zip(sentry.DISKS, DISKS, strict=True)},
                **({sentry.INITRD: opened[INITRD]} if initrd else {}),
            }
            command = [
                *(
                    "/usr/bin/busybox",
                    "sh",
                    "-c",
                    f'unset PWD SHLVL PATH; exec "$@" {redirections} 8>&1 9>&0',
                    "sh",
                ),
                *("/usr/bin/runsc", "--network=none", "--directfs=false", "--app-huge-pages=false"),
                *("boot", "--bundle=/", "--product-name=warmcell"),
                f"--spec-fd={given(checkpoints.in_memory([(0, _specification(size))], theirs))}",
                f"--controller-fd={given(control.listener.fileno())}",
                f"--start-sync-fd={given(theirs.enter_context(open(os.devnull, 'wb')).fileno())}",
                f"--gofer-filestore-fds={given(theirs.enter_context(tempfile.TemporaryFile(dir=folder)).fileno())}",
                *(
                    f"--io-fds={opened[ROOTFS]}",
                    f"--io-fds={given(their_gofer)}",
                    "--gofer-mount-confs=erofs:none,none:anon,lisafs:none",
                ),
                *(f"--stdio-fds={number}" for number in (9, 8, 1)),
                *(f"--pass-fd={host}:{guest}" for guest, host in guests.items()),
                *(
                    f"--cpu-num={size.cpus + (0 if initrd else 1)}",
                    f"--total-memory={size.memory_mib * MIB}",
                    "guest",
                ),
            ]
            confinement = Confinement(
                self.tools / "usr",
                read_only | {path: Path(path) for path in _HOST_FACTS},
                writable,
                descriptors=inherited,
                limits=dataclasses.replace(
                    size.limits,
                    processes=128 + 6 * sentry.MAX_PROCESSES,
                ),
                may_trace=True,
            )
            started = await Jail.start(command, confinement)
            machine = GvisorMachine(started, hardware, control, Pipes(from_guest, to_guest), ours.pop_all())
        try:
            yield machine, gofer
        except BaseException:
            await machine.kill()
            raise


def _specification(size: Size) -> bytes:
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
        {"destination": sentry.SECOND_ROOT, "type": "tmpfs", "source": "/"},
        {"destination": "/sys/fs/cgroup", "type": "cgroup", "source": "/"},
        {"destination": sentry.VOLUME, "type": "bind", "source": "/", "options": [f"size={size.disk_mib}m"]},
        {
            "destination": sentry.MEMORY_TO_MAP,
            "type": "bind",
            "source": "/",
            "options": gvisor_gofer.MOUNT_OPTIONS,
        },
    ]
    root = {"path": "/", "readonly": True}
    return json.dumps({"ociVersion": "1.0.0", "process": process, "root": root, "mounts": mounts}).encode()


def _family(pid: int) -> Iterator[int]:
    yield pid
    with contextlib.suppress(OSError):
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
        for child in itertools.chain.from_iterable(map(str.split, lists)):
            yield from _family(int(child))
