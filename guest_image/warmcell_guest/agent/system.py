"""What every guest has: a user, temporary folders, and the half of a clone's names that needs root."""

import contextlib
import mmap
import os
import socket
import sys
import uuid
from collections.abc import Iterator

from warmcell_guest.agent import linux
from warmcell_guest.agent.linux import MS_BIND, MS_NODEV, MS_NOSUID
from warmcell_guest.shared.paths import HOME

USER = 1000
USER_BASE = f"{HOME}/.local"
SITE_PACKAGES = f"lib/python3.{sys.version_info.minor}/site-packages"  # from there
TEMPORARY_FOLDERS = {  # with who owns each
    **dict.fromkeys(("/tmp", "/var/tmp", "/dev/shm"), "mode=1777"),
    HOME: f"mode=700,uid={USER},gid={USER}",
}


@contextlib.contextmanager
def as_user() -> Iterator[None]:
    """Until the block ends, this thread has only the user's rights to files."""
    linux.act_as(USER)
    try:
        yield
    finally:
        linux.act_as(0)


@contextlib.contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def mount_temporary_folders() -> None:
    quarter = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    for folder, owner in TEMPORARY_FOLDERS.items():
        linux.mount("tmpfs", folder, "tmpfs", MS_NOSUID | MS_NODEV, f"{owner},size={quarter}")


class Identity:
    """What names this machine. The files are mapped now, so renaming a clone runs no file system code."""

    def __init__(self) -> None:
        placeholders = _identity_files("warmcell-" + "0" * 12, "0" * 32, str(uuid.UUID(int=0)))
        self._files: dict[str, mmap.mmap] = {}
        for path, content in placeholders.items():
            with open(path, "w+b", buffering=0) as file:
                file.write(content)
                self._files[path] = mmap.mmap(file.fileno(), 0)
        # The kernel draws its boot id once and keeps it, so a file of ours stands in front.
        linux.mount("/run/boot_id", "/proc/sys/kernel/random/boot_id", flags=MS_BIND)

    def renew(self, *, hostname: str, machine_id: str, boot_id: str) -> None:
        """Each name has the length of its placeholder."""
        socket.sethostname(hostname)
        for path, content in _identity_files(hostname, machine_id, boot_id).items():
            self._files[path][:] = content


def _identity_files(hostname: str, machine_id: str, boot_id: str) -> dict[str, bytes]:
    """The image's /etc links to the first three."""
    return {
        "/run/hostname": f"{hostname}\n".encode(),
        "/run/hosts": f"127.0.0.1 localhost {hostname}\n::1 localhost\n".encode(),
        "/run/machine-id": f"{machine_id}\n".encode(),
        "/run/boot_id": f"{boot_id}\n".encode(),
    }
