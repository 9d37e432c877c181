"""A gateway's kernels, as one token reaches them."""

import http
from typing import TypeVar

import msgspec

from warmcell.errors import Unsupported
from warmcell.models import KernelModel, KernelQuery, NewKernel, SessionFields, SessionModel
from warmcell.service.base import CatalogService, KernelHandle, KernelService
from warmcell.service.http.catalog import HttpCatalog
from warmcell.service.http.client import Client, Route, encode
from warmcell.service.http.handle import HttpHandle

T = TypeVar("T")


class HttpService(KernelService):
    """A gateway. Each handle gets connections of its own, so this has none to close."""

    def __init__(self, url: str, token: str | None) -> None:
        self._url = url
        self._token = token

    async def create(self, wanted: NewKernel) -> KernelHandle:
        handle = await self._handle("POST", ("kernels",), wanted)
        if (
            wanted.alias
            or wanted.labels
            or wanted.size
            or wanted.doors
            or wanted.datasets
            or wanted.start_from
        ):
            await self._check_granted(handle, wanted)
        return handle

    async def get(self, id: str) -> KernelHandle:
        return await self._handle("GET", ("kernels", id))

    async def kernels(self, query: KernelQuery | None = None) -> list[KernelModel]:
        query = query or KernelQuery()
        async with self._connect() as client:
            found = await client.ask("GET", ("kernels",), list[KernelModel], query=msgspec.to_builtins(query))
        # A gateway of release e38898d gives them all.
        found = [one for one in found if query.matches(one.warmcell.alias, one.warmcell.labels)]
        later = (one for one in found if query.is_on_page(one.cursor))
        return sorted(later, key=lambda one: one.cursor, reverse=query.newest_first)[: query.limit]

    def catalog(self) -> CatalogService:
        return HttpCatalog(self._connect)

    async def sessions(self) -> list[SessionModel]:
        return await self._ask("GET", ("sessions",), list[SessionModel])

    async def session(self, id: str) -> SessionModel:
        return await self._ask("GET", ("sessions", id), SessionModel)

    async def open_session(self, fields: SessionFields) -> SessionModel:
        return await self._ask("POST", ("sessions",), SessionModel, fields)

    async def update_session(self, id: str, fields: SessionFields) -> SessionModel:
        return await self._ask("PATCH", ("sessions", id), SessionModel, fields)

    async def close_session(self, id: str) -> None:
        async with self._connect() as client:
            await client.send("DELETE", ("sessions", id))

    def _connect(self) -> Client:
        return Client(self._url, self._token)

    async def _check_granted(self, handle: "_Found", wanted: NewKernel) -> None:
        """A gateway of release e38898d ignores what it does not know, and makes an ordinary kernel."""
        got = handle.model.warmcell
        is_large_enough = all(got.size[name] >= least for name, least in wanted.size.items())
        is_named = (got.alias, got.labels) == (wanted.alias, wanted.labels)
        has_doors = bool(got.allow or got.services) == bool(wanted.doors)
        has_data = got.start_from == wanted.start_from and set(got.datasets) >= set(wanted.datasets)
        if handle.is_new and not (is_large_enough and is_named and has_doors and has_data):
            async with handle:
                await handle.remove()
            raise Unsupported(
                f"the gateway at {self._url} is from before names, labels, sizes, doors, saved states "
                "and datasets; upgrade it"
            )

    async def _ask(self, method: str, route: Route, shape: type[T], body: object = None) -> T:
        async with self._connect() as client:
            return await client.ask(method, route, shape, body)

    async def _handle(self, method: str, route: Route, body: object = None) -> "_Found":
        client = self._connect()
        try:
            async with client.stream(method, route, encode(body)) as answer:
                is_new = answer.status_code == http.HTTPStatus.CREATED
                return _Found(client, await client.read(answer, KernelModel), is_new)
        except BaseException:
            await client.close()
            raise


class _Found(HttpHandle):
    def __init__(self, client: Client, model: KernelModel, is_new: bool) -> None:
        super().__init__(client, model.id, is_new=is_new)
        self.model = model  # as it was then
