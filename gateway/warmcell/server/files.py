"""Routes for a kernel's files."""

import functools
import http
import re
from collections.abc import AsyncIterator

from warmcell import models, workspace
from warmcell.errors import InvalidInput
from warmcell.server.base import Handler
from warmcell.server.operations import Access, Place, operation
from warmcell.server.streaming import BYTES, ByteSink, Receiving, Sending
from warmcell.workspace import ByteRange, Change, Download, Entry

_RANGE = re.compile(r"bytes=([0-9]{0,19})-([0-9]{0,19})", re.IGNORECASE)
_AUDITED = 200  # characters of a path

_READ = "Read a file or the `Range` of it, or list a folder"
_WRITE = "Write a file, whole or not at all"
_REMOVE = "Remove a file, or a folder and all in it"
_ANYWHERE = ", wherever the guest's user may"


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


class FileRoute(Sending, Receiving):
    """What the routes to a file share. They differ in where the request names it."""

    def named_path(self) -> str:
        raise NotImplementedError

    async def consume(self, chunks: AsyncIterator[bytes]) -> None:
        await self.kernel.write_file(self.named_path(), chunks)

    async def send_file(self) -> None:
        span = self._wanted_span()
        async with self.kernel.open_path(self.named_path(), span) as found:
            if isinstance(found, Download):
                await self._send_download(found, is_part=span is not None)
                return
        self.send_folder(found)

    def send_folder(self, entries: list[Entry]) -> None:
        self.reply(entries)

    async def _send_download(self, found: Download, *, is_part: bool) -> None:
        self.set_header("Accept-Ranges", "bytes")
        if is_part and not found.size:
            status = http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
            self.set_header("Content-Range", f"bytes */{found.file_size}")
            self.reply(models.Problem(status.phrase, f"the file has only {found.file_size} bytes"), status)
            return
        if is_part:
            last = found.start + found.size - 1
            self.set_status(206)
            self.set_header("Content-Range", f"bytes {found.start}-{last}/{found.file_size}")
        self.set_header("Content-Length", found.size)
        await self.send_bytes(functools.partial(_copy, found))

    def _wanted_span(self) -> ByteRange | None:
        """As HTTP allows, any `Range` but one of bytes is ignored. No `If-Range` can match."""
        match = _RANGE.fullmatch(self.request.headers.get("Range", ""))
        if not match or "If-Range" in self.request.headers:
            return None
        first, last = (int(number) if number else None for number in match.groups())
        if first is None:
            return None if last is None else ByteRange(-last) if last else ByteRange(0, 0)
        if last is None:
            return ByteRange(first)
        return ByteRange(first, last - first + 1) if first <= last else None


class Files(FileRoute):
    def named_path(self) -> str:
        return workspace.relative(self.path_kwargs["path"], root=True)

    @operation(_READ, Access.KERNEL, BYTES, list[Entry], action="read file", other_status=206)
    async def get(self, id: str, path: str) -> None:
        await self.send_file()

    @operation(_WRITE, Access.KERNEL, status=204, action="write file", takes=BYTES)
    async def put(self, id: str, path: str) -> None:
        await self.consumed()
        self.reply()

    @operation(_REMOVE, Access.KERNEL, status=204, action="remove file")
    async def delete(self, id: str, path: str) -> None:
        await self.kernel.remove_file(self.named_path())
        self.reply()


class AnyFile(FileRoute):
    def named_path(self) -> str:
        return path_in_query(self)

    @operation(
        _READ + _ANYWHERE,
        Access.KERNEL,
        BYTES,
        list[Entry],
        action="read file",
        query=models.PathQuery,
        other_status=206,
    )
    async def get(self, id: str) -> None:
        await self.send_file()

    @operation(
        _WRITE + _ANYWHERE,
        Access.KERNEL,
        status=204,
        action="write file",
        takes=BYTES,
        query=models.PathQuery,
    )
    async def put(self, id: str) -> None:
        await self.consumed()
        self.reply()

    @operation(_REMOVE + _ANYWHERE, Access.KERNEL, status=204, action="remove file", query=models.PathQuery)
    async def delete(self, id: str) -> None:
        await self.kernel.remove_file(self.named_path())
        self.reply()


class Glance(Handler):
    @operation(
        "List the start of a folder in /workspace, without waking the kernel or keeping it awake",
        Access.KERNEL,
        list[Entry] | None,
        query=models.PathQuery,
        place=Place.HOLDER_IF_ANY,
    )
    async def get(self, id: str) -> None:
        self.reply(await self.kernel.glance(path_in_query(self)))


class Stat(Handler):
    @operation(
        "Describe a file or a folder", Access.KERNEL, Entry, action="stat file", query=models.StatQuery
    )
    async def get(self, id: str) -> None:
        follow_links = self.query(models.StatQuery).follow_links
        self.reply(await self.kernel.stat(path_in_query(self), follow_links=follow_links))


class MakeFolder(Handler):
    @operation(
        "Make a folder, and those on the way to it",
        Access.KERNEL,
        status=204,
        action="make folder",
        takes=models.NewFolder,
    )
    async def post(self, id: str) -> None:
        path = self.body(models.NewFolder).path
        self.details["path"] = path[:_AUDITED]
        await self.kernel.make_folder(path)
        self.reply()


class Move(Handler):
    @operation("Move a file or a folder", Access.KERNEL, status=204, action="move file", takes=models.Move)
    async def post(self, id: str) -> None:
        move = self.body(models.Move)
        self.details |= {"path": move.source[:_AUDITED], "target": move.target[:_AUDITED]}
        await self.kernel.move(move.source, move.target)
        self.reply()


def path_in_query(handler: Handler) -> str:
    """Tornado's own reading turns control characters into spaces, which would name another file."""
    try:
        path = handler.request.query_arguments["path"][-1].decode()
    except (KeyError, UnicodeDecodeError):
        raise InvalidInput("the request's query needs a `path`, in UTF-8") from None
    handler.details["path"] = path[:_AUDITED]
    return path


async def _copy(download: Download, sink: ByteSink) -> None:
    async for data in download.chunks:
        await sink(data)
