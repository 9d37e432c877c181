"""Routes for a kernel's files."""

import functools
from collections.abc import AsyncIterator

from warmcell import models
from warmcell.server.base import Handler
from warmcell.server.operations import Access, operation
from warmcell.server.streaming import BYTES, ByteSink, Receiving, Sending
from warmcell.workspace import Change, Download, Entry


class Refresh(Handler):
    @operation(
        "Tell a kernel what has changed in the folder that is shared with it",
        Access.KERNEL,
        status=204,
        takes=models.Refresh,
    )
    async def post(self, id: str) -> None:
        await self.kernel.refresh_share(self.body(models.Refresh))
        self.reply()


class Changes(Handler):
    @operation("Take the next of the files that a kernel has written", Access.KERNEL, list[Change])
    async def post(self, id: str) -> None:
        self.reply(await self.kernel.take_changes())


class Files(Sending, Receiving):
    @operation("Read a file, or list a folder", Access.KERNEL, BYTES, list[Entry], action="read file")
    async def get(self, id: str, path: str) -> None:
        async with self.kernel.open_path(path) as found:
            if isinstance(found, Download):
                self.set_header("Content-Length", found.size)
                await self.send_bytes(functools.partial(_copy, found))
                return
        self.reply(found)

    @operation(
        "Write a file, whole or not at all", Access.KERNEL, status=204, action="write file", takes=BYTES
    )
    async def put(self, id: str, path: str) -> None:
        await self.consumed()
        self.reply()

    @operation("Remove a file, or a folder and all in it", Access.KERNEL, status=204, action="remove file")
    async def delete(self, id: str, path: str) -> None:
        await self.kernel.remove_file(path)
        self.reply()

    async def consume(self, chunks: AsyncIterator[bytes]) -> None:
        await self.kernel.write_file(self.path_kwargs["path"], chunks)


async def _copy(download: Download, sink: ByteSink) -> None:
    async for data in download.chunks:
        await sink(data)
