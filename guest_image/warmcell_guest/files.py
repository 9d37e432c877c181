"""The host's access to files in /workspace, with no more rights than the user has, and never beyond it."""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterator

from warmcell_guest import linux
from warmcell_guest.beneath import open_beneath
from warmcell_guest.changes import is_utf8
from warmcell_guest.system import USER
from warmcell_guest.wire import FILE_CHUNK, MIB
from warmcell_guest.workspace import Workspace

_MAX_OPEN = 64
_PAGE_OF_ENTRIES = 1000
_CACHED = 8 * MIB  # of a file in transit. The guest's cache is the host's memory, and goes into snapshots


class Files:
    """The host numbers the files that it opens, so it can always close one, whatever it has heard back."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._open: dict[int, int] = {}

    def open(self, handle: int, path: str) -> int | None:
        """The file's size, or None for a folder, which is not kept open."""
        with self._opened(path, os.O_RDONLY | os.O_NONBLOCK) as file:
            found = os.fstat(file)
            if stat.S_ISDIR(found.st_mode):
                return None
            if not stat.S_ISREG(found.st_mode):
                raise OSError(errno.EINVAL, "Not a plain file")
            self._require_room()
            self._open[handle] = os.dup(file)
            return found.st_size

    def create(self, handle: int) -> None:
        """A file that is out of sight until `publish`, so that an upload which fails leaves nothing."""
        self._require_room()
        file = os.open(self._incoming(handle), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
        self._open[handle] = file
        os.fchown(file, USER, USER)

    def read(self, handle: int) -> bytes:
        data = os.read(file := self._file(handle), FILE_CHUNK)
        _spare_the_cache(file, len(data))
        return data

    def write(self, handle: int, data: bytes) -> None:
        file, rest = self._file(handle), memoryview(data)
        while rest:
            rest = rest[os.write(file, rest) :]
        _spare_the_cache(file, len(data))

    def publish(self, handle: int, path: str) -> None:
        self._file(handle)
        *folders, name = path.split("/")
        for depth, folder in enumerate(folders):
            with (
                self._opened("/".join(folders[:depth]), os.O_PATH) as parent,
                contextlib.suppress(FileExistsError),
            ):
                os.mkdir(folder, dir_fd=parent)
        with (
            _closing(os.open(self._workspace.incoming, os.O_PATH)) as incoming,
            self._opened("/".join(folders), os.O_PATH) as parent,
        ):
            os.replace(str(handle), name, src_dir_fd=incoming, dst_dir_fd=parent)

    def close(self, handle: int) -> None:
        if handle in self._open:
            os.close(self._open.pop(handle))
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._incoming(handle))

    def close_all(self) -> None:
        for handle in list(self._open):
            self.close(handle)

    def entries(self, path: str, after: str) -> list[dict[str, object]]:
        """The next page of a folder, in order of name."""
        page: list[dict[str, object]] = []
        with self._opened(path, os.O_RDONLY | os.O_DIRECTORY) as folder:
            for name in sorted(name for name in os.listdir(folder) if name > after and is_utf8(name)):
                with contextlib.suppress(FileNotFoundError):
                    found = os.stat(name, dir_fd=folder, follow_symlinks=False)
                    kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
                    kind = kinds.get(stat.S_IFMT(found.st_mode), "other")
                    page.append(
                        {"name": name, "type": kind, "size": found.st_size, "modified": found.st_mtime}
                    )
                if len(page) == _PAGE_OF_ENTRIES:
                    break
        return page

    def remove(self, path: str) -> None:
        """A folder goes with all that is in it. A link goes, and what it points to stays."""
        folder, _, name = path.rpartition("/")
        with self._opened(folder, os.O_PATH) as parent:
            try:
                os.unlink(name, dir_fd=parent)
            except IsADirectoryError:
                shutil.rmtree(name, dir_fd=parent)

    def touch(self, folder: str) -> None:
        with self._opened(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
            os.utime(descriptor)

    @contextlib.contextmanager
    def _opened(self, path: str, flags: int) -> Iterator[int]:
        """Until the block ends, we have only the user's rights to files."""
        with _closing(os.open(self._workspace.own, os.O_PATH)) as root:
            linux.act_as(USER)
            try:
                with _closing(open_beneath(root, path, flags)) as file:
                    yield file
            finally:
                linux.act_as(0)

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
        linux.write_back(file)
        os.posix_fadvise(file, 0, position, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)
