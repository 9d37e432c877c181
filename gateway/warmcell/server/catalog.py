"""/api/states and /api/datasets. No route takes a path of the host's."""

from collections.abc import AsyncIterator
from typing import ClassVar

from warmcell.protocol import catalog as models
from warmcell.server.base import Handler
from warmcell.server.operations import Access, operation
from warmcell.server.streaming import BYTES, Receiving


class Save(Handler):
    @operation(
        "Save a kernel's memory and files as a state, in the place of any of that name",
        Access.OWNER,
        models.StateModel,
        status=201,
        action="save state",
        takes=models.NewState,
    )
    async def post(self, id: str) -> None:
        self.details["name"] = name = self.body(models.NewState).name
        self.reply(await self.kernel.save(name))


class States(Handler):
    @operation("List saved states", Access.OWNER, list[models.StateModel], query=models.StateQuery)
    async def get(self) -> None:
        self.reply(await self.service.catalog().states(usable=self.query(models.StateQuery).usable))


class Datasets(Handler):
    @operation("List datasets", Access.OWNER, list[models.DatasetModel])
    async def get(self) -> None:
        self.reply(await self.service.catalog().datasets())


class _OneEntry(Handler):
    kind: ClassVar[models.Kind]

    async def remove(self, name: str) -> None:
        await self.service.catalog().remove(self.kind, name, self._named_owner())
        self.reply()

    async def share(self, name: str) -> None:
        self.details["shared"] = shared = self.body(models.Sharing).shared
        await self.service.catalog().share(self.kind, name, self._named_owner(), shared=shared)
        self.reply()

    def _named_owner(self) -> str | None:
        if owner := self.query(models.OwnerQuery).owner:
            self.details["of"] = owner
        return owner


class OneState(_OneEntry):
    kind = "states"

    @operation(
        "Share a saved state with every owner, or stop",
        Access.ADMIN,
        status=204,
        action="share state",
        takes=models.Sharing,
        query=models.OwnerQuery,
    )
    async def patch(self, name: str) -> None:
        await self.share(name)

    @operation(
        "Remove a saved state; its kernels go on",
        Access.OWNER,
        status=204,
        action="remove state",
        query=models.OwnerQuery,
    )
    async def delete(self, name: str) -> None:
        await self.remove(name)


class OneDataset(_OneEntry, Receiving):
    kind = "datasets"
    _added: models.DatasetModel

    async def body_limit(self) -> int:
        return models.MAX_DATASET_BYTES if self.request.method == "PUT" else await Handler.body_limit(self)

    async def consume(self, chunks: AsyncIterator[bytes]) -> None:
        self._added = await self.service.catalog().add_dataset(self.path_kwargs["name"], chunks)

    @operation(
        "Add a dataset from a plain tar, in the place of any of that name",
        Access.OWNER,
        models.DatasetModel,
        status=201,
        action="add dataset",
        takes=BYTES,
    )
    async def put(self, name: str) -> None:
        await self.consumed()
        self.reply(self._added)

    @operation(
        "Share a dataset with every owner, or stop",
        Access.ADMIN,
        status=204,
        action="share dataset",
        takes=models.Sharing,
        query=models.OwnerQuery,
    )
    async def patch(self, name: str) -> None:
        await self.share(name)

    @operation(
        "Remove a dataset; its kernels keep it",
        Access.OWNER,
        status=204,
        action="remove dataset",
        query=models.OwnerQuery,
    )
    async def delete(self, name: str) -> None:
        await self.remove(name)
