"""AsyncCatalog, which is also what a Catalog runs."""

import os
from pathlib import Path

from warmcell.protocol.catalog import DatasetModel, StateModel
from warmcell.sdk.decorators import on_background
from warmcell.service import service_for
from warmcell.service.base import CatalogService
from warmcell.settings import Settings


class AsyncCatalog:
    """The saved states and datasets of this host; or with `url` and `token`, of a gateway.

    A caller sees its own, and those that are shared. An admin sees all, and reaches another's by `owner`.
    """

    def __init__(self, **settings: object) -> None:
        self._settings = Settings.load(settings, "the Catalog's arguments")

    @on_background
    async def states(self) -> list[StateModel]:
        """What `Sandbox.save` has saved."""
        return await self._service.states()

    @on_background
    async def remove_state(self, name: str, *, owner: str | None = None) -> None:
        """The kernels that started from it go on."""
        await self._service.remove("states", name, owner)

    @on_background
    async def share_state(self, name: str, shared: bool = True, *, owner: str | None = None) -> None:
        """As an admin: let every owner start from it, and so read all that it holds; or stop."""
        await self._service.share("states", name, owner, shared=shared)

    @on_background
    async def datasets(self) -> list[DatasetModel]:
        return await self._service.datasets()

    @on_background
    async def add_dataset(self, name: str, path: str | os.PathLike[str]) -> DatasetModel:
        """Store a copy of a folder, in the place of any dataset of that name. Kernels keep theirs."""
        from warmcell.sdk import folder_tar  # most programs do without tarfile

        return await self._service.add_dataset(name, folder_tar.stream(Path(path).expanduser()))

    @on_background
    async def remove_dataset(self, name: str, *, owner: str | None = None) -> None:
        """The kernels and saved states that have it keep it."""
        await self._service.remove("datasets", name, owner)

    @on_background
    async def share_dataset(self, name: str, shared: bool = True, *, owner: str | None = None) -> None:
        """As an admin: let every owner's kernels read it; or stop."""
        await self._service.share("datasets", name, owner, shared=shared)

    @property
    def _service(self) -> CatalogService:
        return service_for(self._settings).catalog()
