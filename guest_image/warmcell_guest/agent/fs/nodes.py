"""Files and folders as objects in memory. Nothing here holds a path, so depth costs nothing."""

import os
from collections.abc import Iterator

Place = tuple["Folder", str]  # a name in a folder


class Node:
    """One inode, as it was when last looked at. It has several places if it has hard links."""

    __slots__ = ("changed_ns", "inode", "mode", "modified_ns", "places", "size", "watch")

    def __init__(self, found: os.stat_result) -> None:
        self.inode = found.st_ino
        self.places: list[Place] = []
        self.watch: int | None = None  # inotify's
        self.mode = self.size = self.modified_ns = self.changed_ns = 0
        self.update(found)

    def update(self, found: os.stat_result) -> bool:
        """Take on what `stat` has found, and say whether it differs."""
        new = found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns
        if new == (self.mode, self.size, self.modified_ns, self.changed_ns):
            return False
        self.mode, self.size, self.modified_ns, self.changed_ns = new
        return True


class Folder(Node):
    """A folder. It has one place; or none, if it is the root or has been removed."""

    __slots__ = ("__weakref__", "children")

    def __init__(self, found: os.stat_result) -> None:
        super().__init__(found)
        self.children: dict[str, Node] = {}

    @property
    def parent(self) -> "Folder | None":
        return self.places[0][0] if self.places else None

    @property
    def name(self) -> str:
        return self.places[0][1]

    def walk(self) -> Iterator[tuple[Place, Node]]:
        """All that is beneath it, each folder before its content."""
        folders = [self]
        while folders:
            folder = folders.pop()
            for name, node in folder.children.items():
                yield (folder, name), node
                if isinstance(node, Folder):
                    folders.append(node)
