"""A gateway's saved states and datasets. Each method is a route."""

from collections.abc import AsyncIterable, Callable

from warmcell.protocol.catalog import DatasetModel, Kind, Sharing, StateModel, checked_name
from warmcell.service.base import CatalogService
from warmcell.service.http.client import Client, Query, encode


class HttpCatalog(CatalogService):
    def __init__(self, connect: Callable[[], Client]) -> None:
        self._connect = connect

    async def states(self, *, usable: bool = False) -> list[StateModel]:
        async with self._connect() as client:
            return await client.ask("GET", ("states",), list[StateModel], query={"usable": usable})

    async def datasets(self) -> list[DatasetModel]:
        async with self._connect() as client:
            return await client.ask("GET", ("datasets",), list[DatasetModel])

    async def add_dataset(self, name: str, tar: AsyncIterable[bytes]) -> DatasetModel:
        route = "datasets", checked_name(name)
        await self.datasets()  # a gateway that refuses would hang up on the body, and its reason be lost
        async with self._connect() as client, client.stream("PUT", route, tar) as answer:
            return await client.read(answer, DatasetModel)

    async def remove(self, kind: Kind, name: str, owner: str | None = None) -> None:
        async with self._connect() as client:
            await client.send("DELETE", (kind, checked_name(name)), query=_whose(owner))

    async def share(self, kind: Kind, name: str, owner: str | None = None, *, shared: bool = True) -> None:
        async with self._connect() as client:
            await client.send("PATCH", (kind, checked_name(name)), encode(Sharing(shared)), _whose(owner))


def _whose(owner: str | None) -> Query:
    return {"owner": owner} if owner else {}
