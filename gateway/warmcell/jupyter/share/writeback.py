"""Brings what a kernel writes back to the notebook's folder, and loses nothing of the user's."""

import asyncio
import contextlib

from warmcell._util import safe_write, text
from warmcell._util.safe_write import DEFAULT_NAME, SafeWriter, Stamp
from warmcell.errors import InvalidInput, LimitExceeded, NotFound, WarmcellError
from warmcell.jupyter.share.folder import Folder
from warmcell.service import KernelHandle
from warmcell.workspace import Change, all_changes

_MAX_NOTICES = 5


class Writeback:
    def __init__(self, handle: KernelHandle, folder: Folder, disk_bytes: int, *, in_place: bool) -> None:
        self._handle = handle
        self._folder = folder
        self._in_place = in_place
        self._writer = SafeWriter(folder.root, disk_bytes)
        self._owed: dict[str, Change] = {}
        self._settled: dict[str, Change] = {}  # a restarted kernel reports all its files again
        self._shadowed: dict[str, Stamp | None] = {}  # the user's file, as it was when the kernel had its own
        self._lock = asyncio.Lock()

    def superseded(self) -> list[str]:
        """The kernel's files that the user has a newer version of. Blocks."""
        return [name for name in list(self._shadowed) if self._is_superseded(name)]

    def forget(self, names: list[str]) -> None:
        """Note that the kernel no longer has its own version of these."""
        for name in names:
            self._shadowed.pop(name, None)

    async def collect(self) -> list[str]:
        """Save the kernel's new files, and return a line for each that failed. Some are tried again."""
        notices: list[str] = []
        async with self._lock:
            with contextlib.suppress(WarmcellError):
                async for change in all_changes(self._handle.take_changes):
                    self._owed[change.path] = change
            for name, change in list(self._owed.items()):
                try:
                    await self._save(change)
                except WarmcellError as error:
                    if not isinstance(error, NotFound):
                        notices.append(text.one_line(f"warmcell did not save {name}: {error}") + "\n")
                    if not isinstance(error, NotFound | InvalidInput | LimitExceeded):
                        continue
                del self._owed[name]
        rest = len(notices) - _MAX_NOTICES
        return notices[:_MAX_NOTICES] + [f"... nor {rest} more\n"] * (rest > 0)

    async def _save(self, change: Change) -> None:
        name, its_stamp = change.path, (change.size, change.modified_ns)
        if safe_write.is_hidden(name) or change == self._settled.get(name):
            return
        if self._folder.has_served(name, its_stamp):  # it was only opened for writing, as SQLite opens one
            self._shadowed[name] = its_stamp
        else:
            place = (
                name if self._in_place or name.startswith(f"{DEFAULT_NAME}/") else f"{DEFAULT_NAME}/{name}"
            )
            if self._folder.is_off_limits(self._folder.root / place):
                raise InvalidInput("that is warmcell's own folder")
            has_rival = self._is_superseded(name)
            with self._writer.create(place, key=name, overwrite=self._in_place and not has_rival) as write:
                await self._handle.fetch(name, write)
            if not has_rival:
                self._shadowed[name] = safe_write.stamp(self._folder.root / name)
        self._settled[name] = change

    def _is_superseded(self, name: str) -> bool:
        return name in self._shadowed and safe_write.stamp(self._folder.root / name) not in (
            self._shadowed[name],
            None,
        )
