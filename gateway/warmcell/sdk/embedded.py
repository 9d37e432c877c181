"""Kernels in this process's own fleet, which ends with the process."""

import shutil
from collections.abc import AsyncIterable
from typing import Self

import msgspec

from warmcell import process, waiting
from warmcell.errors import NotFound, on_host
from warmcell.execution import Execution, Listener
from warmcell.fleet import checkpoints, view
from warmcell.fleet.fleet import Fleet
from warmcell.fleet.member import Member
from warmcell.fleet.room import Claim
from warmcell.fleet.store import Store
from warmcell.image.recipe import SIZES
from warmcell.kernel import files
from warmcell.kernel.execute import execute
from warmcell.machine import scratch
from warmcell.models import Cell, CheckpointModel, KernelModel, NewFork, NewKernel
from warmcell.sdk.handle import Action, Handle
from warmcell.settings import Settings
from warmcell.workspace import Entry, Sink

_OWNER = "local"
_LIMITS = [f"{scope}max_{name}" for scope in ("", "owner_") for name in ("kernels", *Claim._fields[1:])]
_OF_SPARES = ["backend", "accelerator", "transport", "firecracker", "image", *SIZES, "given"]


@process.cache
def _fleets() -> dict[Settings, tuple[Fleet, Store]]:
    return {}


async def create(settings: Settings, wanted: NewKernel) -> Handle:
    """Sandboxes share a fleet if they agree on its home, its limits and its pool."""
    shared = _fleet_settings(settings)
    if shared not in _fleets():
        with on_host("make a folder for kernels"):
            store = Store(scratch.new_folder(settings.home), settings.home, durable=False)
        _fleets()[shared] = Fleet(shared, store), store
        await _fleets()[shared][0].load()
    fleet, _ = _fleets()[shared]
    try:
        return Embedded(fleet, (await fleet.create(_OWNER, settings.image, wanted, settings)).record.id)
    finally:
        await _close_unused(but=fleet)


def connect(id: str) -> Handle:
    for fleet, _ in _fleets().values():
        if id in fleet.members:
            return Embedded(fleet, id)
    raise NotFound(f"this process has no kernel {id!r}; for one on a gateway, give its `url` and `token`")


def _fleet_settings(settings: Settings) -> Settings:
    names = ["home", "pool", *_LIMITS, *(_OF_SPARES if settings.pool else [])]
    shared = {name: getattr(settings, name) for name in names}
    if settings.pool:
        shared["given"] &= set(SIZES)
    return Settings(**shared, idle_suspend=0, suspended_ttl=0)  # it bounds no kernel's own policy


async def _close_unused(*, but: Fleet) -> None:
    """The fleet that was used last stays, with its spares, for the next Sandbox like it."""
    unused = [shared for shared, (fleet, _) in _fleets().items() if fleet.is_empty and fleet is not but]
    for fleet, store in [_fleets().pop(shared) for shared in unused]:
        await waiting.uninterrupted(fleet.close())
        store.close()
        shutil.rmtree(store.folder, ignore_errors=True)


class Embedded(Handle):
    def __init__(self, fleet: Fleet, id: str) -> None:
        self.id = id
        self._fleet = fleet

    @property
    def _member(self) -> Member:
        return self._fleet.member(self.id)

    async def describe(self) -> KernelModel:
        return view.kernel_model(self._member)

    async def execute(self, cell: Cell, listener: Listener | None) -> Execution:
        return await execute(self._member.kernel, **msgspec.structs.asdict(cell), listener=listener)

    async def act(self, action: Action) -> None:
        kernel = self._member.kernel
        await (kernel.signal() if action == "interrupt" else getattr(kernel, action)())

    async def fork(self, wishes: NewFork) -> Self:
        return type(self)(self._fleet, (await self._fleet.fork(self._member, wishes)).record.id)

    async def stop(self) -> None:
        await self._fleet.delete(self._member)
        await _close_unused(but=self._fleet)

    async def let_go(self) -> None:
        return

    async def checkpoint(self, name: str) -> CheckpointModel:
        return view.checkpoint_model(name, await checkpoints.create(self._member, name))

    async def checkpoints(self) -> list[CheckpointModel]:
        return [view.checkpoint_model(*item) for item in self._member.record.checkpoints.items()]

    async def roll_back(self, name: str) -> None:
        await checkpoints.roll_back(self._member, name)

    async def delete_checkpoint(self, name: str) -> None:
        await checkpoints.delete(self._member, name)

    async def write_file(self, path: str, chunks: AsyncIterable[bytes]) -> None:
        await files.write(self._member.kernel, path, chunks)

    async def fetch(self, path: str, write: Sink | None) -> list[Entry] | None:
        if await files.read(self._member.kernel, path, write) is None:
            return await files.entries(self._member.kernel, path)
        return None

    async def remove_file(self, path: str) -> None:
        await files.remove(self._member.kernel, path)
