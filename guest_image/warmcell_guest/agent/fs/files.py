"""The host's access to files in /workspace, with no more rights than the user has, and never beyond it."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from warmcell_guest.agent.fs import entries
from warmcell_guest.agent.fs.safe_open import open_beneath, remove_tree
from warmcell_guest.agent.fs.user_process import UserProcesses
from warmcell_guest.agent.fs.workspace import Workspace
from warmcell_guest.agent.platforms import Platform
from warmcell_guest.agent.system import USER, as_user, closing
from warmcell_guest.shared.calls import PAGE_OF_ENTRIES, FileInfo, start_of
from warmcell_guest.shared.gvisor_abi import HOST_DISK_FULL
from warmcell_guest.shared.paths import PACKAGES
from warmcell_guest.shared.wire import FILE_CHUNK, MIB

_MAX_OPEN = 64
_MAX_LISTINGS = 4  # folders whose sorted names are kept for their next page
_CACHED = 8 * MIB  # of a file in transit. The guest's cache is the host's memory, and goes into snapshots


class FileAccess:
    """The host numbers the files that it opens, so it can always close one, whatever it has heard back."""

    def __init__(self, platform: Platform, workspace: Workspace) -> None:
        self.of_user = UserProcesses(platform.group)  # for absolute paths
        self._platform = platform
        self._workspace = workspace
        self._open: dict[int, int] = {}
        self._listings: dict[str, list[str]] = {}

    def open(self, handle: int, path: str, offset: int = 0) -> int | None:
        """The file's size, or None for a folder, which is not kept open."""
        with self._opened(path, os.O_RDONLY | os.O_NONBLOCK) as file:
            found = os.fstat(file)
            if stat.S_ISDIR(found.st_mode):
                return None
            if not stat.S_ISREG(found.st_mode):
                raise OSError(errno.EINVAL, "Not a plain file")
            self._require_room()
            os.lseek(file, start_of(offset, found.st_size), os.SEEK_SET)
            self._open[handle] = os.dup(file)
            return found.st_size

    def create(self, handle: int) -> None:
        """A file that is out of sight until `publish`, so that an upload which fails leaves nothing."""
        self._require_room()
        file = os.open(self._incoming(handle), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
        self._open[handle] = file
        os.fchown(file, USER, USER)

    def read(self, handle: int) -> bytes:
        file = self._file(handle)
        data = os.read(file, FILE_CHUNK)
        _spare_the_cache(file, len(data))
        return data

    def write(self, handle: int, data: bytes) -> None:
        file, rest = self._file(handle), memoryview(data)
        try:
            while rest:
                rest = rest[os.write(file, rest) :]
        except OSError as error:
            if error.errno == errno.ENOSPC and self._platform.is_host_full(len(rest)):
                raise OSError(errno.ENOSPC, HOST_DISK_FULL) from error
            raise
        _spare_the_cache(file, len(data))

    def publish(self, handle: int, path: str) -> None:
        """Give an upload its name, for good. A kill at any moment leaves the old file or the new."""
        self._platform.prepare_to_publish(file := self._file(handle))
        if (size := os.fstat(file).st_size) > _CACHED:
            os.posix_fadvise(file, 0, size, os.POSIX_FADV_DONTNEED)
        # Closed under its new name, a file that is open for writing would have to be read again.
        readable = os.open(self._incoming(handle), os.O_RDONLY)
        os.close(self._open[handle])
        self._open[handle] = readable
        folder, _, name = path.rpartition("/")
        with (
            closing(os.open(self._workspace.incoming, os.O_PATH)) as incoming,
            self._opened(folder, os.O_PATH, make_folders=True) as parent,
        ):
            os.replace(str(handle), name, src_dir_fd=incoming, dst_dir_fd=parent)
        self._platform.commit()

    def uploaded(self, handle: int) -> BinaryIO:
        """An upload that is for the agent itself to read, and never gets a name."""
        self._file(handle)
        return open(self._incoming(handle), "rb")

    def close(self, handle: int) -> None:
        if handle in self._open:
            os.close(self._open.pop(handle))
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._incoming(handle))

    def close_all(self) -> None:
        for handle in list(self._open):
            self.close(handle)
        for handle in list(self.of_user.by_handle):
            self.of_user.close(handle)

    def stat(self, path: str, *, follow_links: bool) -> FileInfo:
        folder, _, name = path.rpartition("/")
        is_followed = follow_links or not name
        with self._opened(path if is_followed else folder, os.O_PATH) as opened:
            found = os.fstat(opened) if is_followed else os.lstat(name, dir_fd=opened)
        if stat.S_ISCHR(found.st_mode):  # an overlay's mark for a shared file that was removed
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        return entries.describe(name, found)

    def make_folder(self, path: str) -> None:
        with self._opened(path, os.O_PATH, make_folders=True) as made:
            if not stat.S_ISDIR(os.fstat(made).st_mode):
                raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))

    def entries(self, path: str, after: str) -> list[FileInfo]:
        """The next page of a folder, in order of name. Its names are read and sorted for the first only."""
        names = self._listings.pop(path, None)
        with self._opened(path, os.O_RDONLY | os.O_DIRECTORY) as folder:
            if names is None or not after:
                names = [name for name in entries.names_in(folder) if name != PACKAGES]
            page = entries.page(folder, names, after)
        if page and len(names) > PAGE_OF_ENTRIES:  # the host asks until a page is empty
            self._listings[path] = names
            if len(self._listings) > _MAX_LISTINGS:
                del self._listings[next(iter(self._listings))]
        return page

    def remove(self, path: str) -> None:
        """A folder goes with all that is in it. A link goes, and what it points to stays."""
        folder, _, name = path.rpartition("/")
        with self._opened(folder, os.O_PATH) as parent:
            remove_tree(parent, name)

    def touch(self, folder: str) -> None:
        with self._opened(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
            os.utime(descriptor)

    @contextlib.contextmanager
    def _opened(self, path: str, flags: int, *, make_folders: bool = False) -> Iterator[int]:
        """Until the block ends, we have only the user's rights to files."""
        with (
            closing(os.open(self._workspace.own, os.O_PATH)) as root,
            as_user(),
            closing(open_beneath(root, path, flags, make_folders=make_folders)) as file,
        ):
            yield file

    def _incoming(self, handle: int) -> str:
        return f"{self._workspace.incoming}/{handle:d}"

    def _require_room(self) -> None:
        if len(self._open) >= _MAX_OPEN:
            raise OSError(errno.EMFILE, f"{_MAX_OPEN} files are already in transit")

    def _file(self, handle: int) -> int:
        if handle not in self._open:
            raise OSError(errno.ESTALE, "The kernel was restarted or rolled back meanwhile")
        return self._open[handle]


def _spare_the_cache(file: int, just_moved: int) -> None:
    position = os.lseek(file, 0, os.SEEK_CUR)
    if position // _CACHED > (position - just_moved) // _CACHED:
        # It drops what has been written back, and starts on the rest, which the next time drops.
        os.posix_fadvise(file, 0, position, os.POSIX_FADV_DONTNEED)
