"""A writable folder over a read-only one, by path, as Linux's overlay file system has it.

A file is copied up when it is first written. A name that is removed leaves a mark above, to hide it below.
"""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterator

from warmcell_guest.shared.wire import MIB

_MARK = stat.S_IFCHR  # with the device number 0
_COPY = "copy"


class Overlay:
    """Paths are relative, with no `..`, and go through no link."""

    def __init__(self, upper: int, lower: int, scratch: int) -> None:
        """Each is a folder's descriptor. `scratch` is on the upper layer's file system."""
        self.upper, self._lower, self._scratch = upper, lower, scratch

    def find(self, path: str) -> tuple[int, os.stat_result]:
        """The layer that has it, and what is there."""
        try:
            found = os.lstat(path, dir_fd=self.upper)
        except FileNotFoundError:
            try:
                return self._lower, os.lstat(path, dir_fd=self._lower)
            except NotADirectoryError:  # the upper layer has a folder in the place of that file
                raise _error(errno.ENOENT) from None
        if stat.S_ISCHR(found.st_mode):
            raise _error(errno.ENOENT)
        return self.upper, found

    def entries(self, folder: str) -> dict[str, int]:
        """Each name, and its kind as `stat.S_IFMT` has it."""
        kinds = _scan(self._lower, folder) | _scan(self.upper, folder)
        return {name: kind for name, kind in kinds.items() if kind != _MARK}

    def open(self, path: str, flags: int) -> int:
        if flags & (os.O_WRONLY | os.O_RDWR):
            self.copy_up(path, content=not flags & os.O_TRUNC)
        return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self.find(path)[0])

    def copy_up(self, path: str, *, content: bool = True) -> None:
        layer, found = self.find(path)
        if layer == self.upper:
            return
        self.copy_up(_parent(path))
        if stat.S_ISDIR(found.st_mode):
            os.mkdir(path, 0o755, dir_fd=self.upper)
            return
        if stat.S_ISLNK(found.st_mode):
            os.symlink(os.readlink(path, dir_fd=self._lower), path, dir_fd=self.upper)
            return
        # Made aside, or half of it could be taken for the user's edit, and be written back over the whole.
        copy = os.open(_COPY, os.O_WRONLY | os.O_CREAT, stat.S_IMODE(found.st_mode), dir_fd=self._scratch)
        try:
            with open(copy, "wb") as new:
                if content:
                    with open(os.open(path, os.O_RDONLY, dir_fd=self._lower), "rb") as old:
                        shutil.copyfileobj(old, new, MIB)
            os.utime(_COPY, ns=(found.st_mtime_ns,) * 2, dir_fd=self._scratch)
            os.rename(_COPY, path, src_dir_fd=self._scratch, dst_dir_fd=self.upper)
        except OSError:
            os.unlink(_COPY, dir_fd=self._scratch)
            raise

    @contextlib.contextmanager
    def making(self, path: str, *, replace: bool = False) -> Iterator[None]:
        """Around the making of `path` in the upper layer. A new folder shows nothing of an old one."""
        if not replace and self._kind(path):
            raise _error(errno.EEXIST)
        self.copy_up(_parent(path))
        was_hidden = self._unmark(path)
        try:
            yield
        except OSError:
            if was_hidden:
                self._mark(path)
            raise
        if was_hidden and self._kind(path) == stat.S_IFDIR:
            self._hide_all_below(path)

    def remove(self, path: str) -> None:
        layer, found = self.find(path)
        if stat.S_ISDIR(found.st_mode) and self.entries(path):
            raise _error(errno.ENOTEMPTY)
        if layer == self.upper and stat.S_ISDIR(found.st_mode):
            shutil.rmtree(path, dir_fd=self.upper)  # it holds only marks
        elif layer == self.upper:
            os.unlink(path, dir_fd=self.upper)
        self._hide_below(path)

    def rename(self, old: str, new: str) -> None:
        is_folder, replaced = stat.S_ISDIR(self.find(old)[1].st_mode), self._kind(new)
        if replaced and is_folder != stat.S_ISDIR(replaced):
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR)
        if is_folder and self._is_below(old):
            raise _error(errno.EXDEV)  # on which `mv` and `shutil.move` copy it instead
        if is_folder and replaced:
            self.remove(new)
        self.copy_up(old)
        with self.making(new, replace=True):
            os.rename(old, new, src_dir_fd=self.upper, dst_dir_fd=self.upper)
        self._hide_below(old)

    def _kind(self, path: str) -> int | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return stat.S_IFMT(self.find(path)[1].st_mode)
        return None

    def _is_below(self, path: str) -> bool:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return bool(os.lstat(path, dir_fd=self._lower))
        return False

    def _hide_below(self, path: str) -> None:
        if self._is_below(path):
            self.copy_up(_parent(path))
            self._mark(path)

    def _hide_all_below(self, folder: str) -> None:
        above = _scan(self.upper, folder)
        for name in _scan(self._lower, folder):
            if name not in above:
                self._mark(f"{folder}/{name}")
            elif above[name] == stat.S_IFDIR:
                self._hide_all_below(f"{folder}/{name}")

    def _mark(self, path: str) -> None:
        os.mknod(path, _MARK, dir_fd=self.upper)

    def _unmark(self, path: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISCHR(os.lstat(path, dir_fd=self.upper).st_mode):
                os.unlink(path, dir_fd=self.upper)
                return True
        return False


def _parent(path: str) -> str:
    return os.path.dirname(path) or "."


def _scan(layer: int, folder: str) -> dict[str, int]:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY, dir_fd=layer)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    try:
        with os.scandir(descriptor) as entries:
            return {entry.name: _kind_of(entry) for entry in entries}
    finally:
        os.close(descriptor)


def _kind_of(entry: os.DirEntry[str]) -> int:
    """Without a `stat` where that can be avoided, since one below is a question to the host."""
    if entry.is_dir(follow_symlinks=False):
        return stat.S_IFDIR
    if entry.is_file(follow_symlinks=False):
        return stat.S_IFREG
    return stat.S_IFMT(entry.stat(follow_symlinks=False).st_mode)


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
