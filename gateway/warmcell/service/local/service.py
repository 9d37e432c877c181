"""The service that a gateway gives each of its callers."""

from collections.abc import Iterable

from warmcell.image import images
from warmcell.manager.host import HostKernels
from warmcell.models import NewKernel
from warmcell.service.base import KernelHandle
from warmcell.service.local.handle import LocalHandle
from warmcell.service.local.scope import Scope
from warmcell.service.local.sessions import WithSessions


class LocalService(WithSessions):
    """One host's kernels, as one caller sees them."""

    def __init__(self, host: HostKernels, scope: Scope) -> None:
        super().__init__(scope)
        self._host = host

    def hosts(self) -> Iterable[HostKernels]:
        return [self._host]

    async def create(self, wanted: NewKernel) -> KernelHandle:
        image = images.for_kernelspec(self._host.settings, wanted.name)
        managed = await self._host.create(self.scope.owner, image, wanted)
        return LocalHandle(self, managed.record.id)

    async def get(self, id: str) -> KernelHandle:
        self.find(id)
        return LocalHandle(self, id)
