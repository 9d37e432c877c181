"""The Firecracker backend: its disks, a vsock device that ends in a Unix socket, and nothing else."""

import asyncio
import contextlib
import dataclasses
import os
import socket
import stat
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Self

from warmcell._util import aio, sparse
from warmcell.errors import MachineError
from warmcell.machine import kvm, vsock
from warmcell.machine.base import (
    DATASETS,
    DISKS,
    INITRD,
    LINUX,
    MAX_DEVICE_STATE,
    MEMORY,
    TIMEOUT,
    Backend,
    Hardware,
    Machine,
    MachineState,
)
from warmcell.machine.firecracker import release
from warmcell.machine.firecracker.api import API_SOCKET, DEVICE_STATE, RUN, VSOCK_SOCKET, Api
from warmcell.machine.jail import Confinement, Jail
from warmcell.machine.memory import MappedMemory
from warmcell.machine.spec import Mode
from warmcell.settings import Settings
from warmcell.storage.artifacts import Artifact, ArtifactStore, Metadata, Progress
from warmcell_guest.shared import datasets
from warmcell_guest.shared.wire import VSOCK_PORT


class FirecrackerMachine(Machine):
    """A Firecracker process. It can write RUN, which has its sockets, so we follow no link there."""

    vmm = "Firecracker"

    def __init__(self, jail: Jail, hardware: Hardware, *, booted: bool) -> None:
        super().__init__(jail, hardware)
        self.memory = MappedMemory(jail.pid, hardware)
        self._booted = booted  # then its memory is anonymous, and only Firecracker can write it out
        self._api: Api | None = None

    async def connect(self) -> None:
        """Firecracker takes no inherited socket, so this polls for its own."""
        async with self._talking(), asyncio.timeout(TIMEOUT):
            while not self._api:
                with socket.socket(socket.AF_UNIX) as connection:
                    try:
                        self._connect(connection, API_SOCKET)
                        self._api = Api(connection.dup())
                    except OSError:
                        if self.jail.ended:
                            raise
                        await asyncio.sleep(0.002)

    async def tell(self, request: Callable[[Api], None]) -> None:
        assert self._api is not None
        async with self._talking():
            await aio.in_thread(request, self._api)

    async def load(self, state: MachineState) -> None:
        async with self._talking():
            with self._path(DEVICE_STATE).open("xb") as file:
                os.fchmod(file.fileno(), 0o444)
                file.write(state.devices)
        await self.tell(Api.load)
        # Unlike QEMU's, its devices do not look at their rings until the guest runs. This may put back
        # the VMGenID that the load has just changed, which is right for a resume: it is no new guest.
        if state.pages:
            await aio.in_thread(self.memory.write, state.pages)

    async def open_link(self, timeout: float = TIMEOUT) -> socket.socket:
        async def knock(connection: socket.socket) -> None:
            self._connect(connection, VSOCK_SOCKET)
            connection.send(b"CONNECT %d\n" % VSOCK_PORT)
            # "OK <port>\n", a byte at a time: the agent's answer is right behind it.
            for _ in range(32):
                if await asyncio.get_running_loop().sock_recv(connection, 1) in (b"\n", b""):
                    return

        return await vsock.dial(socket.AF_UNIX, knock, self.jail, timeout)

    async def snapshot(self) -> MachineState:
        async with self._talking():
            self._path(DEVICE_STATE).unlink(missing_ok=True)
            await self.tell(lambda api: api.save(with_memory=self._booted))
            with self._pinned(DEVICE_STATE, stat.S_IFREG) as path, open(path, "rb") as file:
                devices = file.read(MAX_DEVICE_STATE)
        return MachineState(
            devices, sparse.read(self.hardware.memory) if self._booted else self.memory.changed_pages()
        )

    def changed_bytes(self) -> int:
        return self.memory.changed_bytes()

    def freed_bytes(self) -> int:
        return self.memory.freed_bytes()

    async def proceed(self) -> None:
        await self.tell(Api.resume)

    async def kill(self) -> None:
        try:
            await super().kill()
        finally:
            if self._api:
                self._api.close()

    def _path(self, name: str) -> Path:
        if self.jail.ended:  # its process id may be another's by now
            raise ProcessLookupError("it exited")
        return Path(f"/proc/{self.jail.pid}/root{RUN}/{name}")

    @contextlib.contextmanager
    def _pinned(self, name: str, kind: int) -> Iterator[str]:
        """A short path that leads to this file, whatever becomes of its name."""
        descriptor = os.open(self._path(name), os.O_PATH | os.O_NOFOLLOW)
        try:
            if stat.S_IFMT(os.fstat(descriptor).st_mode) != kind:
                raise MachineError(f"Firecracker has put something else in the place of its {name} file")
            yield f"/proc/self/fd/{descriptor}"
        finally:
            os.close(descriptor)

    def _connect(self, connection: socket.socket, name: str) -> None:
        connection.setblocking(False)
        with self._pinned(name, stat.S_IFSOCK) as path:
            connection.connect(path)

    @contextlib.asynccontextmanager
    async def _talking(self) -> AsyncIterator[None]:
        try:
            yield
        except OSError as error:
            raise await self.failure(error) from error


class Firecracker(Backend):
    name = "firecracker"
    # 4 hides VMX and SVM, and 5 has slots for datasets. A snapshot says both itself, so all restore alike.
    machine_versions = ("3", "4", "5")
    writable_paths = (*DISKS, RUN)

    def __init__(self, tools: Path, program: Artifact) -> None:
        super().__init__(tools, program.metadata["version"], "kvm", "vsock")
        self.program = program / "firecracker"

    @classmethod
    async def install(
        cls, tools: Artifact, mode: Mode, settings: Settings, progress: Progress, *, download: bool
    ) -> Self:
        return cls(tools.path, await release.obtain(settings, tools, progress, download=download))

    @classmethod
    def _recall_vmm(cls, tools: Artifact, metadata: Metadata) -> Self:
        return cls(tools.path, ArtifactStore(tools.home, "vmms").get(metadata["program"]))

    @classmethod
    def own_artifacts(cls, home: Path, metadata: Metadata) -> list[Path]:
        return [home / "vmms" / metadata["program"]]

    @property
    def compatibility(self) -> dict[str, str]:
        return {**super().compatibility, "program": self.program.parent.name}

    async def boot(self, hardware: Hardware, initrd: Path) -> Machine:
        empty = hardware.memory.with_name("empty-slot")
        sparse.create(empty, datasets.SLOT_BYTES)
        empty.chmod(0o444)
        hardware = dataclasses.replace(hardware, datasets=[empty] * datasets.SLOTS)
        async with self._launched(hardware, {LINUX: self.tools / "vmlinux", INITRD: initrd}) as machine:
            await machine.tell(lambda api: api.boot(hardware.size))
            return machine

    async def restore(self, hardware: Hardware, state: MachineState) -> Machine:
        async with self._launched(hardware, {}) as machine:
            await machine.load(state)
            return machine

    @contextlib.asynccontextmanager
    async def _launched(self, hardware: Hardware, boot: dict[str, Path]) -> AsyncIterator[FirecrackerMachine]:
        """A machine with no guest yet, which is killed if the block fails."""
        unused_slots = dict.fromkeys(DATASETS, hardware.rootfs)  # each has to open
        read_only = {release.PROGRAM: self.program, **unused_slots, **hardware.read_only, **boot}
        writable = dict(zip(DISKS, hardware.disks, strict=True))
        if boot:
            writable[MEMORY] = read_only.pop(MEMORY)
        jail = await Jail.start(
            [release.PROGRAM, "--api-sock", f"{RUN}/{API_SOCKET}", "--level", "Warning"],
            Confinement(
                self.tools / "usr",
                read_only,
                writable,
                sealed=hardware.sealed,
                devices=[kvm.DEVICE],
                tmpfs={RUN: MAX_DEVICE_STATE},
                limits=hardware.limits,
            ),
        )
        machine = FirecrackerMachine(jail, hardware, booted=bool(boot))
        try:
            await machine.connect()
            yield machine
        except BaseException:
            await machine.kill()
            raise
