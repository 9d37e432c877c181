"""How a caller finds kernels among those that this process runs."""

import abc
import heapq
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from warmcell.errors import NotFound
from warmcell.manager import view
from warmcell.manager.host import HostKernels
from warmcell.manager.managed import ManagedKernel
from warmcell.models import KernelModel, KernelQuery, KernelUpdate
from warmcell.service.base import KernelService


class Scope(NamedTuple):
    """Whose kernels a caller reaches."""

    owner: str
    is_admin: bool = False
    kernel: str | None = None  # the only one that it reaches

    def reaches(self, owner: str, kernel_id: str) -> bool:
        return self.kernel == kernel_id if self.kernel else self.is_admin or self.owner == owner


def no_such_kernel(id: str) -> NotFound:
    return NotFound(f"there is no kernel {id[:100]!r}; it may have been stopped, or have expired")


class ScopedService(KernelService):
    """The kernels of some hosts that are within one Scope."""

    is_trusted = False  # whether its Jupyter clients may be as slow as they like

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    @abc.abstractmethod
    def hosts(self) -> Iterable[HostKernels]: ...

    async def kernels(self, query: KernelQuery | None = None) -> list[KernelModel]:
        query = query or KernelQuery()
        found = (
            managed
            for managed in self.reachable(query)
            if query.matches(managed.record.alias, managed.record.labels)
        )
        return list(map(view.kernel_model, itertools.islice(found, query.limit)))

    def find(self, id: str) -> tuple[HostKernels, ManagedKernel]:
        for host in self.hosts():
            managed = host.kernels.get(id)
            if managed and self.scope.reaches(managed.record.owner, id):
                return host, managed
        raise no_such_kernel(id)

    def reachable(self, query: KernelQuery | None = None) -> Iterator[ManagedKernel]:
        """In the query's order, and from its cursor on."""
        query = query or KernelQuery()
        if id := self.scope.kernel:
            found = (host.kernels[id] for host in self.hosts() if id in host.kernels)
            return (managed for managed in found if query.is_on_page(managed.cursor))
        owner = None if self.scope.is_admin else self.scope.owner
        each = (
            host.kernels.by_age(owner, query.after or None, newest_first=query.newest_first)
            for host in self.hosts()
        )
        return heapq.merge(*each, key=lambda managed: managed.cursor, reverse=query.newest_first)

    async def update(self, id: str, changes: KernelUpdate) -> None:
        host, managed = self.find(id)
        await host.update(managed, changes)

    async def remove(self, id: str) -> None:
        host, managed = self.find(id)
        await host.remove(managed)
