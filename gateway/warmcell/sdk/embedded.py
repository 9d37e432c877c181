"""Kernels in this process's own fleet, which ends with the process."""

import os
from collections.abc import AsyncIterable
from typing import Self

import msgspec

from warmcell.errors import NotFound
from warmcell.execution import Execution, Listener
from warmcell.fleet import checkpoints, view
from warmcell.fleet.fleet import Fleet
from warmcell.fleet.member import Member
from warmcell.fleet.store import Store
from warmcell.kernel import files
from warmcell.kernel.execute import execute
from warmcell.machine import scratch
from warmcell.models import Cell, CheckpointModel, KernelModel, NewFork, NewKernel
from warmcell.sdk.handle import Action, Handle
from warmcell.settings import Settings
from warmcell.workspace import Entry, Sink

_OWNER = "local"

_fleets: dict[tuple[int, Settings], Fleet] = {}  # by process too: a fork cannot use its parent's


async def create(settings: Settings, wanted: NewKernel) -> Handle:
    if (key := (os.getpid(), settings)) not in _fleets:
        _fleets[key] = Fleet(settings, Store(scratch.new_folder(settings.home), settings.home), durable=False)
        await _fleets[key].load()
    return Embedded(_fleets[key], (await _fleets[key].create(_OWNER, settings.image, wanted)).record.id)


def connect(id: str) -> Handle:
    for (pid, _), fleet in _fleets.items():
        if pid == os.getpid() and id in fleet.members:
            return Embedded(fleet, id)
    raise NotFound(f"this process has no kernel {id!r}; for one on a gateway, give its `url` and `token`")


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
