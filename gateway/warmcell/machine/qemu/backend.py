"""The QEMU backend: a `microvm` machine with its disks, a way in for the Link, and nothing else."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Any

from qemu.qmp import QMPClient, QMPError

from warmcell._util import aio, text
from warmcell._util.units import MIB
from warmcell.errors import MachineError
from warmcell.machine import kvm
from warmcell.machine.base import (
    DATASETS,
    DISKS,
    INITRD,
    LINUX,
    MAX_DEVICE_STATE,
    MEMORY,
    ROOTFS,
    TIMEOUT,
    Backend,
    Hardware,
    Machine,
    MachineState,
)
from warmcell.machine.jail import Confinement, Jail, socket_pair
from warmcell.machine.memory import MappedMemory
from warmcell.machine.qemu import ioapic
from warmcell.machine.vsock import Vhost
from warmcell_guest.shared import datasets

# We report the monitor's failures ourselves; a VMM that we kill would be logged as one.
logging.getLogger("qemu.qmp").setLevel(logging.CRITICAL)

_SAVE_SET, _LOAD_SET, _DATASETS_SET = 1, 2, 3
_DISK_RETRY = 0.5  # seconds between tries of a write that the host's disk has refused

# KVM does not tell a second interrupt controller that an interrupt is over. A restored guest can then
# find one of its lines stuck, and that device silent for good. The interval timer, which Linux does not
# use, would wake an idle QEMU 36 times a second.
_MICROVM = "microvm,ioapic2=off,pit=off,memory-backend=ram,suppress-vmdesc=on"
# By machine version: the board, and its devices in the order that they are plugged in.
_DEVICES = [
    *(f"virtio-blk-device,drive={drive}" for drive in ("root", "first", "second")),
    *("virtio-serial-device,max_ports=2", "virtserialport,chardev=link"),
]
_MACHINES = {"3": (_MICROVM, _DEVICES), "4": (_MICROVM, [*_DEVICES, "virtio-blk-device,drive=datasets"])}
_PROCESSORS = {
    "kvm": ("-accel", "kvm", "-cpu", "host,vmx=off,svm=off"),  # a guest gets no hypervisor of its own
    # Told that string instructions are fast, a guest clears and copies memory one emulated byte at a time.
    "tcg": ("-accel", "tcg,tb-size=128", "-cpu", "max,la57=off,erms=off,fsrm=off,fsrs=off,fsrc=off,fzrm=off"),
}
_DATASETS_DRIVE = "if=none,id=datasets,readonly=on"
_SANDBOX = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"


class QemuMachine(Machine):
    vmm = "QEMU"

    def __init__(
        self,
        jail: Jail,
        hardware: Hardware,
        serial: socket.socket,
        vhost: Vhost | None,
        saved_devices: int,
        owned: contextlib.ExitStack,
    ) -> None:
        super().__init__(jail, hardware)
        self.memory = MappedMemory(jail.pid, hardware)
        self._serial = serial
        self._vhost = vhost
        self._saved_devices = saved_devices
        self._monitor = QMPClient()
        self._owned = owned
        self._changes = aio.Notifier()
        self._loaded = self._running = False
        self._may_run = False  # from `proceed` to the next `snapshot`

    async def connect(self, monitor: socket.socket) -> None:
        async with self._talking():
            await self._monitor.connect(monitor)
        for follower in (self._follow_events(), self._follow_process(), self._retry_disk()):
            self._owned.callback(aio.spawn(follower).cancel)

    async def command(self, name: str, arguments: Mapping[str, object] | None = None) -> None:
        async with self._talking():
            await self._monitor.execute(name, arguments)

    async def load_devices(self) -> None:
        await self.command("migrate-incoming", {"uri": f"file:/dev/fdset/{_LOAD_SET}"})
        await self._until(lambda: self._loaded)

    async def open_link(self, timeout: float = TIMEOUT) -> socket.socket:
        return await self._vhost.dial(self._serial, self.jail, timeout) if self._vhost else self._serial.dup()

    async def snapshot(self) -> MachineState:
        self._may_run = False
        await self.command("stop")
        os.lseek(self._saved_devices, 0, os.SEEK_SET)
        # Despite its name this needs no Xen: it is a migration without the memory.
        await self.command("xen-save-devices-state", {"filename": f"/dev/fdset/{_SAVE_SET}", "live": False})
        size = os.fstat(self._saved_devices).st_size
        if size > MAX_DEVICE_STATE:
            raise MachineError(f"QEMU's device state is over the limit of {MAX_DEVICE_STATE // MIB} MiB")
        with open(f"/proc/self/fd/{self._saved_devices}", "rb") as file:
            return MachineState(file.read(size), self.memory.changed_pages())

    def changed_bytes(self) -> int:
        return self.memory.changed_bytes()

    def freed_bytes(self) -> int:
        return self.memory.freed_bytes()

    async def proceed(self) -> None:
        self._running, self._may_run = False, True
        await self.command("cont")
        await self._until(lambda: self._running)

    async def kill(self) -> None:
        await aio.uninterrupted(self._kill())

    async def _kill(self) -> None:
        await super().kill()
        with self._owned, contextlib.suppress(QMPError, EOFError, OSError):
            await self._monitor.disconnect()

    async def _follow_events(self) -> None:
        async for event in self._monitor.events:
            self._on_event(dict(event))
            self._changes.notify()

    def _on_event(self, event: dict[str, Any]) -> None:
        match event:
            case {"event": "RESUME"}:
                self._running = True
            case {"event": "MIGRATION", "data": {"status": "completed"}}:
                self._loaded = True
            case {"event": "BLOCK_IO_ERROR", "data": {"reason": str(reason)}} if not self.disk_error:
                self.disk_error = text.one_line(reason) or "an I/O error"
                self.on_disk_error()

    async def _follow_process(self) -> None:
        await self.jail.wait()
        self._changes.notify()

    async def _retry_disk(self) -> None:
        """QEMU pauses the guest at a write that fails, and makes that write again when told to go on.

        So the guest's file system never sees the error, which would leave it read-only for good.
        """
        with contextlib.suppress(MachineError):
            while True:
                await self._changes.until(lambda: self.disk_error and self._may_run)
                await self.command("cont")
                await asyncio.sleep(_DISK_RETRY)
                if await self._is_running():
                    self.disk_error = None
                    self.on_disk_error()

    async def _is_running(self) -> bool:
        async with self._talking():
            status = await self._monitor.execute("query-status")
        return isinstance(status, dict) and status.get("running") is True

    async def _until(self, condition: Callable[[], bool]) -> None:
        async with self._talking():
            await self._changes.until(lambda: condition() or self.jail.ended)
            if self.jail.ended:
                raise EOFError("it exited")

    @contextlib.asynccontextmanager
    async def _talking(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(TIMEOUT):
                yield
        except (QMPError, EOFError, OSError) as error:
            raise await self.failure(error) from error


class Qemu(Backend):
    name, package = "qemu", "qemu-system-x86"
    machine_versions = tuple(_MACHINES)

    async def boot(self, hardware: Hardware, initrd: Path) -> Machine:
        arguments = [*hardware.size.kernel_arguments, "reboot=t"]
        if self.accelerator == "tcg":
            arguments.append("mitigations=off")  # an emulator does not speculate
            arguments.append(kvm.emulated_clock_argument())
        if self.transport == "vsock":
            arguments.append("warmcell.link=vsock-with-ticket")
        options = ["-kernel", LINUX, "-initrd", INITRD, "-append", " ".join(arguments)]
        async with self._launched(
            hardware, options, {LINUX: self.tools / "vmlinuz", INITRD: initrd}
        ) as machine:
            await machine.proceed()
            return machine

    async def restore(self, hardware: Hardware, state: MachineState) -> Machine:
        devices = ioapic.release_lines(state.devices)
        async with self._launched(hardware, ["-incoming", "defer"], {}, devices) as machine:
            # Memory goes first: a virtio device reads its rings as it is loaded.
            if state.pages:
                await aio.in_thread(machine.memory.write, state.pages)
            await machine.load_devices()
            return machine

    @contextlib.asynccontextmanager
    async def _launched(
        self, hardware: Hardware, options: list[str], files: dict[str, Path], devices: bytes = b""
    ) -> AsyncIterator[QemuMachine]:
        """A stopped machine, which is killed if the block fails.

        Everything that we exchange with QEMU goes through inherited descriptors. So the jail needs no
        writable folder, no other process can find the sockets, and nothing has to be polled for.
        """
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            monitor, their_monitor = socket_pair(ours, theirs)
            serial, their_serial = socket_pair(ours, theirs)
            save, load = _memory_file(ours, b"", os.O_WRONLY), _memory_file(theirs, devices, os.O_RDONLY)
            descriptors = [their_monitor, their_serial, save, load]
            command = [*self._command(hardware, *descriptors), *options]
            if hardware.datasets:
                descriptors.append(_memory_file(theirs, _joined(len(hardware.datasets)), os.O_RDONLY))
                command += ["-add-fd", f"fd={descriptors[-1]},set={_DATASETS_SET}"]
                command += ["-drive", f"{_DATASETS_DRIVE},format=vmdk,file=/dev/fdset/{_DATASETS_SET}"]
            elif self.machine_version != "3":
                empty = f"driver=null-co,read-zeroes=on,size={datasets.SLOTS * datasets.SLOT_BYTES}"
                command += ["-drive", f"{_DATASETS_DRIVE},{empty}"]
            if vhost := Vhost(theirs) if self.transport == "vsock" else None:
                command += [
                    "-device",
                    f"vhost-vsock-device,guest-cid={vhost.guest_id},vhostfd={vhost.descriptor}",
                ]
                descriptors.append(vhost.descriptor)
            jail = await Jail.start(
                command,
                Confinement(
                    self.tools / "usr",
                    read_only=hardware.read_only | files,
                    sealed=hardware.sealed,
                    writable=dict(zip(DISKS, hardware.disks, strict=True)),
                    descriptors=descriptors,
                    devices=[kvm.DEVICE] if self.accelerator == "kvm" else [],
                    limits=hardware.limits,
                ),
            )
            machine = QemuMachine(jail, hardware, serial, vhost, save, ours.pop_all())
        try:
            await machine.connect(monitor)
            yield machine
        except BaseException:
            await machine.kill()
            raise

    def _command(self, hardware: Hardware, monitor: int, serial: int, save: int, load: int) -> list[str]:
        memory = f"{hardware.size.memory_mib}M"
        # Merged pages would tell one guest what another holds, and a core dump would hold it all.
        ram = f"id=ram,size={memory},mem-path={MEMORY},readonly=on,rom=off,merge=off,dump=off"
        drive = "if=none,format=raw,file.locking=off"
        disk = f"{drive},cache=writeback,discard=unmap,werror=stop"
        board, devices = _MACHINES[self.machine_version]
        return [
            "/usr/bin/qemu-system-x86_64",
            *("-S", "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none"),
            *("-sandbox", _SANDBOX),
            *("-machine", board, "-bios", "qboot.rom"),
            *_PROCESSORS[self.accelerator],
            *("-smp", str(hardware.size.cpus), "-m", memory),
            *("-object", f"memory-backend-file,{ram}"),
            *("-drive", f"{drive},id=root,file={ROOTFS},readonly=on"),
            *("-drive", f"{disk},id=first,file={DISKS[0]}", "-drive", f"{disk},id=second,file={DISKS[1]}"),
            *("-chardev", f"socket,id=link,fd={serial}"),
            *(word for device in devices for word in ("-device", device)),
            *("-chardev", "stdio,id=console,signal=off", "-serial", "chardev:console"),
            *("-chardev", f"socket,id=monitor,fd={monitor}", "-mon", "monitor,mode=control"),
            *("-add-fd", f"fd={save},set={_SAVE_SET}", "-add-fd", f"fd={load},set={_LOAD_SET}"),
            *("-global", "migration.send-configuration=off", "-global", "migration.x-events=on"),
        ]


def _joined(count: int) -> bytes:
    """A VMDK descriptor of one disk that has the first slots, since the board has room for few devices."""
    extents = (f'RW {datasets.SLOT_BYTES // datasets.SECTOR} FLAT "{path}" 0' for path in DATASETS[:count])
    lines = ["version=1", "CID=0", "parentCID=ffffffff", 'createType="monolithicFlat"', *extents, ""]
    return "\n".join(lines).encode()


def _memory_file(owner: contextlib.ExitStack, content: bytes, access: int) -> int:
    """A file with no name. QEMU takes one from a descriptor set only if its access mode is exactly right."""
    with open(os.memfd_create("devices"), "wb") as file:
        file.write(content)
        descriptor = os.open(f"/proc/self/fd/{file.fileno()}", access)
    owner.callback(os.close, descriptor)
    return descriptor
