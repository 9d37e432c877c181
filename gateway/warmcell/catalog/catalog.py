"""The catalog's folder, which a gateway, the command and any number of programs may use at once.

    ID/entry.json     what it is, beside its files
    ID/shared         if every owner may use it
    ID/removed        if it has been removed or replaced, and stays only while something needs it
    ID.partial/       while it is being made, and is locked; or is being deleted

A kernel or a saved state that needs an entry has an empty file `needs-ID` in its own folder. So the need is
copied, moved and deleted with that folder, and shows even if nothing else there can be read.

The methods here block, but for `staging`.
"""

import contextlib
import fcntl
import logging
import os
import re
import secrets
import shutil
from collections.abc import AsyncIterator, Iterable, Iterator
from pathlib import Path

from warmcell._util import aio, scratch
from warmcell.bundle import layout
from warmcell.catalog import entries
from warmcell.catalog.entries import Entry
from warmcell.errors import Conflict, IntegrityError, LimitExceeded, NotFound, is_shortage
from warmcell.protocol.catalog import NOUNS, Kind
from warmcell.settings import Settings
from warmcell.storage import pins

log = logging.getLogger(__name__)

OPERATOR = "admin"  # the owner of what is added with no gateway, as of a gateway's `token` setting
MAX_NAMES = 256  # of one owner and one kind
PARTIAL = ".partial"

_ID = re.compile(r"[0-9a-f]{32}")
_SHARED, _REMOVED = "shared", "removed"
_MOST_SUGGESTED = 10


class Catalog:
    def __init__(self, settings: Settings) -> None:
        self.folder, self._home = settings.catalog_folder, settings.home
        self._read: dict[str, Entry | None] = {}  # None for one that could not be
        self._users = [  # the folders that may need an entry
            (self.folder, "*"),
            *((self.folder.parent, f"{place}/*") for place in ("kernels", "released")),
            (settings.named_folder, "*/kernels/*"),
            (settings.home, "run/*/*/kernels/*"),
        ]

    def all(self) -> list[Entry]:
        """Oldest first, with those that have lost their names."""
        ids = filter(_ID.fullmatch, os.listdir(self.folder)) if self.folder.exists() else ()
        self._read = {id: self._read.get(id) or self._try_to_read(id) for id in ids}
        return sorted(filter(None, self._read.values()), key=lambda entry: entry.created)

    def named(self, kind: Kind, name: str | None = None, *, for_owner: str | None = None) -> list[Entry]:
        """Everyone's, or one owner's and the shared. Of two that a kill left with a name, the newer."""
        found = (one for one in self.all() if one.kind == kind and name in (None, one.name))
        newest = {(one.owner, one.name): one for one in found if not self._has(one, _REMOVED)}
        return [one for one in newest.values() if for_owner in (None, one.owner) or self.is_shared(one)]

    def usable(self, kind: Kind, owner: str, name: str | None = None) -> list[Entry]:
        """The owner's, and those that are shared under other names."""
        found = self.named(kind, name, for_owner=owner)
        own = {one.name for one in found if one.owner == owner}
        return [one for one in found if one.owner == owner or one.name not in own]

    def find(self, kind: Kind, owner: str, name: str) -> Entry:
        if found := self.usable(kind, owner, name):
            return found[0]
        names = sorted(one.name for one in self.usable(kind, owner))
        choices = ", ".join(names[:_MOST_SUGGESTED]) + ", and more" * (len(names) > _MOST_SUGGESTED)
        fix = "save one with `box.save`" if kind == "states" else "add one with `warmcell dataset add`"
        raise NotFound(f"there is no {NOUNS[kind]} {name[:100]!r}; {f'there is {choices}' if names else fix}")

    def is_shared(self, entry: Entry) -> bool:
        return self._has(entry, _SHARED)

    def fetch(self, entry: Entry) -> None:
        """Have its files, and a state's template, on this host."""

    def hold(self, ids: Iterable[str], user: Path) -> None:
        """Keep these entries for as long as the folder `user` is there, or until `let_go`."""
        with self._locked():
            for id in ids:
                if not (self.folder / id).exists():
                    raise NotFound("a saved state or a dataset was removed or replaced meanwhile; try again")
                (user / f"needs-{id}").touch()

    def let_go(self, id: str, user: Path) -> None:
        (user / f"needs-{id}").unlink(missing_ok=True)

    @contextlib.asynccontextmanager
    async def staging(self) -> AsyncIterator[Path]:
        """A folder for a new entry, whose id is its stem. It is deleted, unless the block publishes it."""
        try:
            with contextlib.ExitStack() as lock:
                yield await aio.in_thread(lock.enter_context, self._locked_staging())
        finally:
            await aio.in_thread(self.sweep)

    def require_room(self, kind: Kind, owner: str, name: str) -> None:
        if sum(one.owner == owner and one.name != name for one in self.named(kind)) >= MAX_NAMES:
            raise too_many_names(kind)

    def publish(self, staging: Path, entry: Entry, by_admin: bool) -> None:
        """Give an entry its name. Only an admin's stays shared, since others would run what it holds."""
        entries.write(staging, entry)
        layout.sync_files(staging)
        with self._locked():
            self.require_room(entry.kind, entry.owner, entry.name)
            older = self._versions(entry)
            if by_admin and any(self.is_shared(one) and not self._has(one, _REMOVED) for one in older):
                _mark(staging, _SHARED)
            staging.rename(self.folder / entry.id)
            layout.sync(self.folder)
            for one in older:
                _mark(self.folder / one.id, _REMOVED)

    def remove(self, entry: Entry) -> None:
        with self._locked():
            for one in self._versions(entry):
                _mark(self.folder / one.id, _REMOVED)

    def share(self, entry: Entry, shared: bool) -> None:
        with self._locked():
            if not shared:
                (self.folder / entry.id / _SHARED).unlink(missing_ok=True)
                layout.sync(self.folder / entry.id)
                return
            for other in self.named(entry.kind, entry.name):
                if other.id != entry.id and self.is_shared(other):
                    raise Conflict(f"{other.owner}'s {entry.name!r} is shared already; stop sharing it first")
            _mark(self.folder / entry.id, _SHARED)

    def sweep(self) -> None:
        """Delete what has no name and no user, and what a kill has left half made. It does not fail."""
        try:
            while self.folder.exists() and (garbage := self._take_garbage()):
                with garbage[1]:
                    pins.pin(self._home, garbage[0].with_suffix(""), [])
                    shutil.rmtree(garbage[0])
        except OSError as error:
            log.warning("%s could not be tidied: %s", self.folder, error)

    def _take_garbage(self) -> tuple[Path, contextlib.ExitStack] | None:
        """A folder to delete, and a lock on it."""
        with self._locked():
            self._condemn_unneeded()
            for folder in self.folder.glob(f"*{PARTIAL}"):
                with contextlib.suppress(BlockingIOError, FileNotFoundError):
                    lock = contextlib.ExitStack()
                    lock.enter_context(scratch.locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
                    return folder, lock
        return None

    def _condemn_unneeded(self) -> None:
        found = self.all()
        newest = {(one.kind, one.owner, one.name): one for one in found if not self._has(one, _REMOVED)}
        for entry in found:
            if newest.get((entry.kind, entry.owner, entry.name), entry) is not entry:
                _mark(self.folder / entry.id, _REMOVED)  # a kill may have cut its replacement short
            if self._has(entry, _REMOVED) and not self._is_needed(entry.id):
                (self.folder / entry.id).rename(self.folder / f"{entry.id}{PARTIAL}")

    @contextlib.contextmanager
    def _locked_staging(self) -> Iterator[Path]:
        folder = self.folder / f"{secrets.token_hex(16)}{PARTIAL}"
        with contextlib.ExitStack() as lock:
            with self._locked():
                folder.mkdir(mode=0o700)
                lock.enter_context(scratch.locked(folder))
            yield folder

    def _is_needed(self, id: str) -> bool:
        return any(_exists(root, [*pattern.split("/"), f"needs-{id}"]) for root, pattern in self._users)

    def _versions(self, entry: Entry) -> list[Entry]:
        name = entry.kind, entry.owner, entry.name
        return [one for one in self.all() if (one.kind, one.owner, one.name) == name]

    def _has(self, entry: Entry, mark: str) -> bool:
        return (self.folder / entry.id / mark).exists()

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        return scratch.locked(scratch.private_folder(self.folder, "state_dir"))

    def _try_to_read(self, id: str) -> Entry | None:
        try:
            return entries.read(self.folder / id)
        except (IntegrityError, OSError) as error:
            if is_shortage(error):
                raise
            if id not in self._read and (self.folder / id).exists():
                log.error("%s is not used, and is left as it is: %s", self.folder / id, error)
            return None


def too_many_names(kind: Kind) -> LimitExceeded:
    return LimitExceeded(f"an owner may have {MAX_NAMES} {NOUNS[kind]}s; remove one first", kind)


def _mark(folder: Path, name: str) -> None:
    if not (folder / name).exists():
        (folder / name).touch()
        layout.sync(folder)


def _exists(root: Path, pattern: list[str]) -> bool:
    """Whether any path fits, where `*` is any name. `glob` takes an unreadable folder as empty."""
    try:
        if not pattern:
            return bool(root.lstat())
        names = os.listdir(root) if pattern[0] == "*" else pattern[:1]
    except (FileNotFoundError, NotADirectoryError):
        return False
    return any(_exists(root / name, pattern[1:]) for name in names)
