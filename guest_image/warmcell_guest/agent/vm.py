"""The agent's platform in a VM."""

import contextlib
import fcntl
import os
import sys
import time
from pathlib import Path

from warmcell_guest.agent import cgroup, linux, port, system
from warmcell_guest.agent.cgroup import Group, counter
from warmcell_guest.agent.fs import mappings
from warmcell_guest.agent.fs.share import Share
from warmcell_guest.agent.fs.tree import Tree
from warmcell_guest.agent.linux import INERT, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY, MS_REMOUNT
from warmcell_guest.agent.platforms import MOUNTS, Platform
from warmcell_guest.shared import datasets, fuse
from warmcell_guest.shared.wire import MIB

MAX_PROCESSES = 512
MAX_TRACKED = 200_000  # files and folders whose changes are reported. Each takes some of the agent's memory

_WORKLOAD = cgroup.ROOT / "workload"
_TEMPLATE, _CLONE = _WORKLOAD / "template", _WORKLOAD / "clone"
_WORTH_DROPPING = 32 * MIB
_MOST_AT_ONCE = 1024 * MIB  # Linux cuts a range of 2 GiB short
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
    """As one group, any number of busy processes gets no more of the CPU than the agent alone.

    Memory stays charged to the cgroup that first used it. So a clone's processes have a child group of their
    own, whose cache can be dropped without the template's, which all clones share.
    """

    def __init__(self) -> None:
        linux.mount("cgroup", str(cgroup.ROOT), "cgroup2", MS_NOSUID | MS_NODEV | MS_NOEXEC)
        (cgroup.ROOT / "cgroup.subtree_control").write_text("+cpu +memory +pids")
        super().__init__([_WORKLOAD], MAX_PROCESSES)
        available = counter(Path("/proc/meminfo"), "MemAvailable:") * 1024
        (_WORKLOAD / "memory.max").write_text(str(available - cgroup.RESERVED_FOR_AGENT))
        self._move_to(_TEMPLATE)
        (_WORKLOAD / "cgroup.subtree_control").write_text("+memory")

    def leave_template(self) -> None:
        self._move_to(_CLONE)

    def drop_cache(self) -> None:
        """The libraries that are mapped stay, since they are about to be needed again."""
        table = _CLONE / "memory.stat"
        if counter(table, "file_mapped") > _WORTH_DROPPING:
            self._page_out_data()
        unmapped = sum(counter(table, name) for name in ("active_file", "inactive_file"))
        unmapped -= counter(table, "file_mapped")
        if unmapped > _WORTH_DROPPING:
            with contextlib.suppress(BlockingIOError):  # it has freed less
                (_CLONE / "memory.reclaim").write_text(str(unmapped))

    def _page_out_data(self) -> None:
        image = os.stat(sys.executable).st_dev
        for pid in self.members():
            with contextlib.suppress(OSError), system.closing(os.pidfd_open(pid)) as process:  # it has gone
                for start, end in mappings.ranges(pid, but_on=image):
                    for at in range(start, end, _MOST_AT_ONCE):
                        with contextlib.suppress(OSError):  # it is locked, or no longer mapped
                            linux.page_out(process, at, min(at + _MOST_AT_ONCE, end))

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

    group: LinuxGroup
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
        self._dataset_disks = [
            f"/dev/{disk.name}"
            for disk in sorted(Path("/sys/block").glob("vd*"))
            if int((disk / "ro").read_text())
            and int((disk / "size").read_text()) * datasets.SECTOR >= datasets.SLOT_BYTES
        ]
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

    def mount_dataset(self, slot: int, folder: Path) -> None:
        if len(self._dataset_disks) > 1:
            device = self._dataset_disks[slot]
        else:
            size = datasets.SLOT_BYTES
            device = linux.add_partition(self._dataset_disks[0], slot + 1, slot * size, size)
        linux.mount(device, str(folder), "erofs", MS_RDONLY | INERT)

    def drop_cache(self) -> None:
        self.group.drop_cache()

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
        self.group.leave_template()
        os.sync()

    def set_clock(self, now_ns: int) -> None:
        time.clock_settime_ns(time.CLOCK_REALTIME, now_ns)

    def reseed(self, entropy: bytes) -> None:
        linux.reseed(self._urandom, entropy)


def _is_unformatted(device: str) -> bool:
    with open(device, "rb", buffering=0) as disk:
        return not any(disk.read(4096))
