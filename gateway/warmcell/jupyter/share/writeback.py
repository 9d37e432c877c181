"""Brings what a kernel writes back to its project, and finds where the host has since got ahead of it."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Iterator

from warmcell._util import aio, text
from warmcell._util.safe_write import SafeWriter, is_hidden
from warmcell.errors import HostError, InvalidInput, LimitExceeded, NotFound, WarmcellError, on_host
from warmcell.jupyter.share.folder import Folder
from warmcell.jupyter.share.layers import Fingerprint, Layers
from warmcell.jupyter.share.saver import Basis, Saver
from warmcell.service import KernelHandle
from warmcell.workspace import Change, all_changes
from warmcell_guest.shared.calls import NEW_FOLDER, NEW_LINK, REMOVED

_MAX_NOTICES = 5
_OUTDATED: Fingerprint = ()  # which no name has


class Writeback:
    """Names are the kernel's, unless they are called the host's. Hold `lock` for each method."""

    def __init__(
        self, handle: KernelHandle, layers: Layers, folder: Folder, saver: Saver, disk_bytes: int
    ) -> None:
        self.lock = asyncio.Lock()
        self._handle = handle
        self._layers = layers
        self._project = layers.project
        self._folder = folder
        self._saver = saver
        self._writer = SafeWriter(layers.project.root, disk_bytes)
        self._owed: dict[str, tuple[Change, int]] = {}  # each with a time that it was made after
        self._owed_names: dict[Change, int] = {}  # the same, for removals, new folders and links
        self._settled: dict[str, Change] = {}
        self._repeats: dict[str, Change] = {}
        self._hidden_folders: set[str] = set()  # the user's, which the kernel has removed
        self._held: dict[str, Fingerprint] = {}  # for each name that the kernel has its own version of
        self._asked_ns = time.time_ns()
        self._notices: list[str] = []
        self._said: set[str] = set()

    def expect_repeats(self) -> None:
        """A kernel that has restarted reports all its files again. This needs no lock."""
        self._repeats = dict(self._settled)

    def superseded(self) -> list[str]:
        """Those of the kernel's own versions that the host has a newer one of. Blocks."""

        def has_newer(name: str, held: Fingerprint) -> bool:
            host_name = self._project.current_name(name)
            is_made_again = name in self._hidden_folders and bool(self._layers.copies(host_name))
            return is_made_again or self._layers.fingerprint(host_name) != held

        return [name for name, held in self._held.items() if name not in self._owed and has_newer(name, held)]

    def forget(self, names: list[str]) -> None:
        """Note that the kernel no longer has its own version of these."""
        for name in names:
            del self._held[name]
            self._settled.pop(name, None)
            self._hidden_folders.discard(name)

    async def warn_of_superseded(self) -> None:
        """For when more cells are queued, and so the kernel cannot be given the newer versions yet."""
        for name in await asyncio.to_thread(self.superseded):
            self._say_once(
                f"superseded {name} {self._held[name]}",
                f"warmcell: {name} has changed on the host. "
                "The cells that are queued still read this kernel's version; run them again.",
            )

    def take_notices(self) -> list[str]:
        notices, self._notices = list(dict.fromkeys(self._notices)), []
        rest = len(notices) - _MAX_NOTICES
        return notices[:_MAX_NOTICES] + [f"... and {rest} more"] * (rest > 0)

    async def collect(self) -> None:
        """Save the kernel's changes. One that fails gets a notice, and may be tried again."""
        since_ns, now_ns = self._asked_ns, time.time_ns()
        with contextlib.suppress(WarmcellError):
            async for change in all_changes(self._handle.take_changes):
                self._owe(change, since_ns)
            self._asked_ns = now_ns
        if news := self._project.follow():
            self._say(f"warmcell: {news}")
        self._writer.root = self._project.root
        for change, since_ns in sorted(self._owed_names.items(), key=lambda item: item[0].size != REMOVED):
            if await self._try_to_settle(change, since_ns):
                del self._owed_names[change]
        for name, (change, since_ns) in list(self._owed.items()):
            if await self._try_to_settle(change, since_ns):
                del self._owed[name]

    def _owe(self, change: Change, since_ns: int) -> None:
        name = change.path
        if is_hidden(name):
            self._say_once(
                "hidden", f"warmcell: {name} stays in this kernel, as hidden files are never saved."
            )
        elif change.size < 0:
            self._owed.pop(name, None)
            self._owed_names.setdefault(change, since_ns)
        else:
            self._owed[name] = change, self._owed.get(name, (change, since_ns))[1]

    async def _try_to_settle(self, change: Change, since_ns: int) -> bool:
        """Say whether that is the end of it."""
        try:
            with on_host("write it"):
                await self._settle(change, since_ns)
        except NotFound:
            pass
        except WarmcellError as error:
            verb = "remove" if change.size == REMOVED else "save"
            notice = f"warmcell did not {verb} {change.path}: {error}"
            if change.size == NEW_FOLDER:  # each file in it gets a notice, and another try, of its own
                self._say_once("folder", notice)
                return not self._project.is_lost
            self._say(notice)
            return isinstance(error, InvalidInput | LimitExceeded)
        return True

    async def _settle(self, change: Change, since_ns: int) -> None:
        name = change.path
        if self._project.is_lost:
            raise HostError("the notebook's folder has gone")
        self._writer.check(name)
        self._refuse_if_off_limits(self._project.current_name(name))
        if change.size == REMOVED:
            await aio.in_thread(self._remove, name, since_ns)
        elif change.size == NEW_LINK:
            self._say_once("link", f"warmcell: {name} stays in this kernel, as links are never saved.")
        elif change.size == NEW_FOLDER:
            await aio.in_thread(self._make_folder, name)
        elif change != self._repeats.pop(name, None):
            self._hidden_folders.difference_update(_folders_of(name))
            await self._save(change, since_ns)
            self._settled[name] = change

    def _refuse_if_off_limits(self, host_name: str) -> None:
        if self._folder.is_off_limits(self._layers.path(host_name)):
            raise InvalidInput("that is warmcell's own")

    def _make_folder(self, name: str) -> None:
        self._hidden_folders.difference_update(_folders_of(name))
        if place := self._saver.place_for_folder(self._project.current_name(name)):
            self._refuse_if_off_limits(place)
            self._writer.make_folder(place)
            if name in self._held:  # or the new folder would seem to be another's work
                self._held[name] = self._layers.fingerprint(self._project.current_name(name))

    async def _save(self, change: Change, since_ns: int) -> None:
        name, host_name = change.path, self._project.current_name(change.path)

        def plan() -> tuple[str, str | None] | None:
            fingerprint, found = self._layers.fingerprint(host_name), self._layers.find(host_name)
            if found and found.stamp == (change.size, change.modified_ns):
                self._held[name] = fingerprint  # it was only opened for writing, as SQLite opens one
                return None
            if found and found.is_folder:  # which the kernel must have removed
                self._remove(name, since_ns)
            return self._saver.choose_place(host_name)

        if not (planned := await aio.in_thread(plan)):
            return
        place, obstacle = planned
        self._refuse_if_off_limits(place)
        basis = Basis(self._held.get(name), since_ns)
        with self._writer.draft(place, freed=self._saver.size_of_ours(place)) as draft:
            await self._handle.fetch(name, draft.write)
            saved_as, held = await aio.in_thread(self._saver.publish, draft, host_name, place, basis)
        self._held[name] = _OUTDATED if held is None else held
        if held is None:
            self._say(
                f"warmcell: {host_name} has another version on the host, which stands. "
                f"This kernel's is saved as {saved_as}."
            )
        elif obstacle:
            self._say(f"warmcell: {host_name} is left as it is, since {obstacle}. The new one is {place}.")
        elif place != host_name:
            self._say_once(
                "where",
                f"warmcell: saved as {place}; kernels read it as {host_name}. "
                'To put files in place, run `warmcell changes --apply`, or set `workspace = "write"`.',
            )
        else:
            self._say_once(
                "where", f"warmcell: saved {place}. `warmcell changes --undo` undoes an overwrite."
            )

    def _remove(self, name: str, since_ns: int) -> None:
        """A file, or a folder with all that the kernel has not put in it again. Blocks."""
        host_name = self._project.current_name(name)
        beneath = [name + inside.removeprefix(host_name) for inside in self._saver.files_beneath(host_name)]
        if beneath:
            beneath += [held for held in self._held if held.startswith(f"{name}/")]
        for inside in dict.fromkeys(beneath):
            if inside not in self._owed:
                self._remove_file(inside, since_ns)
                del self._held[inside]  # its folder hides it
        self._saver.prune(host_name)
        self._remove_file(name, since_ns)
        if (users := self._layers.at(host_name)) and self._held[name] != _OUTDATED:
            self._say(f"warmcell: {host_name} is yours, so it stays on the host, and other kernels see it.")
            if users.is_folder:
                self._hidden_folders.add(name)

    def _remove_file(self, name: str, since_ns: int) -> None:
        freed, held = self._saver.remove(
            self._project.current_name(name), Basis(self._held.get(name), since_ns)
        )
        self._writer.budget += freed
        self._held[name] = _OUTDATED if held is None else held
        self._settled.pop(name, None)

    def _say(self, notice: str) -> None:
        self._notices.append(text.one_line(notice))

    def _say_once(self, topic: str, notice: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._say(notice)


def _folders_of(name: str) -> Iterator[str]:
    return itertools.accumulate(name.split("/")[:-1], lambda folder, part: f"{folder}/{part}")
