"""Kernels in this process's own fleet, which ends with the process."""

import shutil
from collections.abc import AsyncIterable
from typing import Self

import msgspec

from warmcell._util import aio, scratch, this_process
from warmcell.errors import NotFound, on_host
from warmcell.execution import Execution, Listener
from warmcell.image.recipe import SIZES
from warmcell.kernel import files
from warmcell.kernel.execute import execute
from warmcell.manager import checkpoints, view
from warmcell.manager.admission import Reservation
from warmcell.manager.host import HostKernels
from warmcell.manager.managed import ManagedKernel
from warmcell.manager.store import Store
from warmcell.models import Cell, CheckpointModel, KernelModel, NewFork, NewKernel
from warmcell.sdk.handle import Action, Handle
from warmcell.settings import Settings
from warmcell.workspace import Entry, Sink

_OWNER = "local"
_LIMITS = [f"{scope}max_{name}" for scope in ("", "owner_") for name in ("kernels", *Reservation._fields[1:])]
_OF_SPARES = ["backend", "accelerator", "transport", "firecracker", "image", *SIZES, "given"]


@this_process.cache
def _managers() -> dict[Settings, tuple[HostKernels, Store]]:
    return {}


async def create(settings: Settings, wanted: NewKernel) -> Handle:
    """Sandboxes share a fleet if they agree on its home, its limits and its pool."""
    shared = _manager_settings(settings)
    if shared not in _managers():
        with on_host("make a folder for kernels"):
            store = Store(scratch.new_folder(settings.home), settings.home, durable=False)
        _managers()[shared] = HostKernels(shared, store), store
        await _managers()[shared][0].load()
    manager, _ = _managers()[shared]
    try:
        return Embedded(manager, (await manager.create(_OWNER, settings.image, wanted, settings)).record.id)
    finally:
        await _close_unused(but=manager)


def connect(id: str) -> Handle:
    for manager, _ in _managers().values():
        if id in manager.kernels:
            return Embedded(manager, id)
    raise NotFound(f"this process has no kernel {id!r}; for one on a gateway, give its `url` and `token`")


def _manager_settings(settings: Settings) -> Settings:
    names = ["home", "pool", *_LIMITS, *(_OF_SPARES if settings.pool else [])]
    shared = {name: getattr(settings, name) for name in names}
    if settings.pool:
        shared["given"] &= set(SIZES)
    return Settings(**shared, idle_suspend=0, suspended_ttl=0)  # it bounds no kernel's own policy


async def _close_unused(*, but: HostKernels) -> None:
    """The fleet that was used last stays, with its spares, for the next Sandbox like it."""
    unused = [
        shared for shared, (manager, _) in _managers().items() if manager.is_empty and manager is not but
    ]
    for manager, store in [_managers().pop(shared) for shared in unused]:
        await aio.uninterrupted(manager.close())
        store.close()
        shutil.rmtree(store.folder, ignore_errors=True)


class Embedded(Handle):
    def __init__(self, manager: HostKernels, id: str) -> None:
        self.id = id
        self._manager = manager

    @property
    def _managed(self) -> ManagedKernel:
        return self._manager.managed(self.id)

    async def describe(self) -> KernelModel:
        return view.kernel_model(self._managed)

    async def execute(self, cell: Cell, listener: Listener | None) -> Execution:
        return await execute(self._managed.kernel, **msgspec.structs.asdict(cell), listener=listener)

    async def act(self, action: Action) -> None:
        kernel = self._managed.kernel
        await (kernel.signal() if action == "interrupt" else getattr(kernel, action)())

    async def fork(self, options: NewFork) -> Self:
        return type(self)(self._manager, (await self._manager.fork(self._managed, options)).record.id)

    async def stop(self) -> None:
        await self._manager.delete(self._managed)
        await _close_unused(but=self._manager)

    async def let_go(self) -> None:
        return

    async def checkpoint(self, name: str) -> CheckpointModel:
        return view.checkpoint_model(name, await checkpoints.create(self._managed, name))

    async def checkpoints(self) -> list[CheckpointModel]:
        return [view.checkpoint_model(*item) for item in self._managed.record.checkpoints.items()]

    async def roll_back(self, name: str) -> None:
        await checkpoints.roll_back(self._managed, name)

    async def delete_checkpoint(self, name: str) -> None:
        await checkpoints.delete(self._managed, name)

    async def write_file(self, path: str, chunks: AsyncIterable[bytes]) -> None:
        await files.write(self._managed.kernel, path, chunks)

    async def fetch(self, path: str, write: Sink | None) -> list[Entry] | None:
        if await files.read(self._managed.kernel, path, write) is None:
            return await files.entries(self._managed.kernel, path)
        return None

    async def remove_file(self, path: str) -> None:
        await files.remove(self._managed.kernel, path)
