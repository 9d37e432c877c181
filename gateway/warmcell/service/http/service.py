"""A gateway's kernels, as one token reaches them."""

from typing import TypeVar

from warmcell.models import KernelModel, NewKernel, SessionFields, SessionModel
from warmcell.service.base import KernelHandle, KernelService
from warmcell.service.http.client import Client, Route
from warmcell.service.http.handle import HttpHandle

T = TypeVar("T")


class HttpService(KernelService):
    """A gateway. Each handle gets connections of its own, so this has none to close."""

    def __init__(self, url: str, token: str | None) -> None:
        self._url = url
        self._token = token

    async def create(self, wanted: NewKernel) -> KernelHandle:
        return await self._handle("POST", ("kernels",), wanted)

    async def get(self, id: str) -> KernelHandle:
        return await self._handle("GET", ("kernels", id))

    async def kernels(self) -> list[KernelModel]:
        return await self._ask("GET", ("kernels",), list[KernelModel])

    async def sessions(self) -> list[SessionModel]:
        return await self._ask("GET", ("sessions",), list[SessionModel])

    async def session(self, id: str) -> SessionModel:
        return await self._ask("GET", ("sessions", id), SessionModel)

    async def open_session(self, fields: SessionFields) -> SessionModel:
        return await self._ask("POST", ("sessions",), SessionModel, fields)

    async def update_session(self, id: str, fields: SessionFields) -> SessionModel:
        return await self._ask("PATCH", ("sessions", id), SessionModel, fields)

    async def close_session(self, id: str) -> None:
        async with Client(self._url, self._token) as client:
            await client.send("DELETE", ("sessions", id))

    async def _ask(self, method: str, route: Route, shape: type[T], body: object = None) -> T:
        async with Client(self._url, self._token) as client:
            return await client.ask(method, route, shape, body)

    async def _handle(self, method: str, route: Route, body: object = None) -> KernelHandle:
        client = Client(self._url, self._token)
        try:
            return HttpHandle(client, (await client.ask(method, route, KernelModel, body)).id)
        except BaseException:
            await client.close()
            raise
