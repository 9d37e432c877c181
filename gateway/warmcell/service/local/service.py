"""The service that a gateway gives each of its callers."""

from collections.abc import Iterable

from warmcell.image import images
from warmcell.manager.host import HostKernels
from warmcell.models import NewKernel
from warmcell.service.base import CatalogService, KernelHandle
from warmcell.service.local.catalog import LocalCatalog
from warmcell.service.local.handle import LocalHandle
from warmcell.service.local.scope import Scope
from warmcell.service.local.sessions import WithSessions
from warmcell.settings import Settings


class LocalService(WithSessions):
    """One host's kernels, as one caller sees them."""

    def __init__(self, host: HostKernels, scope: Scope, settings: Settings | None = None) -> None:
        """`settings` are a caller's that is its own operator, and take the place of the host's."""
        super().__init__(scope)
        self._host = host
        self._settings = settings or host.settings

    def hosts(self) -> Iterable[HostKernels]:
        return [self._host]

    async def create(self, wanted: NewKernel) -> KernelHandle:
        image = images.for_kernelspec(self._settings, wanted.name)
        managed, is_new = await self._host.find_or_create(self.scope.owner, image, wanted, self._settings)
        return self.handle(managed.record.id, is_new=is_new)

    def catalog(self) -> CatalogService:
        return LocalCatalog(self._host.data, self.scope.owner, self._settings, is_admin=self.scope.is_admin)

    async def get(self, id: str) -> KernelHandle:
        self.find(id)
        return self.handle(id)

    def handle(self, id: str, *, is_new: bool = False) -> KernelHandle:
        return LocalHandle(self, id, is_new=is_new)
