"""The guest's operating system: mounts at boot, and the half of a clone's identity that needs root."""

import mmap
import os
import socket
import time
import uuid
from pathlib import Path

from warmcell_guest import linux
from warmcell_guest.linux import MS_BIND, MS_NODEV, MS_NOEXEC, MS_NOSUID

USER = 1000
HOME = "/home/user"

_SYSCTLS = {
    "kernel/modules_disabled": 1,
    "kernel/dmesg_restrict": 1,
    "kernel/kptr_restrict": 2,
    "kernel/printk": 3,  # a fork bomb or an OOM report must not crawl through the serial console
    "vm/stat_interval": 60,
    # What is written reaches the disk within seconds, and so survives a VMM that is killed.
    "vm/dirty_expire_centisecs": 100,
    "vm/dirty_writeback_centisecs": 100,
}


def boot() -> None:
    inert = MS_NOSUID | MS_NODEV | MS_NOEXEC
    linux.mount("proc", "/proc", "proc", inert)
    linux.mount("cgroup", "/sys/fs/cgroup", "cgroup2", inert)
    Path("/dev/pts").mkdir()
    Path("/dev/shm").mkdir()
    linux.mount("devpts", "/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, "ptmxmode=666")
    for folder in ("/tmp", "/var/tmp", "/dev/shm"):
        linux.mount("tmpfs", folder, "tmpfs", MS_NOSUID | MS_NODEV, "mode=1777,size=25%")
    linux.mount("tmpfs", HOME, "tmpfs", MS_NOSUID | MS_NODEV, f"mode=700,uid={USER},gid={USER},size=25%")
    for name, target in {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}.items():
        Path("/dev", name).symlink_to("/proc/self/fd" + target)
    for name, value in _SYSCTLS.items():
        Path("/proc/sys", name).write_text(str(value))
    linux.bring_up_loopback()


class Identity:
    """What names this machine. The files are mapped now, so renaming a clone runs no file system code."""

    def __init__(self) -> None:
        self._urandom = os.open("/dev/urandom", os.O_WRONLY)
        placeholders = _identity_files("warmcell-" + "0" * 12, "0" * 32, str(uuid.UUID(int=0)))
        self._files: dict[str, mmap.mmap] = {}
        for path, content in placeholders.items():
            with open(path, "w+b", buffering=0) as file:
                file.write(content)
                self._files[path] = mmap.mmap(file.fileno(), 0)
        # The kernel draws its boot id once and keeps it, so a file of ours stands in front.
        linux.mount("/run/boot_id", "/proc/sys/kernel/random/boot_id", flags=MS_BIND)

    def renew(self, entropy: bytes, *, hostname: str, machine_id: str, boot_id: str) -> None:
        """Each name has the length of its placeholder."""
        linux.reseed(self._urandom, entropy)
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


def set_clock(now_ns: int) -> None:
    time.clock_settime_ns(time.CLOCK_REALTIME, now_ns)
