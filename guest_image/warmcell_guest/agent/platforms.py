"""The seam between the agent and what it runs on: Linux in a VM, or gVisor."""

import abc
from pathlib import Path

from warmcell_guest.agent.cgroup import Group
from warmcell_guest.agent.fs.share import Share
from warmcell_guest.agent.fs.tree import Tree
from warmcell_guest.agent.port import Port
from warmcell_guest.agent.worker import Worker

MOUNTS = Path("/run/mounts")


class Platform(abc.ABC):
    """Making one mounts what it needs, and starts no thread."""

    group: Group
    share: Share
    tree: Tree  # of the `files` on the disk that was mounted last
    can_map_merged: bool  # whether `mmap` works in a folder from `merge`

    @abc.abstractmethod
    def open_port(self) -> Port: ...

    @abc.abstractmethod
    def mount_disk(self, *, used: bool) -> Path:
        """A folder whose `files` outlive this guest. A template calls it first, for the empty disk."""

    @abc.abstractmethod
    def mount_dataset(self, slot: int, folder: Path) -> None: ...

    @abc.abstractmethod
    def merge(self, own: str) -> str:
        """A folder that has `own` over the share, and writes to `own`."""

    @abc.abstractmethod
    def is_held(self, file: int) -> bool:
        """Whether one of the kernel's own files is open in a folder from `merge`, and cannot be swapped."""

    @abc.abstractmethod
    def sync(self) -> None:
        """Bring the disk up to date."""

    @abc.abstractmethod
    def prepare_to_publish(self, file: int) -> None:
        """Called before an upload gets its name, so that `commit` finds it whole and has room for it."""

    @abc.abstractmethod
    def commit(self) -> None:
        """Put on the disk the names that the agent has just made or removed."""

    @abc.abstractmethod
    def settle(self) -> None:
        """The template's last step: arrange memory so that clones are cheap."""

    def start(self, worker: Worker) -> None:  # noqa: B027
        """Called once the workload has been forked, and so threads are safe."""

    def invalidate(self, merged: str) -> None:  # noqa: B027
        """For a platform that remembers which names it has found in `merged`, and not found."""

    def keep_files(self) -> None:  # noqa: B027
        """Called after a cell, for a platform on which the cell's own `fsync` reaches no disk."""

    def drop_cache(self) -> None:  # noqa: B027
        """For a platform whose cache of files is in its snapshots."""

    def is_host_full(self, size: int) -> bool:
        """After a write of that size has found no space: whether it is the host's disk that has none."""
        return False

    def mapped_paths(self) -> set[str]:
        """For a platform on which a write through `mmap` sets a file's time: the files so mapped."""
        return set()

    def set_clock(self, now_ns: int) -> None:  # noqa: B027
        """For a platform whose clock stops with it."""

    def reseed(self, entropy: bytes) -> None:  # noqa: B027
        """For a platform whose random generator is in its snapshots."""
