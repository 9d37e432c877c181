"""Kernels on a gateway."""

import contextlib
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any, Self

import msgspec

from warmcell import errors
from warmcell.execution import Execution, Listener
from warmcell.models import NDJSON, Cell, CheckpointModel, KernelModel, NewCheckpoint, NewFork, NewKernel
from warmcell.protocol import kernelspec
from warmcell.protocol.message import decode
from warmcell.sdk.handle import Action, Handle
from warmcell.service.http_client import Client, encode, file_route
from warmcell.workspace import Entry, Sink


async def create(url: str, token: str | None, image: str | None, wanted: NewKernel) -> Handle:
    wanted = msgspec.structs.replace(wanted, name=image and kernelspec.name_for(image))
    async with _closed_on_failure(Client(url, token)) as client:
        return Remote(client, token, (await client.post(KernelModel, body=wanted)).id)


async def connect(url: str, token: str | None, id: str) -> Handle:
    async with _closed_on_failure(Client(url, token)) as client:
        return Remote(client, token, (await client.get(KernelModel, id)).id)


class Remote(Handle):
    def __init__(self, client: Client, token: str | None, id: str) -> None:
        self.id = id
        self._client = client
        self._token = token

    async def describe(self) -> KernelModel:
        return await self._client.get(KernelModel, self.id)

    async def execute(self, cell: Cell, listener: Listener | None) -> Execution:
        if not listener:
            return await self._client.post(Execution, self.id, "execute", body=cell)
        async with self._client.stream(
            "POST", self.id, "execute", content=encode(cell), accept=NDJSON
        ) as answer:
            async for line in _lines(answer.aiter_bytes()):
                event = decode(line, dict[str, Any], "the gateway's answer")
                if event["type"] == "execution":
                    return msgspec.convert(event, Execution)
                if event["type"] == "problem":
                    raise errors.for_status(event["status"], event["message"])
                await listener(event)
        raise errors.Unavailable(f"the gateway at {self._client.url} hung up in the middle of a cell")

    async def act(self, action: Action) -> None:
        await self._client.send("POST", self.id, action)

    async def fork(self, options: NewFork) -> Self:
        child = await self._client.post(KernelModel, self.id, "fork", body=options)
        return type(self)(Client(self._client.url, self._token), self._token, child.id)

    async def stop(self) -> None:
        await self._client.send("DELETE", self.id)

    async def let_go(self) -> None:
        await self._client.close()

    def suspend_at_exit(self, timeout: float) -> None:
        self._client.post_now(self.id, "suspend", timeout=timeout)

    async def checkpoint(self, name: str) -> CheckpointModel:
        return await self._client.post(CheckpointModel, self.id, "checkpoints", body=NewCheckpoint(name))

    async def checkpoints(self) -> list[CheckpointModel]:
        return await self._client.get(list[CheckpointModel], self.id, "checkpoints")

    async def roll_back(self, name: str) -> None:
        await self._client.send("POST", self.id, "checkpoints", name, "rollback")

    async def delete_checkpoint(self, name: str) -> None:
        await self._client.send("DELETE", self.id, "checkpoints", name)

    async def write_file(self, path: str, chunks: AsyncIterable[bytes]) -> None:
        await self._client.send("PUT", *file_route(self.id, path), content=chunks)

    async def fetch(self, path: str, write: Sink | None) -> list[Entry] | None:
        return await self._client.fetch(self.id, path, write)

    async def remove_file(self, path: str) -> None:
        await self._client.send("DELETE", *file_route(self.id, path))


async def _lines(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Not httpx's, which also breaks at the line separators that JSON may have in a string."""
    line = bytearray()
    async for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield bytes(line + end)
            line.clear()
        line += rest


@contextlib.asynccontextmanager
async def _closed_on_failure(client: Client) -> AsyncIterator[Client]:
    try:
        yield client
    except BaseException:
        await client.close()
        raise
