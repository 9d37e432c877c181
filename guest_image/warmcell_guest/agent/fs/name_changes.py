"""Which names in a shared project the kernel has removed, and which folders and links it has made."""

import os
import stat
from weakref import WeakSet

from warmcell_guest.agent.fs.changes import MAX_LISTING, MAX_PATH
from warmcell_guest.agent.fs.nodes import Folder, Node, Place
from warmcell_guest.agent.fs.tree import Tree
from warmcell_guest.shared.calls import NEW_FOLDER, NEW_LINK, REMOVED, ChangedFile
from warmcell_guest.shared.paths import is_utf8

OPAQUE = "trusted.overlay.opaque"  # on a folder of the upper layer that hides the one beneath it


class NameChanges:
    """A listener to the Tree of an overlay's upper layer.

    A name has been removed if it has left that layer, or if that layer hides what is beneath it: with a
    whiteout, or with an opaque folder. Nothing is said of what a removed folder held.
    """

    def __init__(self, tree: Tree, upper: str) -> None:
        self._tree = tree
        self._upper = upper
        self._waiting: dict[ChangedFile, None] = {}
        self._opaque = WeakSet(node for place, node in tree.root.walk() if self._is_opaque(node, place))
        tree.listeners.append(self)

    def linked(self, place: Place, node: Node) -> None:
        if stat.S_ISREG(node.mode):
            if self._waiting:
                self.forget(self._path(place))
        elif stat.S_ISCHR(node.mode):
            self.unlinked(place)
        elif stat.S_ISLNK(node.mode):
            self._note(place, NEW_LINK)
        elif isinstance(node, Folder):
            if self._is_opaque(node, place):
                self._opaque.add(node)
                self.unlinked(place)
            self._note(place, NEW_FOLDER)

    def unlinked(self, place: Place) -> None:
        if path := self._path(place):
            self.forget(path)
            self._waiting[ChangedFile(path, REMOVED, 0)] = None

    def modified(self, node: Node) -> None:
        """A folder that is removed and made again may get the same inode, and seem only to have changed."""
        if not isinstance(node, Folder):
            return
        if not (node.places and self._is_opaque(node, node.places[0])):
            self._opaque.discard(node)
        elif node not in self._opaque:
            self.linked(node.places[0], node)

    def closed(self, node: Node) -> None:
        """No name has gone."""

    def forget(self, path: str) -> None:
        for kind in (REMOVED, NEW_FOLDER, NEW_LINK):
            self._waiting.pop(ChangedFile(path, kind, 0), None)

    def are_waiting(self) -> bool:
        return bool(self._waiting)

    def take(self) -> list[ChangedFile]:
        """What there is no room for comes at the next call."""
        taken, room = [], MAX_LISTING
        for change in self._waiting:
            room -= len(change.path) + 40
            if room < 0:
                break
            taken.append(change)
        for change in taken:
            del self._waiting[change]
        return taken

    def _note(self, place: Place, kind: int) -> None:
        if path := self._path(place):
            self._waiting[ChangedFile(path, kind, 0)] = None

    def _path(self, place: Place) -> str:
        """Empty if it is not one to report: it is hidden, too long, or in a folder that has been removed."""
        folder, path = place
        while folder.parent and len(path) <= MAX_PATH:
            folder, path = folder.parent, f"{folder.name}/{path}"
        is_hidden = "/." in f"/{path}" or "__pycache__" in path
        return path if folder is self._tree.root and is_utf8(path) and not is_hidden else ""

    def _is_opaque(self, node: Node, place: Place) -> bool:
        if not isinstance(node, Folder) or not (path := self._path(place)):
            return False
        try:
            return os.getxattr(f"{self._upper}/{path}", OPAQUE, follow_symlinks=False) == b"y"
        except OSError:
            return False
