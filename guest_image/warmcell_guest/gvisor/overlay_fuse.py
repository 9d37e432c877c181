"""Serves Overlay through FUSE, with the user's rights. gVisor's own overlay cannot lie over a FUSE mount."""

import contextlib
import errno
import fcntl
import os
import stat
import struct
from collections.abc import Callable
from pathlib import Path

from warmcell_guest.agent import linux
from warmcell_guest.agent.system import USER
from warmcell_guest.agent.worker import attempt
from warmcell_guest.gvisor.overlay import Overlay
from warmcell_guest.shared import fuse
from warmcell_guest.shared.fuse import Op

_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_TRUNC
_CHANGE = struct.Struct("<I4xQQ8xQQ8xII4xI")  # what changes; handle; size; two times' seconds, and ns; mode
_WRITE = struct.Struct("<QQI12xI")  # handle; offset; size; the file's flags
_MODE, _SIZE, _MODIFIED, _HANDLE, _NOW = 1, 1 << 3, 1 << 5, 1 << 6, 3 << 7
_KINDS = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


class OverlayServer:
    """Serves an Overlay over FUSE.

    Each `on_` method takes a request's node and body, and returns its answer's body.
    """

    def __init__(self, layers: Overlay, path: Path) -> None:
        self._overlay = layers
        self._device = linux.mount_fuse(str(path), 0)
        self._paths: dict[int, str | None] = {fuse.ROOT: "."}  # None once it has been removed
        self._nodes = {".": fuse.ROOT}
        self._children: dict[str, set[str]] = {}  # the paths in `_nodes`, by their folder's
        self._open: dict[int, int] = {}  # each descriptor's node
        self._listings: dict[int, bytes] = {}
        self._last_number = fuse.ROOT

    def serve(self) -> None:
        linux.act_as(USER)
        while True:
            attempt(self._serve_one)

    def inodes_being_written(self) -> set[int]:
        """For any thread."""
        inodes = set()
        for file in list(self._open):
            with contextlib.suppress(OSError):  # it has been closed meanwhile
                if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
                    inodes.add(os.fstat(file).st_ino)
        return inodes

    def _serve_one(self) -> None:
        request = os.read(self._device, fuse.MAX_WRITE + 4096)
        _, operation, number, node = fuse.REQUEST.unpack_from(request)
        if operation in (Op.FORGET, Op.BATCH_FORGET, Op.INTERRUPT):
            return
        try:
            handler: Callable[[int, bytes], bytes | None] = getattr(self, f"on_{Op(operation).name.lower()}")
            answer = fuse.answer(number, handler(node, request[fuse.REQUEST.size :]) or b"")
        except OSError as error:
            answer = fuse.answer(number, error=error.errno or errno.EIO)
        except Exception:  # an operation that we do not know, or nonsense in one that we do
            answer = fuse.answer(number, error=errno.EOPNOTSUPP)
        with contextlib.suppress(OSError):  # its process has gone
            os.write(self._device, answer)

    def on_init(self, node: int, body: bytes) -> bytes:
        return fuse.INIT

    def on_access(self, node: int, body: bytes) -> None:
        """The layers check each real use."""

    on_flush = on_fsync = on_access

    def on_statfs(self, node: int, body: bytes) -> bytes:
        return fuse.space(os.statvfs(self._overlay.upper))

    def on_lookup(self, node: int, body: bytes) -> bytes:
        return self._entry(self._child(node, body))

    def on_getattr(self, node: int, body: bytes) -> bytes:
        found = self._overlay.find(path)[1] if (path := self._paths[node]) else os.fstat(self._held(node))
        return fuse.described(fuse.attributes_of(node, USER, found), 0)

    def on_setattr(self, node: int, body: bytes) -> bytes:
        changes, handle, size, accessed, modified, accessed_ns, modified_ns, mode = _CHANGE.unpack_from(body)
        if path := self._paths[node]:
            self._overlay.copy_up(path, content=bool(size or not changes & _SIZE))
        upper, is_link = self._overlay.upper, path and stat.S_ISLNK(self._overlay.find(path)[1].st_mode)
        if changes & _SIZE and changes & _HANDLE and handle in self._open:
            os.ftruncate(handle, size)
        elif changes & _SIZE:
            with open(
                self._overlay.open(path, os.O_WRONLY) if path else os.dup(self._held(node)), "wb"
            ) as file:
                file.truncate(size)
        if path and changes & _MODE and not is_link:
            os.chmod(path, stat.S_IMODE(mode), dir_fd=upper)
        if path and changes & _NOW:
            os.utime(path, dir_fd=upper, follow_symlinks=False)
        elif path and changes & _MODIFIED:
            times = accessed * 10**9 + accessed_ns, modified * 10**9 + modified_ns
            os.utime(path, ns=times, dir_fd=upper, follow_symlinks=False)
        return self.on_getattr(node, body)

    def on_readlink(self, node: int, body: bytes) -> bytes:
        path = self._path(node)
        return os.fsencode(os.readlink(path, dir_fd=self._overlay.find(path)[0]))

    def on_symlink(self, node: int, body: bytes) -> bytes:
        path = self._child(node, body)
        with self._overlay.making(path):
            os.symlink(body.split(b"\0")[1], os.fsencode(path), dir_fd=self._overlay.upper)
        return self._entry(path)

    def on_mkdir(self, node: int, body: bytes) -> bytes:
        mode, mask = struct.unpack_from("<II", body)
        path = self._child(node, body[8:])
        with self._overlay.making(path):
            os.mkdir(path, stat.S_IMODE(mode & ~mask), dir_fd=self._overlay.upper)
        return self._entry(path)

    def on_link(self, node: int, body: bytes) -> bytes:
        old = self._path(int.from_bytes(body[:8], "little"))
        self._overlay.copy_up(old)
        upper = self._overlay.upper
        path = self._child(node, body[8:])
        with self._overlay.making(path):
            os.link(old, path, src_dir_fd=upper, dst_dir_fd=upper, follow_symlinks=False)
        return self._entry(path)

    def on_create(self, node: int, body: bytes) -> bytes:
        flags, mode, mask = struct.unpack_from("<III", body)
        path = self._child(node, body[16:])
        with self._overlay.making(path):
            flags = flags & _KEPT_FLAGS | os.O_CREAT | os.O_EXCL
            file = os.open(path, flags, stat.S_IMODE(mode & ~mask), dir_fd=self._overlay.upper)
        entry = self._entry(path)
        self._open[file] = self._nodes[path]
        return entry + fuse.opened(file)

    def on_unlink(self, node: int, body: bytes) -> None:
        path = self._child(node, body)
        self._overlay.remove(path)
        self._forget(path)

    on_rmdir = on_unlink

    def on_rename(self, node: int, body: bytes) -> None:
        old = self._child(node, body[8:])
        new = self._child(int.from_bytes(body[:8], "little"), body[8:].partition(b"\0")[2])
        if old != new:
            self._overlay.rename(old, new)
            self._forget(new)
            moving = [old] if old in self._nodes else []
            for path in moving:
                moving += self._children.get(path, ())
            for path in moving:
                moved_node = self._nodes[path]
                self._forget(path)
                self._remember(new + path[len(old) :], moved_node)

    def on_open(self, node: int, body: bytes) -> bytes:
        file = self._overlay.open(self._path(node), int.from_bytes(body[:4], "little") & _KEPT_FLAGS)
        self._open[file] = node
        return fuse.opened(file)

    def on_read(self, node: int, body: bytes) -> bytes:
        file, offset, size = fuse.READ.unpack_from(body)
        return os.pread(file, size, offset)

    def on_write(self, node: int, body: bytes) -> bytes:
        file, offset, size, flags = _WRITE.unpack_from(body)
        if flags & os.O_APPEND:  # gVisor's idea of the end may be old, and CREATE was not told of the flag
            offset = os.fstat(file).st_size
        return struct.pack("<I4x", os.pwrite(file, body[len(body) - size :], offset))

    def on_release(self, node: int, body: bytes) -> None:
        file = int.from_bytes(body[:8], "little")
        del self._open[file]
        os.close(file)

    def on_opendir(self, node: int, body: bytes) -> bytes:
        entries = self._overlay.entries(self._path(node)).items()
        handle = self._number()
        self._listings[handle] = fuse.listing((os.fsencode(name), kind) for name, kind in entries)
        return fuse.opened(handle)

    def on_readdir(self, node: int, body: bytes) -> bytes:
        handle, offset, size = fuse.READ.unpack_from(body)
        return fuse.page_of(self._listings[handle], offset, size)

    def on_releasedir(self, node: int, body: bytes) -> None:
        del self._listings[int.from_bytes(body[:8], "little")]

    def _path(self, node: int) -> str:
        path = self._paths[node]
        if not path:
            raise FileNotFoundError(errno.ENOENT, "It has been removed")
        return path

    def _child(self, node: int, name: bytes) -> str:
        return os.path.normpath(os.path.join(self._path(node), os.fsdecode(name.partition(b"\0")[0])))

    def _held(self, node: int) -> int:
        """A descriptor of a file that has been removed, but is still open."""
        return next(file for file, its in self._open.items() if its == node)

    def _entry(self, path: str) -> bytes:
        _, found = self._overlay.find(path)
        if stat.S_IFMT(found.st_mode) not in _KINDS:
            raise OSError(errno.EOPNOTSUPP, "gVisor's FUSE has no pipes, sockets or devices")
        if path not in self._nodes:
            self._remember(path, self._number())
        return fuse.found(self._nodes[path], fuse.attributes_of(self._nodes[path], USER, found), 0)

    def _remember(self, path: str, node: int) -> None:
        self._nodes[path], self._paths[node] = node, path
        self._children.setdefault(os.path.dirname(path), set()).add(path)

    def _forget(self, path: str) -> None:
        if path in self._nodes:
            self._paths[self._nodes.pop(path)] = None
            siblings = self._children[os.path.dirname(path)]
            siblings.remove(path)
            if not siblings:
                del self._children[os.path.dirname(path)]

    def _number(self) -> int:
        self._last_number += 1
        return self._last_number
