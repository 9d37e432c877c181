"""envd's Filesystem service, but for watching."""

import contextlib
import posixpath
from typing import Annotated

import msgspec

from warmcell.errors import InvalidInput, LimitExceeded, NotFound
from warmcell.protocol.fields import PathText
from warmcell.server.e2b import paths
from warmcell.server.e2b.rpc import Unary
from warmcell.server.e2b.shapes import Shape
from warmcell.server.operations import Access, operation
from warmcell.workspace import Entry

MAX_ENTRIES = 100_000

_ENTRY_SIZE = 512  # bytes of our memory, beside its path


class AtPath(Shape):
    path: PathText = ""


class Listing(AtPath):
    depth: Annotated[int, msgspec.Meta(ge=0)] = 1


class Moving(Shape):
    source: PathText
    destination: PathText


class OfPath(Unary):
    def audited(self, path: str) -> str:
        self.details["path"] = paths.absolute(path)[:200]
        return path


class Stat(OfPath):
    @operation("Describe a file or a folder", Access.KERNEL, action="stat file", takes=AtPath)
    async def post(self) -> None:
        self.reply({"entry": await paths.describe(self.kernel, self.audited(self.body(AtPath).path))})


class ListDir(OfPath):
    @operation("List a folder, to some depth", Access.KERNEL, action="read file", takes=Listing)
    async def post(self) -> None:
        wanted = self.body(Listing)
        await paths.require_folder(self.kernel, self.audited(wanted.path))
        self.reply({"entries": await self.unless_hung_up(self._walk(wanted))})

    async def _walk(self, wanted: Listing) -> list[object]:
        """Each folder is followed by what is in it."""
        found: list[object] = []
        waiting = await self._children(paths.absolute(wanted.path), 1)
        while waiting:
            path, entry, depth = waiting.pop()
            with contextlib.suppress(NotFound, InvalidInput):  # it has gone since, or may not be read
                found.append(await paths.describe(self.kernel, path, entry))
                if entry.type == "folder" and depth < wanted.depth:
                    waiting += await self._children(path, depth + 1)
            if len(found) + len(waiting) > MAX_ENTRIES:
                raise LimitExceeded(f"a listing may have {MAX_ENTRIES} entries; give a smaller `depth`")
        return found

    async def _children(self, folder: str, depth: int) -> list[tuple[str, Entry, int]]:
        entries = await self.kernel.fetch(paths.in_guest(folder), None) or []
        self.transit.admit(sum(len(folder) + len(entry.name) + _ENTRY_SIZE for entry in entries))
        return [(posixpath.join(folder, entry.name), entry, depth) for entry in reversed(entries)]


class MakeDir(OfPath):
    @operation("Make a folder, and those on the way to it", Access.KERNEL, action="make folder", takes=AtPath)
    async def post(self) -> None:
        path = self.audited(self.body(AtPath).path)
        try:
            await paths.require_folder(self.kernel, path)
        except NotFound:
            await self.kernel.make_folder(paths.in_guest(path))
            self.reply({"entry": await paths.describe(self.kernel, path)})
        else:
            self.send(409, {"code": "already_exists", "message": f"{paths.absolute(path)!r} already exists"})


class Move(OfPath):
    @operation("Move a file or a folder", Access.KERNEL, action="move file", takes=Moving)
    async def post(self) -> None:
        move = self.body(Moving)
        self.details["target"] = paths.absolute(move.destination)[:200]
        await self.kernel.move(paths.in_guest(self.audited(move.source)), paths.in_guest(move.destination))
        self.reply({"entry": await paths.describe(self.kernel, move.destination)})


class Remove(OfPath):
    @operation("Remove a file or a folder, if it exists", Access.KERNEL, action="remove file", takes=AtPath)
    async def post(self) -> None:
        with contextlib.suppress(NotFound):
            await self.kernel.remove_file(paths.in_guest(self.audited(self.body(AtPath).path)))
        self.reply({})
