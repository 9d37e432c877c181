"""The seam between warmcell and what runs a VM."""

import abc
import dataclasses
import socket
from collections.abc import Iterable
from pathlib import Path

from warmcell.machine.cgroup import Limits
from warmcell.machine.jail import Jail
from warmcell.machine.sparse import Extent
from warmcell_guest.wire import MIB

MAX_DEVICE_STATE = 16 * MIB

# Where a VMM finds its files, in its jail. Snapshots remember these paths.
MEMORY, ROOTFS, KERNEL, INITRD = "/vm/memory", "/vm/rootfs", "/vm/kernel", "/vm/initrd"
DISKS = ("/vm/disk1", "/vm/disk2")

KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet panic=-1 nowatchdog",
    "transparent_hugepage=never",  # one touched byte must not add 2 MiB to a snapshot
    "tsc=reliable no_timer_check",  # a busy host would fail the guest's checks of its clocks
    "audit=0 psi=0 lsm=yama preempt=none",  # work on every system call, for what the guest does not use
)

_VMM_OVERHEAD = 512 * MIB  # its own heap, translated code, and the disks' page cache


@dataclasses.dataclass(frozen=True)
class Size:
    memory_mib: int
    cpus: int
    disk_mib: int

    @property
    def limits(self) -> Limits:
        """For the VMM, which needs a little more of everything than its guest has."""
        return Limits(self.cpus + 0.5, self.memory_mib * MIB + _VMM_OVERHEAD, processes=128 + self.cpus)


@dataclasses.dataclass(frozen=True)
class Hardware:
    """What a VM is made of. Only `disks` are ever written."""

    size: Size
    memory: Path  # mapped copy-on-write, so every VM that starts from it shares its pages
    rootfs: Path
    disks: tuple[Path, Path]


@dataclasses.dataclass(frozen=True)
class State:
    """A stopped VM, less what its Hardware's files already hold."""

    devices: bytes
    pages: Iterable[Extent] = ()  # where memory differs from the file. Lazy and blocking: read in a thread


class Machine(abc.ABC):
    """One jailed VMM process, whose guest is running."""

    def __init__(self, jail: Jail) -> None:
        self.jail = jail

    @abc.abstractmethod
    async def open_link(self) -> socket.socket:
        """A new connection to the agent, which the caller owns."""

    @abc.abstractmethod
    async def snapshot(self) -> State:
        """Stop the guest. Quiesce the Link first; read the pages before `kill` or `proceed`."""

    @abc.abstractmethod
    async def proceed(self) -> None:
        """Let the guest run on after a snapshot."""

    async def kill(self) -> None:
        """Idempotent, and safe at any moment."""
        await self.jail.kill()


class Backend(abc.ABC):
    """Makes Machines. A method that fails or is cancelled leaves no process behind."""

    name: str
    accelerator: str
    transport: str

    @property
    @abc.abstractmethod
    def compatibility(self) -> dict[str, str]:
        """Whatever must be the same for one of its snapshots to be restored."""

    @abc.abstractmethod
    async def boot(self, hardware: Hardware, kernel: Path, initrd: Path) -> Machine: ...

    @abc.abstractmethod
    async def restore(self, hardware: Hardware, state: State) -> Machine:
        """No guest code runs unless `state.pages` is read to its end without an error."""

    def describe(self) -> dict[str, str]:
        return {"backend": self.name, "accelerator": self.accelerator, "transport": self.transport}
