"""The seam between warmcell and what runs a VM."""

import abc
import contextlib
import dataclasses
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar, Literal, Self

from warmcell._util import sparse, text
from warmcell._util.sparse import Extent
from warmcell._util.units import MIB
from warmcell.errors import MachineError, is_shortage
from warmcell.link.link import Connection
from warmcell.machine import cgroup, kvm, refusals
from warmcell.machine.cgroup import Limits
from warmcell.machine.jail import Jail
from warmcell.machine.spec import Mode
from warmcell.settings import Settings
from warmcell.storage.artifacts import Artifact, Metadata, Progress
from warmcell_guest.shared import datasets

MAX_DEVICE_STATE = 16 * MIB
TIMEOUT = 60.0  # seconds that a VMM may take over one request

# Where a VMM finds its files, in its jail. Snapshots remember these paths.
MEMORY, ROOTFS, LINUX, INITRD = "/vm/memory", "/vm/rootfs", "/vm/kernel", "/vm/initrd"
DISKS = ("/vm/disk1", "/vm/disk2")
DATASET_FOLDER = "/vm/datasets"
DATASETS = tuple(f"{DATASET_FOLDER}/{slot}" for slot in range(datasets.SLOTS))

DatasetFormat = Literal["image", "tree"]  # of EROFS; a folder of the host's

_KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet panic=-1 nowatchdog",
    "transparent_hugepage=never",  # one touched byte must not add 2 MiB to a snapshot
    "tsc=reliable no_timer_check",  # a busy host would fail the guest's checks of its clocks
    "audit=0 psi=0 lsm=yama preempt=none",  # work on every system call, for what the guest does not use
)

_VMM_OVERHEAD = 512 * MIB  # its own heap, translated code, and the disks' page cache


@dataclasses.dataclass(frozen=True)
class Size:
    """How much a guest is given."""

    memory_mib: int
    cpus: int
    disk_mib: int

    @property
    def kernel_arguments(self) -> list[str]:
        """A guest that clears what it frees lets us see what is free. It clears all of it as it boots."""
        is_small = 2 * self.memory_mib * MIB < cgroup.our_memory_bytes()
        return [*_KERNEL_ARGUMENTS, *(["init_on_free=1"] if is_small else [])]


@dataclasses.dataclass(frozen=True)
class Hardware:
    """What a VM is made of. Only `disks` are written; for a boot, `memory` is blank, and may be too."""

    size: Size
    memory: Path  # mapped copy-on-write, so every VM that starts from it shares its pages
    rootfs: Path
    disks: tuple[Path, Path]
    datasets: Sequence[Path] = ()  # each in its backend's `dataset_format`
    sealed_memory: int | None = None  # the descriptor of `memory`, if that is a file in memory

    @classmethod
    def blank(cls, size: Size, rootfs: Path, folder: Path) -> Self:
        """For a boot, with new files in `folder`."""
        hardware = cls(size, folder / "memory", rootfs, (folder / "1", folder / "2"))
        sparse.create(hardware.memory, size.memory_mib * MIB)
        hardware.memory.chmod(0o644)
        for disk in hardware.disks:
            sparse.create(disk, size.disk_mib * MIB)
        return hardware

    @property
    def read_only(self) -> dict[str, Path]:
        """The files that a restored VMM is shown, and cannot write."""
        memory = {MEMORY: self.memory} if self.sealed_memory is None else {}
        return {ROOTFS: self.rootfs, **memory, **dict(zip(DATASETS, self.datasets, strict=False))}

    @property
    def sealed(self) -> dict[str, int]:
        return {} if self.sealed_memory is None else {MEMORY: self.sealed_memory}

    @property
    def limits(self) -> Limits:
        """For the VMM, which needs a little more of everything than its guest has.

        On a tmpfs, the file's page behind each of the guest's is charged to it too, and cannot be dropped.
        """
        memory_bytes = self.size.memory_mib * MIB * (2 if sparse.is_in_memory(self.memory) else 1)
        return Limits(self.size.cpus + 0.5, memory_bytes + _VMM_OVERHEAD, processes=128 + self.size.cpus)


@dataclasses.dataclass(frozen=True)
class MachineState:
    """A stopped VM, less what its Hardware's files already hold."""

    devices: bytes
    pages: Iterable[Extent] = ()  # where memory differs from the file. Lazy and blocking: read in a thread


@dataclasses.dataclass(frozen=True)
class Usage:
    """A VMM's, as the host sees it."""

    cpu_seconds: float = 0
    memory_bytes: int = 0  # its own, without the template's pages that it shares

    @classmethod
    def of(cls, pid: int) -> Self:
        with contextlib.suppress(OSError, ValueError):
            times = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[11:15]
            _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
            return cls(sum(map(int, times)) / os.sysconf("SC_CLK_TCK"), (resident - shared) * sparse.PAGE)
        return cls()


class Machine(abc.ABC):
    """One jailed VMM process."""

    vmm: str  # its name, for messages

    def __init__(self, jail: Jail, hardware: Hardware) -> None:
        self.jail = jail
        self.hardware = hardware
        # Why the host cannot write the guest's disks just now. The guest is paused until it can.
        self.disk_error: str | None = None
        self.on_disk_error: Callable[[], None] = lambda: None  # called when that is set, and when it clears
        self.is_frozen = False

    @abc.abstractmethod
    async def open_link(self, timeout: float = TIMEOUT) -> Connection:
        """A new connection to the agent, which the caller owns."""

    @abc.abstractmethod
    async def snapshot(self) -> MachineState:
        """Stop the guest. Quiesce the Link first; read the pages before `kill` or `proceed`."""

    @abc.abstractmethod
    async def proceed(self) -> None:
        """Let the guest run, once after each restore or snapshot."""

    async def kill(self) -> None:
        """Idempotent, and safe at any moment."""
        await self.jail.kill()

    def usage(self) -> Usage:
        return Usage() if self.jail.ended else Usage.of(self.jail.pid)

    def changed_bytes(self) -> int:
        """How much of the guest's memory is its own, and not the file's that it maps. Blocking."""
        return 0

    def freed_bytes(self) -> int:
        """About how much of its memory a machine restored from its snapshot would not have. Blocking."""
        return 0

    def dozing(self) -> contextlib.AbstractContextManager[None]:
        """Inside this, the guest's timers may be a little late, if that spares the host's processor."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Inside this, the VMM gets no processor. Its guest only finds that time has passed."""
        self.jail.send_signal(signal.SIGSTOP)
        self.is_frozen = True
        try:
            yield
        finally:
            self.is_frozen = False
            self.jail.send_signal(signal.SIGCONT)

    async def failure(self, cause: Exception) -> Exception:
        """Kill a VMM that can no longer be talked to, and say what happened.

        A shortage on our side is no fault of the VMM's. It lives, and the request can be made again.
        """
        if is_shortage(cause):
            return cause
        await self.kill()
        if self.jail.log.startswith(refusals.PREFIXES):
            return refusals.refusal(self.jail.last_words())
        what = text.one_line(str(cause)) or "it did not answer"
        return MachineError(f"{self.vmm} failed: {what}\n{self.jail.last_words()}".strip())


class Backend(abc.ABC):
    """Makes Machines. A method that fails or is cancelled leaves no process behind.

    A machine version stands for the devices and paths that a guest is given, which its snapshots remember.
    So no version ever changes: add another to `machine_versions`, and go on restoring the old ones.
    """

    name: ClassVar[str]
    package: ClassVar[str]  # Debian's, in the toolchain, whose version is the VMM's
    machine_versions: ClassVar[tuple[str, ...]] = ("3",)  # new templates get the last
    dataset_format: ClassVar[DatasetFormat] = "image"
    shares_memory: ClassVar[bool] = True  # whether a snapshot's pages are changes to the file that is mapped
    writable_paths: ClassVar[tuple[str, ...]] = DISKS  # in its jail

    def __init__(self, tools: Path, version: str, accelerator: str, transport: str) -> None:
        self.tools = tools
        self.version = version
        self.accelerator = accelerator
        self.transport = transport
        self.machine_version = self.machine_versions[-1]

    @classmethod
    async def install(
        cls, tools: Artifact, mode: Mode, settings: Settings, progress: Progress, *, download: bool
    ) -> Self:
        """The backend for a new template. Raises HostError if its VMM cannot be had or trusted."""
        return cls(tools.path, tools.metadata["debian"][cls.package], *mode)

    @classmethod
    def recall(cls, tools: Artifact, metadata: Metadata) -> Self:
        """The backend that a template was built with. Its `compatibility` shows if this host differs."""
        backend = cls._recall_vmm(tools, metadata)
        if metadata["machine"] in cls.machine_versions:
            backend.machine_version = metadata["machine"]
        return backend

    @classmethod
    def _recall_vmm(cls, tools: Artifact, metadata: Metadata) -> Self:
        version = tools.metadata["debian"][cls.package]
        return cls(tools.path, version, metadata["accelerator"], metadata["transport"])

    @classmethod
    def own_artifacts(cls, home: Path, metadata: Metadata) -> list[Path]:
        """What a template needs in `home`, beyond its image."""
        return []

    @property
    def compatibility(self) -> dict[str, str]:
        """Whatever must be the same for one of its snapshots to be restored."""
        processor = kvm.processor_fingerprint() if self.native else "any"
        return {
            **self.describe(),
            "vmm": self.version,
            "processor": processor,
            "machine": self.machine_version,
        }

    @property
    def native(self) -> bool:
        """Whether guests run on the host's processor, and so know its features."""
        return self.accelerator != "tcg"

    def most_stored_mib(self, size: Size) -> int:
        """The most of the host's disk that one machine can take, with its snapshot."""
        return size.memory_mib + size.disk_mib

    @abc.abstractmethod
    async def boot(self, hardware: Hardware, initrd: Path) -> Machine:
        """A machine that is running the agent in `initrd`."""

    @abc.abstractmethod
    async def restore(self, hardware: Hardware, state: MachineState) -> Machine:
        """A machine that is stopped: no guest code runs, and no disk changes, until `proceed`."""

    def check(self, size: Size, disks: tuple[Path, Path], state: MachineState) -> None:
        """Read all of a stored state, for the IntegrityError that a `restore` would meet. Blocking."""
        for _ in state.pages:
            pass

    def describe(self) -> dict[str, str]:
        return {"backend": self.name, "accelerator": self.accelerator, "transport": self.transport}
