"""Chooses the backend: the best of those that the settings allow, and that really boots on this host."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path

from warmcell._util import aio, scratch, sparse, text
from warmcell._util.units import MIB
from warmcell.errors import HostError
from warmcell.image import initrd
from warmcell.machine import registry
from warmcell.machine.base import Backend, Hardware, Machine, MachineState, Size
from warmcell.machine.registry import Candidate
from warmcell.settings import Settings
from warmcell.storage import probe_cache
from warmcell.storage.artifacts import Artifact, Metadata, Progress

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


class _Missing(HostError):
    """Something that a candidate needs, and why this host lacks it."""

    def __init__(self, what: str, cause: HostError) -> None:
        super().__init__(f"{what} was asked for, but {cause}")
        self.what = what
        self.reason = f"No {what}: {cause}"


def check_request(settings: Settings) -> None:
    """Refuse what is plainly impossible, before anything is built."""
    _first_possible(settings)


def predict(settings: Settings) -> Choice | None:
    """What `choose` will say, if that is certain with no toolchain to try."""
    (spec, mode), reasons = _first_possible(settings)
    return None if mode.accelerator == "kvm" else Choice(spec.load()(Path(), "", *mode), reasons)


async def choose(settings: Settings, tools: Artifact, progress: Progress, *, download: bool = True) -> Choice:
    """The first candidate that works. What was asked for by name is never replaced: that raises HostError."""

    async def install(candidate: Candidate) -> Backend:
        return await candidate.spec.load().install(
            tools, candidate.mode, settings, progress, download=download
        )

    missing: dict[str, _Missing] = {}
    for candidate in registry.candidates(settings):
        try:
            _check(candidate)
            if candidate.mode.accelerator == "kvm":
                with _needed_for("KVM"):
                    await _try_booting(await install(registry.KVM_TRIAL), tools, progress)
            with _needed_for(candidate.spec.title):
                backend = await install(candidate)
                if candidate.spec.needs_trial:
                    await _try_booting(backend, tools, progress)
            return Choice(backend, [one.reason for one in missing.values()])
        except _Missing as error:
            last = missing.setdefault(error.what, error)
    raise last


def recall(tools: Artifact, metadata: Metadata) -> Backend:
    """The backend that a template's metadata describes."""
    return registry.named(metadata["backend"]).load().recall(tools, metadata)


def settings_that_read(backend: str, settings: Settings) -> Settings:
    """`settings`, changed if need be so that the backend which they choose can read `backend`'s disks."""
    spec = registry.BACKENDS.get(backend)
    if not spec or all(other.disk_format == spec.disk_format for other in registry.allowed(settings)):
        return settings
    name = "auto" if spec.is_automatic else spec.name
    return dataclasses.replace(settings, backend=name, accelerator="auto", transport="auto")


def _first_possible(settings: Settings) -> tuple[Candidate, list[str]]:
    """The first candidate that passes its quick checks, and why no better one does."""
    missing: dict[str, _Missing] = {}
    for candidate in registry.candidates(settings):
        try:
            _check(candidate)
            return candidate, [one.reason for one in missing.values()]
        except _Missing as error:
            last = missing.setdefault(error.what, error)
    raise last


def _check(candidate: Candidate) -> None:
    for what, check in candidate.checks.items():
        with _needed_for(what):
            check()


async def _try_booting(backend: Backend, tools: Artifact, progress: Progress) -> None:
    """Boot a guest, and snapshot both it and a clone of it, which a backend does differently."""

    async def trial() -> None:
        progress(f"Trying {backend.name} with KVM")
        with scratch.folder(tools.home) as folder:
            (folder / "initrd").write_bytes(initrd.build(tools, {"init": _TRIAL_INIT}))
            (folder / "initrd").chmod(0o444)
            hardware = Hardware.blank(_TRIAL_SIZE, folder / "initrd", folder)
            async with contextlib.AsyncExitStack() as stack:
                booted = await backend.boot(hardware, folder / "initrd")
                stack.push_async_callback(booted.kill)
                await _await_boot(booted)
                state, saved = await booted.snapshot(), dataclasses.replace(hardware, memory=folder / "saved")
                await aio.in_thread(sparse.create, saved.memory, _TRIAL_SIZE.memory_mib * MIB, state.pages)
                saved.memory.chmod(0o444)
                clone = await backend.restore(saved, MachineState(state.devices))
                stack.push_async_callback(clone.kill)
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
def _needed_for(what: str) -> Iterator[None]:
    try:
        yield
    except HostError as error:
        raise _Missing(what, error) from error
