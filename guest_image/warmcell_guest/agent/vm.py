"""The agent's platform in a VM."""

import fcntl
import os
import time
from pathlib import Path

from warmcell_guest.agent import cgroup, linux, port
from warmcell_guest.agent.cgroup import Group, counter
from warmcell_guest.agent.fs import mappings
from warmcell_guest.agent.fs.share import Share
from warmcell_guest.agent.fs.tree import Tree
from warmcell_guest.agent.linux import INERT, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_REMOUNT
from warmcell_guest.agent.platforms import MOUNTS, Platform
from warmcell_guest.shared import fuse

MAX_PROCESSES = 512
MAX_TRACKED = 200_000  # files and folders whose changes are reported. Each takes some of the agent's memory

_WORKLOAD = cgroup.ROOT / "workload"
_SYSCTLS = {
    "kernel/modules_disabled": 1,
    "kernel/dmesg_restrict": 1,
    "kernel/kptr_restrict": 2,
    "kernel/printk": 3,  # a fork bomb or an OOM report must not crawl through the serial console
    "fs/inotify/max_queued_events": 65_536,
    "fs/inotify/max_user_watches": 50_000,  # one for each folder; each pins an inode in memory
    "vm/stat_interval": 60,
    "vm/compaction_proactiveness": 0,  # or it wakes twice a second
    # What is written reaches the disk within seconds, and so survives a VMM that is killed.
    "vm/dirty_expire_centisecs": 100,
    "vm/dirty_writeback_centisecs": 100,
}


class LinuxGroup(Group):
    """As one group, any number of busy processes gets no more of the CPU than the agent alone."""

    def __init__(self) -> None:
        linux.mount("cgroup", str(cgroup.ROOT), "cgroup2", MS_NOSUID | MS_NODEV | MS_NOEXEC)
        (cgroup.ROOT / "cgroup.subtree_control").write_text("+cpu +memory +pids")
        super().__init__([_WORKLOAD], MAX_PROCESSES)
        available = counter(Path("/proc/meminfo"), "MemAvailable:") * 1024
        (_WORKLOAD / "memory.max").write_text(str(available - cgroup.RESERVED_FOR_AGENT))

    def cpu_seconds(self) -> float:
        return counter(_WORKLOAD / "cpu.stat", "usage_usec") / 1e6

    def oom_kills(self) -> int:
        return counter(_WORKLOAD / "memory.events", "oom_kill")


class Linux(Platform):
    """A VM has two writable disks, of which a kernel uses one.

    Mounting takes a fifth of a start under emulation. So the template has the first disk mounted
    already, empty, and a new kernel goes on with its own copy of that. A restarted kernel's disk no
    longer matches the template's memory: it comes second, and is mounted on top.
    """

    can_map_merged = True

    def __init__(self, disks: list[str]) -> None:
        linux.mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC)
        for folder in (Path("/dev/pts"), Path("/dev/shm"), MOUNTS):
            folder.mkdir()
        linux.mount("devpts", "/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, "ptmxmode=666")
        for name, target in {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}.items():
            Path("/dev", name).symlink_to("/proc/self/fd" + target)
        for name, value in _SYSCTLS.items():
            Path("/proc/sys", name).write_text(str(value))
        linux.bring_up_loopback()
        self._disks = sorted(disks, key=_is_unformatted)
        self._urandom = os.open("/dev/urandom", os.O_WRONLY)
        self.group = LinuxGroup()
        self.share = Share(MOUNTS / "share", remember_for=2)
        device = self.share.serve_during(lambda: self.share.path.stat().st_dev)
        Path(f"/sys/class/bdi/0:{os.minor(device)}/read_ahead_kb").write_text(str(fuse.MAX_READ >> 10))

    def open_port(self) -> port.Port:
        arguments = Path("/proc/cmdline").read_text().split()
        if "warmcell.link=vsock" in arguments:
            return port.VsockPort(None)
        if "warmcell.link=vsock-with-ticket" in arguments:
            return port.VsockPort(port.serial())
        return port.serial()

    def mount_disk(self, *, used: bool) -> Path:
        folder = MOUNTS / ("second" if used else "first")
        folder.mkdir()
        # The disk is sparse, so its inode tables already read as zeros.
        options = "noinit_itable,discard,no_prefetch_block_bitmaps"
        linux.mount(self._disks[used], str(folder), "ext4", INERT, options)
        (folder / "files").mkdir(exist_ok=True)
        self.tree = Tree(str(folder / "files"), max_nodes=MAX_TRACKED)
        self._disk = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        return folder

    def merge(self, own: str) -> str:
        disk = Path(own).parent
        (disk / "overlay").mkdir(exist_ok=True)
        merged = disk.with_suffix(".merged")
        merged.mkdir()
        layers = f"lowerdir={self.share.path},upperdir={own},workdir={disk}/overlay"
        # With any of these on, Linux would take the lower layer never to change.
        layers += ",index=off,xino=off,metacopy=off,redirect_dir=nofollow"
        self.share.serve_during(lambda: linux.mount("workspace", str(merged), "overlay", INERT, layers))
        return str(merged)

    def invalidate(self, merged: str) -> None:
        for path in (merged, str(self.share.path)):
            linux.mount("", path, flags=MS_REMOUNT | INERT)
        self.share.expire()

    def is_held(self, file: int) -> bool:
        """While it is open at all, Linux's overlay goes on giving that file for its name."""
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except BlockingIOError:
            return True
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        return False

    def sync(self) -> None:
        os.sync()

    def prepare_to_publish(self, file: int) -> None:
        os.fsync(file)

    def commit(self) -> None:
        os.fsync(self._disk)  # for any folder, ext4 commits its whole journal

    def mapped_paths(self) -> set[str]:
        return mappings.mapped_paths(self.group.members())

    def settle(self) -> None:
        os.sync()

    def set_clock(self, now_ns: int) -> None:
        time.clock_settime_ns(time.CLOCK_REALTIME, now_ns)

    def reseed(self, entropy: bytes) -> None:
        linux.reseed(self._urandom, entropy)


def _is_unformatted(device: str) -> bool:
    with open(device, "rb", buffering=0) as disk:
        return not any(disk.read(4096))
