"""/workspace: the kernel's own disk, and the host's access to the files on it."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from warmcell_guest import linux
from warmcell_guest.system import USER
from warmcell_guest.wire import FILE_CHUNK, KIB

PATH = "/workspace"
# The agent answers nothing else while it scans, and the answer has to fit in one message.
_MAX_SCANNED = 10_000
_MAX_LISTING = 256 * KIB


class Workspace:
    """A VM has two writable disks, of which a kernel uses one.

    Mounting takes a fifth of a start under emulation. So the template has the first disk mounted
    already, empty, and a new kernel goes on with its own copy of that. A restarted kernel's disk no
    longer matches the template's memory: it comes second, and is mounted on top.
    """

    def __init__(self, disks: list[str]) -> None:
        self._seen: dict[str, tuple[int, int, int]] = {}
        empty, self._used = sorted(disks, key=_is_unformatted)
        _mount(empty)
        os.rmdir(f"{PATH}/lost+found")

    def mount_used_disk(self) -> None:
        _mount(self._used)

    def changes(self) -> list[str]:
        """The files that were created or changed since the last call."""
        before, self._seen = self._seen, dict(_scan())
        changed, room = [], _MAX_LISTING
        for name, version in sorted(self._seen.items()):
            if before.get(name) != version and (room := room - len(name) - 4) > 0:
                changed.append(name)
        return changed

    def read(self, path: str, offset: int) -> bytes:
        with _opened(path, os.O_RDONLY) as file:
            return os.pread(file, FILE_CHUNK, offset)

    def write(self, path: str, offset: int, data: bytes) -> None:
        with _opened(path, os.O_WRONLY | os.O_CREAT | (0 if offset else os.O_TRUNC)) as file:
            while data:
                written = os.pwrite(file, data, offset)
                data, offset = data[written:], offset + written


def _is_unformatted(device: str) -> bool:
    with open(device, "rb", buffering=0) as disk:
        return not any(disk.read(4096))


def _mount(device: str) -> None:
    # The disk is sparse, so its inode tables already read as zeros.
    flags = linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOATIME
    linux.mount(device, PATH, "ext4", flags, "noinit_itable,discard,no_prefetch_block_bitmaps")


@contextlib.contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    """A plain file in the workspace, opened with no more rights than the user has."""
    with contextlib.ExitStack() as stack:
        linux.access_files_as(USER)
        stack.callback(linux.access_files_as, 0)
        folder = os.open(PATH, os.O_PATH)
        stack.callback(os.close, folder)
        file = linux.open_beneath(folder, path, flags | os.O_NONBLOCK)
        stack.callback(os.close, file)
        if not stat.S_ISREG(os.fstat(file).st_mode):
            raise OSError(errno.EINVAL, "Not a plain file", path)
        yield file


def _scan() -> Iterator[tuple[str, tuple[int, int, int]]]:
    folders, scanned = [PATH], 0
    for folder in folders:
        # The user's code may be removing what we look at.
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if (scanned := scanned + 1) > _MAX_SCANNED:
                    return
                if entry.is_dir(follow_symlinks=False):
                    if entry.name != "__pycache__":
                        folders.append(entry.path)
                elif entry.is_file(follow_symlinks=False):
                    name, info = entry.path[len(PATH) + 1 :], entry.stat(follow_symlinks=False)
                    if name.encode(errors="replace").decode() == name:  # JSON can only name it if it is UTF-8
                        yield name, (info.st_ino, info.st_size, info.st_ctime_ns)
