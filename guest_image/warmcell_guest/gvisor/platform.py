"""The agent's platform under gVisor, whose clock and random numbers are the host's.

gVisor has no block devices and no limit on memory. So /workspace is a tmpfs that the host backs with a
file, and an Archive of it is kept on the disk; and the agent does what Linux's OOM killer would.
"""

import contextlib
import errno
import math
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from warmcell_guest.agent import cgroup, linux, port
from warmcell_guest.agent.cgroup import Group
from warmcell_guest.agent.fs import mappings
from warmcell_guest.agent.fs.share import Share
from warmcell_guest.agent.platforms import MOUNTS, Platform
from warmcell_guest.agent.system import USER
from warmcell_guest.agent.worker import Worker, attempt
from warmcell_guest.common import options
from warmcell_guest.gvisor.archive import Archive
from warmcell_guest.gvisor.overlay import Overlay
from warmcell_guest.gvisor.overlay_fuse import OverlayServer
from warmcell_guest.shared.gvisor_abi import (
    DATASET_SLOTS,
    DISKS,
    FROM_HOST,
    HOST_DISK_FULL,
    IMPORTED_FROM,
    MEMORY,
    SECOND_ROOT,
    TO_HOST,
    VOLUME,
    max_processes,
)
from warmcell_guest.shared.wire import MIB

_PAGE = os.sysconf("SC_PAGE_SIZE")
_FASTEST_GROWTH = 4000 * MIB  # of a process, in a second
_SAVE_INTERVAL, _LONGEST_SAVE_INTERVAL = 2.0, 60.0
_MERGED = MOUNTS / "merged"
_FILES, _COPIES = Path(VOLUME, "files"), Path(VOLUME, "copies")


class GvisorGroup(Group):
    def __init__(self) -> None:
        super().__init__(
            [cgroup.ROOT / name / "workload" for name in ("pids", "cpuacct")],
            max_processes(os.sysconf("SC_PHYS_PAGES") * _PAGE // MIB),
        )
        self._oom_kills = 0

    def join(self) -> None:
        """gVisor asks one of a task's cgroups, at random, whether it may fork. This limit always holds."""
        super().join()
        others = self._max_processes - 1  # this process was forked by root, and stays in root's count
        resource.setrlimit(resource.RLIMIT_NPROC, (others, others))

    def cpu_seconds(self) -> float:
        return int((cgroup.ROOT / "cpuacct/workload/cpuacct.usage").read_text()) / 1e9

    def oom_kills(self) -> int:
        return self._oom_kills

    def guard_memory(self) -> None:
        """The more room there is, the less often we need to look."""
        while True:
            room = os.sysconf("SC_AVPHYS_PAGES") * _PAGE - cgroup.RESERVED_FOR_AGENT
            if room > 0:
                time.sleep(max(room / _FASTEST_GROWTH, 0.01))
                continue
            with contextlib.suppress(ValueError, OSError):
                largest = max(self.members(), key=_resident_pages)
                self._oom_kills += 1
                os.kill(largest, signal.SIGKILL)
            time.sleep(0.25)  # for its memory to come back


class Gvisor(Platform):
    group: GvisorGroup
    can_map_merged = False

    def __init__(self, heap_offset: int) -> None:
        for descriptor in (FROM_HOST, TO_HOST, MEMORY, *DISKS):
            os.set_inheritable(descriptor, False)
        self._heap_offset = heap_offset
        while not os.path.exists(f"{SECOND_ROOT}/usr"):
            time.sleep(0.01)  # the host can mount it only once we are running
        for folder in () if options.STOCK_KERNEL else IMPORTED_FROM:
            linux.mount(SECOND_ROOT + folder, folder, flags=linux.MS_BIND)
        os.chmod(VOLUME, 0o700)
        for own in (_FILES, _COPIES):
            own.mkdir()
            os.chown(own, USER, USER)
        self._archive = Archive.new(DISKS[0], str(_FILES))
        self.tree = self._archive.tree
        self._held: set[int] = set()  # the inodes that were open or mapped at the last `sync`
        self._next_save = 0.0  # in the background, by the monotonic clock
        self.group = GvisorGroup()
        self.share = Share(MOUNTS / "share", remember_for=0)  # nothing could make gVisor forget
        folders = (_FILES, self.share.path, _COPIES)
        layers = (self.share.serve_during(partial(os.open, path, os.O_PATH)) for path in folders)
        self._overlay = OverlayServer(Overlay(*layers), _MERGED)

    def start(self, worker: Worker) -> None:
        for work in (self.group.guard_memory, partial(self._save_now_and_then, worker), self._overlay.serve):
            threading.Thread(target=work, daemon=True).start()

    def open_port(self) -> port.Port:
        return port.PlainPort(FROM_HOST, TO_HOST)

    def mount_disk(self, *, used: bool) -> Path:
        if used:
            self.tree.close()
            with _on_the_hosts_disk():
                self._archive = Archive.unpack(DISKS[1], str(_FILES))
            self.tree = self._archive.tree
        return Path(VOLUME)

    def mount_dataset(self, slot: int, folder: Path) -> None:
        linux.mount(f"{DATASET_SLOTS}/{slot}", str(folder), flags=linux.MS_BIND)

    def merge(self, own: str) -> str:
        return str(_MERGED)

    def is_held(self, file: int) -> bool:
        return os.fstat(file).st_ino in self._overlay.inodes_being_written()

    def sync(self) -> None:
        """gVisor does not note a write through `mmap`, so any file that could have had one is read again."""
        held = set()
        with self.group.calmed(), _on_the_hosts_disk():
            if not self.share.client:  # or nothing can be mapped, and a look could wait for the client
                held = mappings.held_inodes(self.group.members(), _FILES.stat().st_dev)
            # A process that is ending has left /proc a moment before its files are closed.
            self._archive.update_thoroughly(held | self._held)
        self._held = held

    def keep_files(self) -> None:
        with _on_the_hosts_disk():
            self._archive.update()

    def prepare_to_publish(self, file: int) -> None:
        with _on_the_hosts_disk():
            self._archive.update()
            self._archive.reserve(os.fstat(file).st_size)

    def commit(self) -> None:
        self.keep_files()

    def is_host_full(self, size: int) -> bool:
        volume = os.statvfs(VOLUME)
        return volume.f_bavail * volume.f_frsize >= size + _PAGE

    def settle(self) -> None:
        if options.STOCK_KERNEL:
            linux.detach(SECOND_ROOT)
            return
        numbers = (self._heap_offset, os.getpid(), *self.group.members())
        command = [sys.executable, "-P", "-m", "warmcell_guest.gvisor.remap_heaps", *map(str, numbers)]
        subprocess.run(command, pass_fds=[MEMORY], check=True)

    def _save_now_and_then(self, worker: Worker) -> None:
        """Save what a long cell writes. This also empties inotify's queue, which gVisor does not bound."""

        def look() -> None:
            has_changes = self.tree.collect() or self._archive.is_behind
            if has_changes and time.monotonic() >= self._next_save:
                self._next_save = math.inf
                worker.submit(self._save_in_background)

        while True:
            time.sleep(_SAVE_INTERVAL)
            attempt(look)

    def _save_in_background(self) -> None:
        """The longer it takes, the less often we do it."""
        start = time.monotonic()
        try:
            with contextlib.suppress(OSError):  # the end of the cell will try again, and say so
                self.keep_files()
        finally:
            end = time.monotonic()
            self._next_save = end + min(50 * (end - start), _LONGEST_SAVE_INTERVAL - _SAVE_INTERVAL)


@contextlib.contextmanager
def _on_the_hosts_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(errno.ENOSPC, HOST_DISK_FULL) from error
        raise


def _resident_pages(pid: int) -> int:
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return 0
