"""A copy of a folder in one file, brought up to date at the cost of what has changed.

An update is on the disk whole or not at all. See `archive_format` for what the file holds.
"""

import contextlib
import itertools
import os
import stat
from collections.abc import Iterable
from typing import Self

from warmcell_guest.agent.fs.cursor import Cursor, Gone, gone_if_missing
from warmcell_guest.agent.fs.nodes import Folder, Node, Place
from warmcell_guest.agent.fs.tree import Tree
from warmcell_guest.gvisor import archive_format, unpacking
from warmcell_guest.gvisor.archive_disk import Disk
from warmcell_guest.gvisor.archive_format import CHUNK, NOTHING, ROOT, Index, Name, Record, encode_chunk
from warmcell_guest.gvisor.space import Span
from warmcell_guest.shared.wire import KIB

_NAME_OVERHEAD = 16  # bytes in the index, roughly
_ROOM_FOR_NAMES = 256 * KIB  # in the index, for a file and the folders that are made for it


class _Stored:
    """A node as the archive has it. The record stays encoded, which takes a third of the memory."""

    __slots__ = ("id", "names", "record")

    def __init__(self, id: int, record: str = "") -> None:
        self.id = id
        self.record = record
        self.names = 0  # how many it has in the archive


class Archive:
    """A listener to a Tree that writes its changes to a disk. Its methods block."""

    def __init__(self, disk: int, path: str, index: Index, records: dict[int, Record]) -> None:
        """The folder at `path` has what the disk has, and `records` has the record of each of its inodes."""
        self.tree = Tree(path, watch_files=True)
        self.tree.refresh()
        self.tree.listeners.append(self)
        self._can_append = bool(index.segments) and not index.is_version_1
        self._ids = itertools.count(max(index.records, default=ROOT) + 1)
        self._root = self.tree.root
        self._stored: dict[Node, _Stored] = {self._root: _Stored(ROOT)}
        self._names: dict[Place, Node] = {}
        for node in self.tree.nodes.values():
            if record := records.get(node.inode):
                self._stored[node] = _Stored(record.id, record.encode())
                self._stored[node].names = len(node.places)
                self._names.update(dict.fromkeys(node.places, node))
        live_bytes = sum(len(stored.record) for stored in self._stored.values())
        live_bytes += sum(len(name) + _NAME_OVERHEAD for _, name in self._names)
        chunks = (span for record in records.values() for span in record.chunks)
        self._disk = Disk(disk, index.segments, chunks, live_bytes)
        # What the tree has and we do not.
        self._stale_nodes: dict[Node, None] = {}
        self._stale_places: dict[Place, None] = {}
        self._suspects: dict[Node, None] = {}  # these may have been written through a mapping
        # What we have and the disk's index does not.
        self._new_records: dict[Node, None] = {}
        self._new_names: dict[tuple[int, str], int] = {}

    @classmethod
    def new(cls, disk: int, path: str) -> Self:
        """Wipes the disk. The folder at `path` must be empty."""
        os.ftruncate(disk, 0)
        archive = cls(disk, path, Index(), {})
        archive._replace_index()
        return archive

    @classmethod
    def unpack(cls, disk: int, path: str) -> Self:
        """Into the folder at `path`, which must be empty. Nothing is written to the disk."""
        index = archive_format.read_index(disk)
        return cls(disk, path, index, unpacking.unpack(disk, index, path))

    @property
    def is_behind(self) -> bool:
        """Whether it has changes that it has been told of and has not written."""
        return bool(self._stale_nodes or self._stale_places or self._new_records or self._new_names)

    def linked(self, place: Place, node: Node) -> None:
        self._stale_places[place] = None
        if node not in self._stored:
            self._stale_nodes[node] = None

    def unlinked(self, place: Place) -> None:
        if place in self._names:
            self._stale_places[place] = None
        else:
            self._stale_places.pop(place, None)

    def modified(self, node: Node) -> None:
        if node is not self._root:
            self._stale_nodes[node] = None

    def closed(self, node: Node) -> None:
        if stat.S_ISREG(node.mode):
            self._suspects[node] = None

    def update(self) -> None:
        """Write what has changed. If this fails, the disk is as it was, and the next one tries again."""
        self.tree.refresh()
        if not self.is_behind:
            return
        self._store_nodes()
        self._store_names()
        if not (self._new_records or self._new_names):
            return
        if not self._can_append:
            self._replace_index()
            return
        records = (self._stored[node].record for node in self._new_records)
        self._disk.commit(records, ((*key, id) for key, id in self._new_names.items()))
        self._new_records, self._new_names = {}, {}
        if self._disk.needs_compacting:
            with contextlib.suppress(OSError):  # nothing is lost by waiting for room
                self._replace_index()

    def update_thoroughly(self, inodes: Iterable[int] = ()) -> None:
        """Also find changes that made no event: in these `inodes`, and in files that have been closed."""
        for inode in inodes:
            if node := self.tree.nodes.get(inode):
                self.tree.suspect(node)
        self.tree.refresh()
        self._stale_nodes |= self._suspects
        self._suspects = {}
        self.update()

    def reserve(self, size: int) -> None:
        """Make sure that the next update has room for a new file of that size."""
        self._disk.reserve(size + size // KIB + _ROOM_FOR_NAMES)

    def _store_nodes(self) -> None:
        with self.tree.cursor() as cursor:
            for node in list(self._stale_nodes):
                if node.places:
                    try:
                        self._store(node, cursor)
                    except Gone:  # the next refresh will find where to
                        continue
                del self._stale_nodes[node]
                self._suspects.pop(node, None)
        self._stale_nodes = dict(self._stale_nodes)  # an emptied dict keeps its size

    def _store(self, node: Node, cursor: Cursor) -> None:
        stored, target = self._stored.get(node), ""
        chunks: list[Span] = []
        if stat.S_ISLNK(node.mode):
            folder, name = node.places[0]
            with gone_if_missing():
                target = os.readlink(name, dir_fd=cursor.move_to(folder))
        elif stat.S_ISREG(node.mode):
            with cursor.reading(node) as file:
                chunks = self._store_content(file, node.size, _chunks_of(stored))
        stored = stored or self._stored.setdefault(node, _Stored(next(self._ids)))
        record = Record(stored.id, node.mode, node.size, node.modified_ns, chunks, target).encode()
        if record != stored.record:
            stored.record = record
            self._new_records[node] = None

    def _store_content(self, file: int, size: int, old: list[Span]) -> list[Span]:
        """Only chunks that differ are written, so adding to a large file costs a read and no more."""
        if size > CHUNK:
            # gVisor cannot say where a file's holes are, and reading a terabyte of them would take minutes.
            volume = os.statvfs(file)
            size = min(size, volume.f_blocks * volume.f_frsize)
        chunks: list[Span] = []
        try:
            for number, offset in enumerate(range(0, size, CHUNK)):
                chunk = encode_chunk(os.pread(file, min(CHUNK, size - offset), offset))
                if not chunk:
                    chunks.append((0, 0))
                elif number < len(old) and self._disk.holds(old[number], chunk):
                    chunks.append(old[number])
                else:
                    chunks.append(self._disk.write(chunk))
        except OSError:
            self._disk.discard(set(chunks) - set(old))
            raise
        self._disk.retire(set(old) - set(chunks))
        return chunks

    def _store_names(self) -> None:
        places, self._stale_places = self._stale_places, {}
        maybe_unnamed = list(self._new_records)
        for place in places:
            folder, name = place
            old, new = self._names.get(place), folder.children.get(name)
            if new and new not in self._stored:  # it had gone when we came to read it
                self._stale_places[place] = None
                if old and not isinstance(old, Folder):  # which is better than nothing, until the next update
                    continue
                new = None
            if new is old:
                continue
            self._new_names[self._stored[folder].id, name] = self._stored[new].id if new else NOTHING
            if old:
                del self._names[place]
                self._stored[old].names -= 1
                maybe_unnamed.append(old)
            if new:
                self._names[place] = new
                self._stored[new].names += 1
        for node in maybe_unnamed:
            if node in self._stored and not self._stored[node].names:
                self._disk.retire(_chunks_of(self._stored.pop(node)))
                self._new_records.pop(node, None)
                self._suspects.pop(node, None)

    def _replace_index(self) -> None:
        records = (stored.record for stored in self._stored.values() if stored.id != ROOT)
        names: Iterable[Name] = (
            (self._stored[folder].id, name, self._stored[node].id)
            for (folder, name), node in self._names.items()
        )
        self._disk.commit(records, names, replace=True)
        self._new_records, self._new_names, self._can_append = {}, {}, True


def _chunks_of(stored: _Stored | None) -> list[Span]:
    return Record.decode(stored.record).chunks if stored else []
