"""Decides what a kernel's write or removal does on the host, and does it. Nothing is lost without a word."""

import contextlib
import os
import stat
from typing import NamedTuple

from warmcell._util.safe_write import Draft, free_name, is_hidden
from warmcell.jupyter.share.history import History
from warmcell.jupyter.share.layers import Fingerprint, Found, Layers, is_saved_copy, places_of


class Basis(NamedTuple):
    """What a kernel can have known of a name, when it changed it."""

    held: Fingerprint | None  # the host's side, when the kernel last saved its own version of it
    since_ns: int  # if it had none: it made the change after this time


class Saver:
    """Works for one kernel. Names are the host's. The methods block."""

    def __init__(self, layers: Layers, history: History, *, in_place: bool) -> None:
        self._layers = layers
        self._ledger = layers.ledger
        self._history = history
        self._in_place = in_place
        self._ours: dict[str, Found] = {}  # what we last saved, by its place
        self._our_folders: set[str] = set()  # that we have made in place

    def choose_place(self, name: str) -> tuple[str, str | None]:
        """Where to save it, and if that should have been in place, why it is not."""
        if not self._in_place:
            return self._layers.place_for(name), None
        old = self._layers.at(name)
        obstacle = old and self._obstacle(old)
        return (self._layers.place_for(name), obstacle) if obstacle and places_of(name) else (name, None)

    def place_for_folder(self, name: str) -> str | None:
        """Where to make it, unless kernels find one by that name already."""
        if (found := self._layers.find(name)) and found.is_folder:
            return None
        if self._in_place:
            self._our_folders.add(name)
        return name if self._in_place else self._layers.place_for(name)

    def size_of_ours(self, place: str) -> int | None:
        found = self._layers.at(place)
        return found.status.st_size if found and self._is_ours(found) else None

    def has_rival(self, name: str, basis: Basis) -> bool:
        """Whether the user, or another kernel, has changed it since this kernel took its own version."""
        if basis.held is not None:
            return self._layers.fingerprint(name) != basis.held
        found = self._layers.find(name)
        return bool(found and not self._is_ours(found) and found.status.st_ctime_ns > basis.since_ns)

    def publish(self, draft: Draft, name: str, place: str, basis: Basis) -> tuple[str, Fingerprint | None]:
        """Returns where it went, and the name's new fingerprint; or none, if it went beside another."""
        with self._ledger.locked():
            old, original = self._layers.at(place), self._layers.at(name)
            is_taken = os.path.lexists(draft.path) and (not old or old.is_folder)
            is_irreplaceable = old and self._obstacle(old)
            if is_taken or is_irreplaceable or self.has_rival(name, basis):
                return self._publish_beside(draft, place), None
            # In place, a file stays the user's. One that a kernel has made, it may also remove.
            is_users = not is_saved_copy(place) and old is not None and self._is_users(old)
            if old:
                self._retire(old)
            self._ours[place] = saved = Found(place, draft.publish(draft.path))
            if not is_users:
                self._ledger.record(saved.status, original.stamp if original and place != name else None)
            return place, self._layers.fingerprint(name)

    def remove(self, name: str, basis: Basis) -> tuple[int, Fingerprint | None]:
        """Remove what kernels have saved by that name. Returns the bytes of ours, and the new fingerprint."""
        with self._ledger.locked():
            if self.has_rival(name, basis):
                return 0, None
            freed = 0
            for found in self._removable(name):
                if not found.is_folder and self._ledger.find(found.status):
                    freed += found.status.st_size if self._is_ours(found) else 0
                    self._retire(found)
                    self._layers.path(found.name).unlink()
                    self._ours.pop(found.name, None)
            return freed, self._layers.fingerprint(name)

    def files_beneath(self, name: str) -> list[str]:
        """The names in a folder, at any depth, that may have something to `remove`."""
        names: set[str] = set()
        for top in self._removable(name):
            for folder, subfolders, files in os.walk(self._layers.path(top.name)):
                subfolders[:] = [subfolder for subfolder in subfolders if not is_hidden(subfolder)]
                way = os.path.relpath(folder, self._layers.path(top.name)).replace(os.sep, "/")
                names.update(os.path.normpath(f"{name}/{way}/{file}").replace(os.sep, "/") for file in files)
        return sorted(name for name in names if not is_hidden(name))

    def prune(self, name: str) -> None:
        """Remove the saved folders of that name, as far as they are empty."""
        for copy in self._layers.copies(name):
            for folder, _, _ in os.walk(self._layers.path(copy.name), topdown=False):
                if not os.listdir(folder):
                    os.rmdir(folder)
        for ours in sorted(self._our_folders, reverse=True):
            if f"{ours}/".startswith(f"{name}/"):
                with contextlib.suppress(OSError):
                    self._layers.path(ours).rmdir()

    def _removable(self, name: str) -> list[Found]:
        original = self._layers.at(name) if self._in_place or is_saved_copy(f"{name}/") else None
        return [*self._layers.copies(name), *filter(None, [original])]

    def _obstacle(self, old: Found) -> str | None:
        """Why it must not be overwritten."""
        if old.is_folder or not self._is_users(old):
            return None
        is_writable = old.status.st_mode & stat.S_IWUSR
        return self._history.obstacle(old.status.st_size) if is_writable else "it is read-only"

    def _publish_beside(self, draft: Draft, place: str) -> str:
        path = free_name(draft.path, always_number=True)
        place = place.removesuffix(draft.path.name) + path.name
        self._ours[place] = Found(place, draft.publish(path, like=draft.path))
        self._ledger.record(self._ours[place].status, None)
        return place

    def _retire(self, old: Found) -> None:
        """What this kernel saved itself is not kept, so one undo goes back to before it first wrote there."""
        if not self._is_ours(old):
            self._history.keep(self._layers.path(old.name), is_users=self._is_users(old))
        self._ledger.forget(old.status)

    def _is_ours(self, found: Found) -> bool:
        ours = self._ours.get(found.name)
        return ours is not None and (ours.stamp, ours.status.st_ino) == (found.stamp, found.status.st_ino)

    def _is_users(self, found: Found) -> bool:
        return not self._ledger.find(found.status)
