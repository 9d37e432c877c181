"""The service for a program that runs its own kernels, which end when it does.

A kernel with a name outlives it, and so is the daemon's; see `http/daemon.py`.
"""

import contextlib
from collections.abc import Iterable

from warmcell._util import aio, scratch, this_process
from warmcell.errors import InvalidInput, NotFound, on_host
from warmcell.image import images
from warmcell.manager.admission import LIMITS
from warmcell.manager.host import HostKernels
from warmcell.manager.store import Store
from warmcell.models import KernelModel, KernelQuery, KernelUpdate, NewKernel
from warmcell.service import daemon_protocol
from warmcell.service.base import CatalogService, KernelHandle, KernelService
from warmcell.service.local.catalog import LocalCatalog
from warmcell.service.local.handle import LocalHandle
from warmcell.service.local.scope import Scope
from warmcell.service.local.sessions import WithSessions
from warmcell.settings import Settings


@this_process.cache
def _hosts() -> dict[Settings, tuple[HostKernels, Store]]:
    return {}


class EmbeddedService(WithSessions):
    """All of this process's kernels. Those whose settings agree on home, limits and pool share a host."""

    is_trusted = True  # the ZMQ bridge has its own limit, and may be busy saving files

    def __init__(self, settings: Settings) -> None:
        super().__init__(Scope("local", is_admin=True))
        self._settings = settings

    def hosts(self) -> Iterable[HostKernels]:
        return [host for host, _ in _hosts().values()]

    async def create(self, wanted: NewKernel) -> KernelHandle:
        if wanted.alias:
            return await self._daemon().create(wanted)
        settings = self._settings
        image = images.for_kernelspec(settings, wanted.name) if wanted.name else settings.image
        host = self._host()
        try:
            managed = await host.create(self.scope.owner, image, wanted, settings)
        finally:
            await _close_unused(but=host)
        return LocalHandle(self, managed.record.id, is_new=True)

    def catalog(self) -> CatalogService:
        return LocalCatalog(self._host().data, self.scope.owner, self._settings, is_admin=True)

    async def get(self, id: str) -> KernelHandle:
        if any(id in host.kernels for host in self.hosts()):
            return LocalHandle(self, id)
        if daemon_protocol.has_kernels(self._settings):
            with contextlib.suppress(NotFound):
                return await self._daemon().get(id)
        raise NotFound(
            f"this process has no kernel {id[:100]!r}; for one on a gateway, give its `url` and `token`"
        )

    async def kernels(self, query: KernelQuery | None = None) -> list[KernelModel]:
        found = await super().kernels(query)
        if daemon_protocol.has_kernels(self._settings):
            found += await self._daemon().kernels(query)
        query = query or KernelQuery()
        return sorted(found, key=lambda model: model.cursor, reverse=query.newest_first)[: query.limit]

    async def update(self, id: str, changes: KernelUpdate) -> None:
        if changes.alias:
            raise InvalidInput(
                "this kernel ends with its process, and cannot be given a name; make it with `Sandbox.named`"
            )
        await super().update(id, changes)

    async def remove(self, id: str) -> None:
        host, managed = self.find(id)
        await host.remove(managed)
        await _close_unused(but=host)

    def _host(self) -> HostKernels:
        if (shared := _host_settings(self._settings)) not in _hosts():
            with on_host("make a folder for kernels"):
                store = Store(scratch.new_folder(shared.home))
            _hosts()[shared] = HostKernels(shared, store), store
        return _hosts()[shared][0]

    def _daemon(self) -> KernelService:
        from warmcell.service.http.daemon import DaemonService  # most programs do without httpx

        return DaemonService(self._settings)


def _host_settings(settings: Settings) -> Settings:
    shared = {name: getattr(settings, name) for name in ("home", "state_dir", "pool", "pool_idle", *LIMITS)}
    return Settings(**shared, idle_suspend=0, suspended_ttl=0)  # it bounds no kernel's own policy


async def _close_unused(*, but: HostKernels) -> None:
    """Close the hosts that are empty. The one used last stays, with its spares, for the next kernel."""
    unused = [shared for shared, (host, _) in _hosts().items() if host.is_empty and host is not but]
    for host, store in [_hosts().pop(shared) for shared in unused]:
        await aio.uninterrupted(host.close())
        store.close()
