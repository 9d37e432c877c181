"""envd's watching of a folder. Each watcher is a helper in the guest, and so lasts through a pause."""

import contextlib
import posixpath

from warmcell.errors import InvalidInput, NotFound
from warmcell.protocol.processes import ProcessModel
from warmcell.server.e2b import helpers, paths
from warmcell.server.e2b.filesystem import AtPath, OfPath
from warmcell.server.e2b.rpc import Streaming
from warmcell.server.e2b.shapes import Shape
from warmcell.server.operations import Access, operation
from warmcell_guest.shared.helpers import WATCH

_TYPES = {kind: f"EVENT_TYPE_{kind.upper()}" for kind in ("create", "write", "remove", "rename", "chmod")}
_WITH_ENTRIES = "entries"  # an argument that the helper only keeps for us


class NewWatcher(AtPath):
    recursive: bool = False
    include_entry: bool = False


class OfWatcher(Shape):
    watcher_id: str


class _Watching(OfPath):
    async def start(self, wanted: NewWatcher, timeout: float | None = None) -> ProcessModel:
        await paths.require_folder(self.kernel, self.audited(wanted.path))
        options = ["recursive"] * wanted.recursive + [_WITH_ENTRIES] * wanted.include_entry
        folder = paths.absolute(wanted.path)
        return await helpers.start(self.kernel, self.transit, WATCH, folder, *options, timeout=timeout)

    async def named(self) -> ProcessModel:
        id = self.body(OfWatcher).watcher_id
        with contextlib.suppress(NotFound):
            if helpers.arguments_of(process := await self.kernel.process(id), WATCH):
                return process
        raise NotFound(f"there is no watcher {id[:64]!r}; it was stopped, or its sandbox was restarted")

    async def translated(self, watcher: ProcessModel, event: helpers.Event) -> dict[str, object]:
        folder, *options = helpers.arguments_of(watcher, WATCH)
        found: dict[str, object] = {
            "name": event.name,
            "type": _TYPES.get(event.type, "EVENT_TYPE_UNSPECIFIED"),
        }
        if _WITH_ENTRIES in options and event.type not in ("remove", "rename"):
            with contextlib.suppress(NotFound, InvalidInput):  # it has gone since
                found["entry"] = await paths.describe(self.kernel, posixpath.join(folder, event.name))
        return found


class CreateWatcher(_Watching):
    @operation("Begin to watch a folder", Access.KERNEL, action="watch folder", takes=NewWatcher)
    async def post(self) -> None:
        self.reply({"watcherId": (await self.unless_hung_up(self.start(self.body(NewWatcher)))).id})


class GetWatcherEvents(_Watching):
    @operation("Take a watcher's events", Access.KERNEL, takes=OfWatcher)
    async def post(self) -> None:
        watcher, events = await self.named(), []

        async def hear(event: helpers.Event) -> None:
            self.transit.admit(len(event.name) + 1024)
            events.append(await self.translated(watcher, event))

        await self.unless_hung_up(helpers.ask(self.kernel, self.transit, watcher, {"take": True}, hear))
        self.reply({"events": events})


class RemoveWatcher(_Watching):
    @operation("Stop watching a folder", Access.KERNEL, takes=OfWatcher)
    async def post(self) -> None:
        await self.kernel.remove_process((await self.named()).id)
        self.reply({})


class WatchDir(_Watching, Streaming):
    keepalive: object = {"keepalive": {}}

    @operation(
        "Watch a folder until the caller leaves", Access.KERNEL, action="watch folder", takes=NewWatcher
    )
    async def post(self) -> None:
        await self.answer(self._follow(await self.message(NewWatcher)))

    async def _follow(self, wanted: NewWatcher) -> None:
        async def hear(event: helpers.Event) -> None:
            await self.say({"filesystem": await self.translated(watcher, event)})

        watcher = await self.start(wanted, self.timeout)
        try:
            await self.say({"start": {}})
            await helpers.ask(self.kernel, self.transit, watcher, {"follow": True}, hear)
        finally:
            helpers.discard(self.kernel, watcher)
