"""A picture in memory of a folder and all beneath it, brought up to date at the cost of what has changed.

An event from inotify only says where to look; what is there is then found with `stat`. So their order does
not matter. Everything is looked at again only after an overflow, and a folder for which there is no watch
left is listed every time.
"""

import os
import stat
import sys
from typing import Protocol

from warmcell_guest.agent.fs.cursor import Cursor, Gone, is_missing
from warmcell_guest.agent.fs.inotify import Inotify
from warmcell_guest.agent.fs.nodes import Folder, Node, Place
from warmcell_guest.common import inotify_abi

_MAX_ROUNDS = 8  # of following things that are renamed while we look


class Listener(Protocol):
    def linked(self, place: Place, node: Node) -> None:
        """The node has a new name. Nothing is said of what a renamed folder holds."""

    def unlinked(self, place: Place) -> None:
        """The name is gone. This is said of each name in a removed folder too."""

    def modified(self, node: Node) -> None:
        """Its content, mode or time has changed."""

    def closed(self, node: Node) -> None:
        """It seems unchanged, but has been open for writing, and so perhaps mapped."""


class Tree:
    """An index of a folder, kept current by inotify.

    Its methods block, and are for one thread, except `collect`. It is empty until the first `refresh`.
    """

    def __init__(self, path: str, *, max_nodes: int = sys.maxsize, watch_files: bool = False) -> None:
        """What is made once it has `max_nodes` files and folders is left out.

        A write through a hard link that is made and removed between two refreshes is found only with
        `watch_files`, which takes a watch for each file.
        """
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self.root = Folder(os.fstat(self._descriptor))
        self.nodes: dict[int, Node] = {self.root.inode: self.root}  # by inode
        self.listeners: list[Listener] = []
        self._watch_files = watch_files
        self._max_nodes = max_nodes
        self._overfull = False
        self._inotify = Inotify()
        self._watched: dict[int, Folder] = {}
        self._watched_files: dict[int, Node] = {}
        self._touched: dict[Folder, dict[str, int]] = {}  # the names to look at, with their events' masks
        self._unlisted = {self.root}  # folders that need a watch, and a look at every name
        self._unlinked: list[Node] = []  # each has lost a name, and may yet turn up under another

    def close(self) -> None:
        self._inotify.close()
        os.close(self._descriptor)

    def cursor(self) -> Cursor:
        return Cursor(self._descriptor, self.root)

    def collect(self) -> bool:
        """Empty inotify's queue, and say whether a `refresh` has anything to do."""
        return self._inotify.collect() or bool(self._touched or self._unlisted)

    def suspect(self, node: Node) -> None:
        """Have the next `refresh` look at a file that may have been written without an event."""
        if node.places:
            self._look_at(node.places[0], inotify_abi.CLOSE_WRITE)

    def find(self, path: str) -> Node | None:
        node: Node | None = self.root
        for name in path.split("/"):
            node = node.children.get(name) if isinstance(node, Folder) else None
        return node

    def refresh(self) -> None:
        """Catch up, and tell the listeners. If this fails, the next one goes on from there."""
        self._take_events()
        for _ in range(_MAX_ROUNDS):
            self._visit_all()
            if not self._unlinked or not self._take_events():
                break
        if self._drop_unlinked():
            self._visit_all()
            self._drop_unlinked()
        if self._overfull and len(self.nodes) <= self._max_nodes // 2:
            self._overfull = False
            self._look_everywhere()

    def _look_at(self, place: Place, mask: int = 0) -> None:
        folder, name = place
        masks = self._touched.setdefault(folder, {})
        masks[name] = masks.get(name, 0) | mask

    def _look_everywhere(self) -> None:
        self._unlisted.update(node for node in self.nodes.values() if isinstance(node, Folder))

    def _take_events(self) -> bool:
        """Say whether anything may have been renamed."""
        events = self._inotify.take()
        renamed = events.overflowed
        for watch, masks in events.names.items():
            if folder := self._watched.get(watch):
                for name, mask in masks.items():
                    self._look_at((folder, os.fsdecode(name)), mask)
                    renamed = renamed or bool(mask & inotify_abi.MOVED_TO)
        for watch in events.relinked - events.ended:
            if file := self._watched_files.get(watch):
                self.suspect(file)
        for watch in events.ended:
            file = self._watched_files.pop(watch, None)
            if file:
                file.watch = None
            folder = self._watched.pop(watch, None)
            if folder:
                folder.watch = None
                self._unlisted.add(folder)  # for the case that a new folder has been given its inode
        if events.overflowed:
            for node in self.nodes.values():
                for listener in self.listeners:
                    listener.closed(node)
            self._look_everywhere()
        return renamed

    def _visit_all(self) -> None:
        """From the root down, so that a folder's new place is known before we try to open it."""
        if not (self._touched or self._unlisted):
            return
        ways = self._ways_down()
        stack = [self.root]
        with self.cursor() as cursor:
            while stack:
                folder, arrived = stack.pop(), []
                if folder in self._touched or folder in self._unlisted:
                    try:
                        arrived = self._visit(folder, cursor.move_to(folder))
                    except Gone:  # an event will say where to
                        continue
                known = [child for child in ways.pop(folder, ()) if child.parent is folder]
                stack += dict.fromkeys(known + arrived)
        # Emptied, they would keep their size and be as slow to go through.
        self._touched, self._unlisted = dict(self._touched), set(self._unlisted)

    def _ways_down(self) -> dict[Folder, list[Folder]]:
        """For each folder, those in it that need a visit or lead to one that does."""
        ways: dict[Folder, list[Folder]] = {}
        reached = set()
        for folder in (*self._touched, *self._unlisted):
            while folder not in reached and folder.parent:
                reached.add(folder)
                ways.setdefault(folder.parent, []).append(folder)
                folder = folder.parent
        return ways

    def _visit(self, folder: Folder, descriptor: int) -> list[Folder]:
        """Returns the folders that have newly arrived in it."""
        masks, arrived = self._touched.get(folder, {}), []
        if folder in self._unlisted:
            self._watch(folder, descriptor)
            masks = dict.fromkeys((*folder.children, *_names_in(descriptor)), 0) | masks
        for name, mask in masks.items():
            node = self._look((folder, name), descriptor, mask)
            if isinstance(node, Folder):
                arrived.append(node)
        if folder.update(os.fstat(descriptor)):
            for listener in self.listeners:
                listener.modified(folder)
        self._touched.pop(folder, None)
        if folder.watch is not None:
            self._unlisted.discard(folder)
        return arrived

    def _watch(self, folder: Folder, descriptor: int) -> None:
        if folder.watch is not None:
            self._watched.pop(folder.watch, None)
        folder.watch = self._inotify.watch(descriptor)
        if folder.watch is not None:
            self._watched[folder.watch] = folder

    def _watch_file(self, node: Node, folder: int, name: str) -> None:
        node.watch = self._inotify.watch_links(folder, name)
        if node.watch is not None:
            self._watched_files[node.watch] = node

    def _look(self, place: Place, descriptor: int, mask: int) -> Node | None:
        """Bring one name up to date. Returns its node, if that is new here."""
        folder, name = place
        old, found = folder.children.get(name), _lstat(name, descriptor)
        node = self._node_for(found) if found else None
        if old and old is not node:
            self._unlink(place)
        if not (node and found):
            return None
        if self._watch_files and node.watch is None and stat.S_ISREG(node.mode):
            self._watch_file(node, descriptor, name)
        if node.update(found) or mask & inotify_abi.MODIFY:  # two writes can have one time
            for listener in self.listeners:
                listener.modified(node)
        elif mask & inotify_abi.CLOSE_WRITE:
            for listener in self.listeners:
                listener.closed(node)
        if node is old:
            return None
        if isinstance(node, Folder) and (node.places or node.children):
            if _is_within(folder, node):  # the two have changed places while we were looking
                return None
            if node.places:
                self._unlink(node.places[0])
        folder.children[name] = node
        node.places.append(place)
        for listener in self.listeners:
            listener.linked(place, node)
        return node

    def _node_for(self, found: os.stat_result) -> Node | None:
        node = self.nodes.get(found.st_ino)
        if node and stat.S_IFMT(node.mode) == stat.S_IFMT(found.st_mode):
            return node
        if len(self.nodes) >= self._max_nodes + len(self._unlinked):
            self._overfull = True
            return None
        if stat.S_ISDIR(found.st_mode):
            node = Folder(found)
            self._unlisted.add(node)
        else:
            node = Node(found)
        self.nodes[node.inode] = node
        return node

    def _unlink(self, place: Place) -> None:
        folder, name = place
        node = folder.children.pop(name)
        node.places.remove(place)
        self._unlinked.append(node)
        for listener in self.listeners:
            listener.unlinked(place)

    def _drop_unlinked(self) -> bool:
        """Forget what has no name left. Say whether anything that has one needs another look."""
        survivors = []
        while self._unlinked:
            node = self._unlinked.pop()
            if node.places:
                survivors.append(node)
                continue
            if self.nodes.get(node.inode) is node:
                del self.nodes[node.inode]
            if isinstance(node, Folder):
                self._drop_folder(node)
            elif node.watch is not None and self._watched_files.get(node.watch) is node:
                del self._watched_files[node.watch]
        # It may have been written under the name that it has lost.
        places = [node.places[0] for node in survivors if node.places]
        for place in places:
            self._look_at(place)
        return bool(places)

    def _drop_folder(self, folder: Folder) -> None:
        for name in list(folder.children):
            self._unlink((folder, name))
        self._touched.pop(folder, None)
        self._unlisted.discard(folder)
        if folder.watch is not None and self._watched.get(folder.watch) is folder:
            del self._watched[folder.watch]
            self._inotify.unwatch(folder.watch)


def _is_within(folder: Folder | None, ancestor: Folder) -> bool:
    while folder and folder is not ancestor:
        folder = folder.parent
    return folder is ancestor


def _lstat(name: str, folder: int) -> os.stat_result | None:
    try:
        return os.lstat(name, dir_fd=folder)
    except OSError as error:
        if is_missing(error):
            return None
        raise


def _names_in(folder: int) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError as error:
        if is_missing(error):
            return []
        raise
