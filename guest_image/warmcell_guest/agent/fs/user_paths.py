"""What the host can do at any path. This runs only in a process of the user's: see `user_process`.

So Linux itself decides what is allowed. Only plain files and folders are ever opened.
"""

import contextlib
import errno
import io
import os
import shutil
import stat
from collections.abc import Iterator
from typing import BinaryIO

from warmcell_guest.agent.fs import entries
from warmcell_guest.agent.fs.safe_open import open_beneath, remove_tree
from warmcell_guest.agent.system import TEMPORARY_FOLDERS, closing
from warmcell_guest.shared.calls import FileInfo, start_of
from warmcell_guest.shared.paths import DRAFT, HOME, is_home_kept, spelled
from warmcell_guest.shared.wire import FILE_CHUNK, KIB, MIB

_DOUBTFUL_SIZE = 4 * KIB  # a file in /proc claims to be empty, and one in /sys to have this much
_MAX_GENERATED = 16 * MIB


class UserPaths:
    """One operation, or the steps of one download or upload.

    A method that changes something says whether it did so on the kernel's disk.
    """

    _file: BinaryIO
    _target: str

    def __init__(self) -> None:
        self._held = contextlib.ExitStack()
        self._draft: str | None = None

    def clean_up(self) -> None:
        """Remove what is not finished, and close all that is open. Idempotent."""
        with contextlib.suppress(OSError), self._held:
            if self._draft:
                _remove(self._draft)

    def stat(self, path: str, follow_links: bool) -> FileInfo:
        found = os.stat(_resolved(path, follow=follow_links), follow_symlinks=follow_links)
        info = entries.describe(os.path.basename(path), found)
        if info["type"] == "link":
            info["target"] = spelled(os.path.realpath(path))
        return info

    def page(self, path: str, after: str) -> list[FileInfo]:
        with closing(os.open(_resolved(path), os.O_RDONLY | os.O_DIRECTORY)) as folder:
            return entries.page(folder, entries.names_in(folder), after)

    def open(self, path: str, offset: int) -> int | None:
        path = _resolved(path)
        if os.path.isdir(path):
            return None
        self._file = self._held.enter_context(_reading(path))
        size = os.fstat(self._file.fileno()).st_size
        if size <= _DOUBTFUL_SIZE:
            content = self._file.read(_MAX_GENERATED + 1) or b""
            if len(content) > _MAX_GENERATED:
                raise OSError(errno.EFBIG, "It has no known size; read it in a cell")
            self._file, size = io.BytesIO(content), len(content)
        self._file.seek(start_of(offset, size))
        return size

    def read(self) -> bytes:
        return self._file.read(FILE_CHUNK)

    def create(self, path: str) -> None:
        """As for a cell, a link is written through, and a file keeps its mode and must be writable."""
        self._target, mode = _resolved(path), None
        with contextlib.suppress(FileNotFoundError):
            mode = os.stat(self._target).st_mode
            _require_plain(mode)
            _require_writable(self._target)
        self._file = self._held.enter_context(open(self._begin_draft(self._target), "xb"))  # noqa: SIM115
        if mode is not None:
            os.fchmod(self._file.fileno(), mode & 0o777)

    def write(self, data: bytes) -> None:
        self._file.write(data)

    def publish(self) -> bool:
        with self._file as file:
            file.flush()
            os.fsync(file.fileno())
        return self._publish_draft(self._target)

    def make_folder(self, path: str) -> bool:
        path = _resolved(path)
        os.makedirs(path, exist_ok=True)
        return _is_on_disk(path)

    def remove(self, path: str) -> bool:
        path = _resolved(path, follow=False)
        _require_removable(path)
        _remove(path)
        return _is_on_disk(os.path.dirname(path))

    def move(self, source: str, target: str, workspace: str) -> bool:
        """A relative path is from `workspace`, and cannot leave it."""
        source = self._located(workspace, source, make_folders=False)
        _require_removable(source)
        target = self._located(workspace, target, make_folders=True)
        _make_parents(target)
        try:
            os.rename(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _copy(source, self._begin_draft(target))
            self._publish_draft(target)
            _remove(source)
        return _is_on_disk(os.path.dirname(source)) or _is_on_disk(os.path.dirname(target))

    def _located(self, workspace: str, path: str, *, make_folders: bool) -> str:
        if path.startswith("/"):
            return _resolved(path, follow=False)
        folder, name = os.path.split(path)
        with closing(os.open(workspace, os.O_PATH)) as root:
            parent = open_beneath(root, folder, os.O_PATH, make_folders=make_folders)
        self._held.callback(os.close, parent)
        return f"/proc/self/fd/{parent}/{name}"

    def _begin_draft(self, target: str) -> str:
        _make_parents(target)
        self._draft = os.path.join(os.path.dirname(target), DRAFT + os.urandom(6).hex())
        return self._draft

    def _publish_draft(self, target: str) -> bool:
        assert self._draft
        os.replace(self._draft, target)
        self._draft = None
        return _is_on_disk(os.path.dirname(target))


def _resolved(path: str, *, follow: bool = True) -> str:
    """With its links followed by their text: all of them, or all but the last.

    gVisor would let any process through /proc/1/fd, to a folder that the user cannot reach by its name.
    """
    folder, name = os.path.split(path)
    path = os.path.realpath(path) if follow else os.path.join(os.path.realpath(folder), name)
    if path.startswith("/proc/1/"):
        raise _error(errno.EACCES)
    return path


@contextlib.contextmanager
def _reading(path: str) -> Iterator[BinaryIO]:
    _require_plain(os.stat(path).st_mode)  # merely opening a pipe or a device has effects
    with closing(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)) as file:
        _require_plain(os.fstat(file).st_mode)
        # This process was forked from the agent, and any process may look into itself.
        if os.readlink(f"/proc/self/fd/{file}").startswith(f"/proc/{os.getpid()}/"):
            raise _error(errno.EACCES)
        with open(file, "rb", closefd=False) as reader:
            yield reader


def _make_parents(path: str) -> None:
    with contextlib.suppress(FileExistsError):  # the next step will find that it is no folder
        os.makedirs(os.path.dirname(path), exist_ok=True)


def _copy(source: str, target: str) -> None:
    """Links are copied as links. The first failure ends it, which `shutil.copytree` would not have."""
    mode = os.lstat(source).st_mode
    if stat.S_ISLNK(mode):
        os.symlink(os.readlink(source), target)
        return
    if stat.S_ISDIR(mode):
        os.mkdir(target)
        for name in os.listdir(source):
            _copy(f"{source}/{name}", f"{target}/{name}")
    else:
        with _reading(source) as old, open(target, "xb") as new:
            shutil.copyfileobj(old, new, FILE_CHUNK)
            new.flush()
            os.fsync(new.fileno())
    shutil.copystat(source, target)


def _remove(path: str) -> None:
    folder, name = os.path.split(path)
    with closing(os.open(folder, os.O_PATH)) as parent:
        remove_tree(parent, name)


def _require_plain(mode: int) -> None:
    if stat.S_ISDIR(mode):
        raise _error(errno.EISDIR)
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a plain file")


def _require_writable(path: str) -> None:
    if not os.access(path, os.W_OK):
        raise _error(errno.EROFS if os.statvfs(path).f_flag & os.ST_RDONLY else errno.EACCES)


def _require_removable(path: str) -> None:
    """Or a folder such as /tmp would be emptied before it was found that it has to stay."""
    folder, name = os.path.split(path)
    if name == "..":
        raise OSError(errno.EINVAL, "A path that ends in '..' cannot be moved or removed")
    found = os.lstat(path)
    _require_writable(folder)
    if stat.S_ISDIR(found.st_mode) and found.st_dev != os.stat(folder).st_dev:
        raise OSError(errno.EBUSY, "It is a mount point")


def _is_on_disk(folder: str) -> bool:
    in_memory = TEMPORARY_FOLDERS.keys() - ({HOME} if is_home_kept() else set())
    with contextlib.suppress(OSError):  # the way to it may be what was moved
        return os.stat(folder).st_dev not in {os.stat(other).st_dev for other in in_memory}
    return True


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
