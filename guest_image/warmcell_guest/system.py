"""The guest's operating system: mounts at boot, and the half of a clone's identity that needs root."""

import socket
import time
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
}
# The image's /etc links to the first three.
_HOSTNAME, _HOSTS, _MACHINE_ID, _BOOT_ID = (
    Path("/run", name) for name in ("hostname", "hosts", "machine-id", "boot_id")
)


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
    set_names(hostname="template", machine_id="uninitialized", boot_id="uninitialized")
    # The kernel draws its boot id once and keeps it, so a file of ours stands in front.
    linux.mount(str(_BOOT_ID), "/proc/sys/kernel/random/boot_id", flags=MS_BIND)


def set_names(*, hostname: str, machine_id: str, boot_id: str) -> None:
    socket.sethostname(hostname)
    _HOSTNAME.write_bytes(f"{hostname}\n".encode())
    _HOSTS.write_bytes(f"127.0.0.1 localhost {hostname}\n::1 localhost\n".encode())
    _MACHINE_ID.write_bytes(f"{machine_id}\n".encode())
    _BOOT_ID.write_bytes(f"{boot_id}\n".encode())


def set_clock(now_ns: int) -> None:
    time.clock_settime_ns(time.CLOCK_REALTIME, now_ns)
