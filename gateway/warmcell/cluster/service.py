"""The service that a worker gives each of its callers. It sees all of the cluster's kernels, by their rows.

A handle can describe or remove any kernel. For all else this worker must hold it; see `Worker.hold`.
"""

import asyncio
import contextlib

from warmcell.cluster.host import ClusterHost
from warmcell.cluster.placements import Row
from warmcell.cluster.postgres import ask
from warmcell.errors import Conflict, NotFound, WarmcellError
from warmcell.manager import view
from warmcell.manager.host import HostKernels
from warmcell.manager.managed import ManagedKernel
from warmcell.models import KernelModel, KernelQuery, NewKernel
from warmcell.protocol.workers import moving
from warmcell.service.base import KernelHandle
from warmcell.service.local.handle import LocalHandle
from warmcell.service.local.scope import Scope, no_such_kernel
from warmcell.service.local.service import LocalService
from warmcell.settings import Settings
from warmcell.workspace import Entry

_POLL_INTERVAL = 0.05


class ClusterService(LocalService):
    _host: ClusterHost

    def __init__(self, host: ClusterHost, scope: Scope, settings: Settings | None = None) -> None:
        super().__init__(host, scope, settings)
        self._placements = host.placements

    def handle(self, id: str, *, is_new: bool = False) -> KernelHandle:
        return ClusterHandle(self, id, is_new=is_new)

    async def create(self, wanted: NewKernel) -> KernelHandle:
        while wanted.alias:
            row = await ask(self._placements.named, self.scope.owner, wanted.alias)
            if not row:
                with contextlib.suppress(Conflict):  # another worker has been quicker
                    return await super().create(wanted)
            elif row.model:
                return self.handle(row.kernel)
            await asyncio.sleep(_POLL_INTERVAL)
        return await super().create(wanted)

    async def get(self, id: str) -> KernelHandle:
        if self.holds(id):
            self.find(id)
        else:
            await self._row(id)
        return self.handle(id)

    async def kernels(self, query: KernelQuery | None = None) -> list[KernelModel]:
        return list(map(self.model_of, await ask(self._placements.page, self.scope, query or KernelQuery())))

    async def describe(self, id: str) -> KernelModel:
        if self.holds(id):
            return self._live_model(self.find(id)[1])
        return (await self._row(id)).describe()

    def holds(self, id: str) -> bool:
        return id in self._host.kernels

    def model_of(self, row: Row) -> KernelModel:
        managed = self._host.get(row.kernel)
        return self._live_model(managed) if managed else row.describe()

    def find(self, id: str) -> tuple[HostKernels, ManagedKernel]:
        try:
            return super().find(id)
        except NotFound:
            if not self.holds(id) and self._host.has_copy(id):
                raise moving() from None
            raise

    async def remove(self, id: str) -> None:
        await self._host.settled(id)
        if self.holds(id):
            await super().remove(id)
        else:
            await self._host.remove_unheld(await self._row(id))

    async def refresh(self, id: str) -> None:
        """So that the next poll, on any worker, shows what has just been done."""
        if managed := self._host.get(id):
            with contextlib.suppress(WarmcellError):  # then the poll fails too
                await managed.refresh()

    def _live_model(self, managed: ManagedKernel) -> KernelModel:
        model = view.kernel_model(managed)
        model.warmcell.worker = self._host.lease.id
        return model

    async def _row(self, id: str) -> Row:
        row = await ask(self._placements.get, id)
        if not (row and row.model and self.scope.reaches(row.owner, id)):
            raise no_such_kernel(id)
        return row


class ClusterHandle(LocalHandle):
    _service: ClusterService

    async def describe(self) -> KernelModel:
        return await self._service.describe(self.id)

    async def glance(self, path: str) -> list[Entry] | None:
        return await super().glance(path) if self._service.holds(self.id) else None

    async def restart(self) -> None:
        await super().restart()
        await self._service.refresh(self.id)

    async def shut_down(self, *, gracefully: bool) -> None:
        await super().shut_down(gracefully=gracefully)
        await self._service.refresh(self.id)
