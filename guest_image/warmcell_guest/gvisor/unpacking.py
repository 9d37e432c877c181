"""Makes the files that an Archive's disk holds."""

import os
import stat

from warmcell_guest.agent import linux
from warmcell_guest.agent.fs.cursor import Cursor
from warmcell_guest.agent.fs.nodes import Folder, Place
from warmcell_guest.gvisor.archive_format import CHUNK, NOTHING, ROOT, Index, Record, decode_chunk


def unpack(disk: int, index: Index, path: str) -> dict[int, Record]:
    """Fill the empty folder at `path`, whose owner gets all that is made. Returns each inode's record."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        owner = os.fstat(descriptor)
        root = Folder(owner)
        with Cursor(descriptor, root) as cursor, Cursor(descriptor, root) as link_cursor:
            return _Unpacker(disk, index, owner, cursor, link_cursor).fill(root)
    finally:
        os.close(descriptor)


class _Unpacker:
    def __init__(
        self, disk: int, index: Index, owner: os.stat_result, cursor: Cursor, link_cursor: Cursor
    ) -> None:
        self._disk = disk
        self._index = index
        self._owner = owner
        self._cursor = cursor
        self._link_cursor = link_cursor  # for the other end of a hard link

    def fill(self, root: Folder) -> dict[int, Record]:
        records: dict[int, Record] = {}
        first_places: dict[int, Place] = {}
        stack, filled = [(root, ROOT)], []
        while stack:
            folder, folder_id = stack.pop()
            filled.append(folder)
            parent = self._cursor.move_to(folder)
            for name, id in self._index.children.get(folder_id, {}).items():
                if id in first_places:
                    self._link(first_places[id], name, parent)
                elif id != NOTHING:
                    first_places[id], record = (folder, name), self._index.records[id]
                    self._make(record, name, parent)
                    found = os.lstat(name, dir_fd=parent)
                    records[found.st_ino] = record
                    if stat.S_ISDIR(record.mode):
                        child = Folder(found)
                        child.places.append((folder, name))
                        stack.append((child, id))
                    else:
                        self._set_attributes(record, name, parent)
        for folder in reversed(filled):  # last, since filling a folder changes its time
            if folder.parent:
                self._set_attributes(records[folder.inode], folder.name, self._cursor.move_to(folder.parent))
        return records

    def _link(self, source: Place, name: str, parent: int) -> None:
        source_parent = self._link_cursor.move_to(source[0])
        os.link(source[1], name, src_dir_fd=source_parent, dst_dir_fd=parent, follow_symlinks=False)

    def _make(self, record: Record, name: str, parent: int) -> None:
        if stat.S_ISDIR(record.mode):
            os.mkdir(name, dir_fd=parent)
        elif stat.S_ISLNK(record.mode):
            os.symlink(record.target, name, dir_fd=parent)
        elif not stat.S_ISREG(record.mode):
            os.mknod(name, record.mode, dir_fd=parent)  # a pipe, a socket, or the mark for a removed file
        else:
            file = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
            try:
                for number, (offset, length) in enumerate(record.chunks):
                    for start, data in decode_chunk(os.pread(self._disk, length, offset)):
                        linux.write_all(file, data, number * CHUNK + start)
                os.ftruncate(file, record.size)
            finally:
                os.close(file)

    def _set_attributes(self, record: Record, name: str, parent: int) -> None:
        os.chown(name, self._owner.st_uid, self._owner.st_gid, dir_fd=parent, follow_symlinks=False)
        if not stat.S_ISLNK(record.mode):
            os.chmod(name, stat.S_IMODE(record.mode), dir_fd=parent)
        os.utime(name, ns=(record.modified_ns,) * 2, dir_fd=parent, follow_symlinks=False)
