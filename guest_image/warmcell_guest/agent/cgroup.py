"""The cgroup that holds the user's processes, limited so that the agent can always answer."""

import abc
import contextlib
import os
import signal
from collections.abc import Iterable, Iterator
from pathlib import Path

from warmcell_guest.shared.wire import MIB

ROOT = Path("/sys/fs/cgroup")
RESERVED_FOR_AGENT = 64 * MIB

_EVERYONE = -1


class Group(abc.ABC):
    def __init__(self, folders: list[Path], max_processes: int) -> None:
        """One folder for each hierarchy. The first counts processes."""
        self._folders = folders
        self._homes = list(folders)  # where the processes are
        self._members = str(folders[0] / "cgroup.procs")
        self._max_processes = max_processes
        for folder in folders:
            folder.mkdir()
        self._allow(max_processes)

    @abc.abstractmethod
    def cpu_seconds(self) -> float: ...

    @abc.abstractmethod
    def oom_kills(self) -> int: ...

    def join(self) -> None:
        for folder in self._homes:
            (folder / "cgroup.procs").write_text(str(os.getpid()))

    def members(self) -> set[int]:
        with open(self._members, "rb", buffering=0) as table:  # it is read at each cell, so not as text
            return set(map(int, table.readall().split()))

    def is_nearly_full(self) -> bool:
        return int((self._folders[0] / "pids.current").read_text()) > 0.9 * self._max_processes

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Hold every process but ours still. One signal does it, which no fork bomb can outrun."""
        assert os.getpid() == 1, "outside a guest this would stop all that we may signal"
        _signal(_EVERYONE, signal.SIGSTOP)
        try:
            yield
        finally:
            _signal(_EVERYONE, signal.SIGCONT)

    def calmed(self) -> contextlib.AbstractContextManager[None]:
        """`stopped`, if there are so many processes that they could leave us no time to look at each."""
        return self.stopped() if self.is_nearly_full() else contextlib.nullcontext()

    def kill(self, *, but: Iterable[int] = ()) -> None:
        self._allow(0)
        done = set(but)
        with self.stopped():
            while rest := self.members() - done:
                for pid in rest:
                    _signal(pid, signal.SIGKILL)
                done |= rest
        self._allow(self._max_processes)

    def _move_to(self, child: Path) -> None:
        """From now on, keep the processes in this new child of the first folder."""
        child.mkdir()
        for pid in self.members():
            (child / "cgroup.procs").write_text(str(pid))
        self._homes[0], self._members = child, str(child / "cgroup.procs")

    def _allow(self, processes: int) -> None:
        (self._folders[0] / "pids.max").write_text(str(processes))


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def counter(table: Path, name: str) -> int:
    words = table.read_bytes().split()
    return int(words[words.index(name.encode()) + 1])
