"""Chooses the backend: the best of those that the settings allow, and that really boots on this host."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from warmcell._util import aio, scratch, sparse, text
from warmcell._util.units import MIB
from warmcell.errors import HostError, InvalidInput
from warmcell.image import initrd
from warmcell.machine import kvm
from warmcell.machine.base import Backend, Hardware, Machine, MachineState, Size
from warmcell.machine.firecracker import release
from warmcell.machine.qemu.backend import Qemu
from warmcell.machine.vsock import Vhost
from warmcell.settings import Settings
from warmcell.storage import probe_cache
from warmcell.storage.artifacts import Artifact, ArtifactStore, Progress

BOOT_TIMEOUT = 60.0

_TRY_GVISOR = (
    'Emulation is about ten times slower than this host. `backend = "gvisor"` runs at its speed, '
    "but in a user-space kernel, not a VM; see docs/backends.md"
)
_TRIAL_SIZE = Size(memory_mib=256, cpus=1, disk_mib=1)
_TRIAL_INIT = b"#!/bin/busybox sh\necho warmcell has booted\nexec /bin/busybox sleep 999\n"


@dataclasses.dataclass(frozen=True)
class Choice:
    backend: Backend
    reasons: list[str]  # why nothing better was chosen

    @property
    def advice(self) -> str | None:
        """For a user who has been given emulation, and did not ask for it."""
        return _TRY_GVISOR if self.reasons and not self.backend.native else None


def check_request(settings: Settings) -> None:
    """Refuse what is plainly impossible, before anything is built."""
    if settings.backend == "firecracker" and not _allows_firecracker(settings):
        raise InvalidInput("Firecracker needs KVM and vsock; set `accelerator` and `transport` to auto")
    if settings.backend == "gvisor":
        from warmcell.machine.gvisor.launch import check_host

        if (settings.accelerator, settings.transport) != ("auto", "auto"):
            raise InvalidInput("gVisor has no choice of `accelerator` or `transport`; set them to auto")
        with _explained("gVisor was asked for"):
            check_host()
    if _needs_kvm(settings):
        with _explained("KVM was asked for"):
            kvm.check()


def predict(settings: Settings) -> Choice | None:
    """What `choose` will say, if that is certain with no tools to try."""
    if settings.backend == "gvisor":
        return Choice(_gvisor(Path(), ""), [])
    reasons = []
    if settings.accelerator != "tcg":
        try:
            kvm.check()
            return None
        except HostError as error:
            reasons.append(f"No KVM: {error}")
    return Choice(Qemu(Path(), "", "tcg", _qemu_transport(settings)), reasons)


async def choose(settings: Settings, tools: Artifact, progress: Progress, *, download: bool = True) -> Choice:
    """What was asked for by name is never replaced: that raises HostError."""
    if settings.backend == "gvisor":
        return Choice(recall(tools, {"backend": "gvisor"}), [])
    accelerator, reasons = "tcg", []
    if settings.accelerator != "tcg":
        try:
            kvm.check()
            await _try_booting(_qemu(tools, "kvm", "virtio-serial"), tools, progress)
            accelerator = "kvm"
        except HostError as error:
            if _needs_kvm(settings):
                raise HostError(f"KVM was asked for, but {error}") from error
            reasons.append(f"No KVM: {error}")
    if accelerator == "kvm" and _allows_firecracker(settings):
        try:
            backend = _firecracker(tools, await release.obtain(settings, tools, progress, download=download))
            await _try_booting(backend, tools, progress)
            return Choice(backend, reasons)
        except HostError as error:
            if settings.backend == "firecracker":
                raise HostError(f"Firecracker was asked for, but {error}") from error
            reasons.append(f"No Firecracker: {error}")
    return Choice(_qemu(tools, accelerator, _qemu_transport(settings)), reasons)


def recall(tools: Artifact, metadata: Mapping[str, str]) -> Backend:
    """The backend that a template's facts describe."""
    if metadata["backend"] == "firecracker":
        return _firecracker(tools, ArtifactStore(tools.home, "vmms").get(metadata["program"]))
    if metadata["backend"] == "gvisor":
        return _gvisor(tools.path, tools.metadata["debian"]["runsc"])
    return _qemu(tools, metadata["accelerator"], metadata["transport"])


def _needs_kvm(settings: Settings) -> bool:
    return settings.accelerator == "kvm" or settings.backend == "firecracker"


def _allows_firecracker(settings: Settings) -> bool:
    return (
        settings.backend != "qemu" and settings.accelerator != "tcg" and settings.transport != "virtio-serial"
    )


def _qemu_transport(settings: Settings) -> str:
    if settings.transport != "vsock":
        return "virtio-serial"
    with _explained("vsock was asked for"):
        Vhost.check()
    return "vsock"


def _qemu(tools: Artifact, accelerator: str, transport: str) -> Backend:
    return Qemu(tools.path, tools.metadata["debian"]["qemu-system-x86"], accelerator, transport)


def _firecracker(tools: Artifact, program: Artifact) -> Backend:
    from warmcell.machine.firecracker.backend import Firecracker

    return Firecracker(tools.path, program / "firecracker", program.metadata["version"])


def _gvisor(tools: Path, version: str) -> Backend:
    from warmcell.machine.gvisor.backend import Gvisor

    return Gvisor(tools, version)


async def _try_booting(backend: Backend, tools: Artifact, progress: Progress) -> None:
    """And taking snapshots, of a booted guest and of a restored one, which a backend does differently."""

    async def trial() -> None:
        progress(f"Trying {backend.name} with KVM")
        with scratch.folder(tools.home) as folder:
            (folder / "initrd").write_bytes(initrd.build(tools, {"init": _TRIAL_INIT}))
            (folder / "initrd").chmod(0o444)
            hardware = Hardware.blank(_TRIAL_SIZE, folder / "initrd", folder)
            async with contextlib.AsyncExitStack() as stack:
                stack.push_async_callback((booted := await backend.boot(hardware, folder / "initrd")).kill)
                await _await_boot(booted)
                state, saved = await booted.snapshot(), dataclasses.replace(hardware, memory=folder / "saved")
                await aio.in_thread(sparse.create, saved.memory, _TRIAL_SIZE.memory_mib * MIB, state.pages)
                saved.memory.chmod(0o444)
                stack.push_async_callback(
                    (clone := await backend.restore(saved, MachineState(state.devices))).kill
                )
                await clone.proceed()
                await clone.snapshot()

    await probe_cache.once(tools.home, [tools.id, backend.compatibility], trial)


async def _await_boot(machine: Machine) -> None:
    deadline = time.monotonic() + BOOT_TIMEOUT
    while "warmcell has booted" not in machine.jail.log:
        if machine.jail.ended or time.monotonic() > deadline:
            console = text.one_line(machine.jail.last_words(2)) or "nothing"
            raise HostError(
                f"a guest did not boot in {BOOT_TIMEOUT:g} s on {machine.vmm} (it said {console})"
            )
        await asyncio.sleep(0.05)


@contextlib.contextmanager
def _explained(request: str) -> Iterator[None]:
    try:
        yield
    except HostError as error:
        raise HostError(f"{request}, but {error}") from error
