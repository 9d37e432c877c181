"""/workspace: the kernel's own disk, and what has changed on it."""

import contextlib
import os
from collections.abc import Iterator

from warmcell_guest import linux
from warmcell_guest.wire import KIB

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


def _is_unformatted(device: str) -> bool:
    with open(device, "rb", buffering=0) as disk:
        return not any(disk.read(4096))


def _mount(device: str) -> None:
    # The disk is sparse, so its inode tables already read as zeros.
    flags = linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOATIME
    linux.mount(device, PATH, "ext4", flags, "noinit_itable,discard,no_prefetch_block_bitmaps")


def is_utf8(name: str) -> bool:
    """JSON can name no other file."""
    return name.encode(errors="replace").decode() == name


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
                    if is_utf8(name):
                        yield name, (info.st_ino, info.st_size, info.st_ctime_ns)
