"""A host's saved states and datasets, as one caller sees them."""

from collections.abc import AsyncIterable

from warmcell._util import aio
from warmcell.catalog.entries import Entry
from warmcell.errors import Forbidden, on_host
from warmcell.manager import view
from warmcell.manager.shared_data import SharedData
from warmcell.protocol.catalog import NOUNS, DatasetModel, Kind, StateModel, checked_name
from warmcell.service.base import CatalogService
from warmcell.settings import Settings


class LocalCatalog(CatalogService):
    def __init__(self, data: SharedData, owner: str, settings: Settings, *, is_admin: bool) -> None:
        self._data = data
        self._catalog = data.catalog
        self._owner = data.owner_for(owner)
        self._settings = settings
        self._is_admin = is_admin

    async def states(self, *, usable: bool = False) -> list[StateModel]:
        return [view.state_model(entry, self._catalog) for entry in await self._list("states", usable)]

    async def datasets(self) -> list[DatasetModel]:
        return [view.dataset_model(entry, self._catalog) for entry in await self._list("datasets", False)]

    async def add_dataset(self, name: str, tar: AsyncIterable[bytes]) -> DatasetModel:
        name, by_admin = checked_name(name), self._is_admin
        entry = await self._data.add_dataset(self._owner, name, tar, self._settings, by_admin=by_admin)
        return view.dataset_model(entry, self._catalog)

    async def remove(self, kind: Kind, name: str, owner: str | None = None) -> None:
        with on_host(f"remove the {NOUNS[kind]}"):
            await self._data.remove(await self._find(kind, name, owner))

    async def share(self, kind: Kind, name: str, owner: str | None = None, *, shared: bool = True) -> None:
        if not self._is_admin:
            raise Forbidden("this needs an admin's token")
        with on_host(f"share the {NOUNS[kind]}"):
            await aio.in_thread(self._catalog.share, await self._find(kind, name, owner), shared)

    async def _list(self, kind: Kind, usable: bool) -> list[Entry]:
        with on_host(f"read {self._catalog.folder}"):
            if self._is_admin and not usable:
                return await aio.in_thread(self._catalog.named, kind)
            return await aio.in_thread(self._catalog.usable, kind, self._owner)

    async def _find(self, kind: Kind, name: str, owner: str | None) -> Entry:
        """One that the caller may change."""
        if not self._is_admin and owner not in (None, self._owner):
            raise Forbidden("only an admin can name another owner")
        entry = await aio.in_thread(self._catalog.find, kind, owner or self._owner, name)
        takes_any_shared = self._is_admin and not owner
        if entry.owner != (owner or self._owner) and not takes_any_shared:
            raise Forbidden(f"the {NOUNS[kind]} {name!r} is {entry.owner}'s, and is only shared")
        return entry
