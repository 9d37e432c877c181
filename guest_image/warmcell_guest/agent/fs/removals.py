"""Which names in a shared project the kernel has removed."""

import os
import stat
from weakref import WeakSet

from warmcell_guest.agent.fs.changes import MAX_PATH, is_utf8
from warmcell_guest.agent.fs.nodes import Folder, Node, Place
from warmcell_guest.agent.fs.tree import Tree
from warmcell_guest.shared.calls import REMOVED, ChangedFile
from warmcell_guest.shared.wire import KIB

OPAQUE = "trusted.overlay.opaque"  # on a folder of the upper layer that hides the one beneath it

_MAX_LISTING = 256 * KIB  # the answer has to fit in one message


class Removals:
    """A listener to the Tree of an overlay's upper layer.

    A name has been removed if it has left that layer, or if that layer hides what is beneath it: with a
    whiteout, or with an opaque folder. Nothing is said of what a removed folder held.
    """

    def __init__(self, tree: Tree, upper: str) -> None:
        self._tree = tree
        self._upper = upper
        self._waiting: dict[str, None] = {}
        self._opaque = WeakSet(node for place, node in tree.root.walk() if self._is_opaque(node, place))
        tree.listeners.append(self)

    def linked(self, place: Place, node: Node) -> None:
        if stat.S_ISREG(node.mode):
            if self._waiting:
                self.forget(self._path(place))
        elif self._is_opaque(node, place):
            self._opaque.add(node)
            self.unlinked(place)
        elif stat.S_ISCHR(node.mode):
            self.unlinked(place)

    def unlinked(self, place: Place) -> None:
        if path := self._path(place):
            self._waiting[path] = None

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
        self._waiting.pop(path, None)

    def are_waiting(self) -> bool:
        return bool(self._waiting)

    def take(self) -> list[ChangedFile]:
        """What there is no room for comes at the next call."""
        taken, room = [], _MAX_LISTING
        for path in self._waiting:
            room -= len(path) + 40
            if room < 0:
                break
            taken.append(ChangedFile(path, REMOVED, 0))
        for removed in taken:
            del self._waiting[removed.path]
        return taken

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
