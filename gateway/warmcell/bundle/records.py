"""What is stored about a kernel. The fields' names are a stored format: add to them, and rename none."""

import math

import msgspec

from warmcell.bundle.keys import WrappedKey
from warmcell.bundle.layout import SnapshotInfo


class Policy(msgspec.Struct, frozen=True):
    """When a kernel is suspended, and when it is removed. In seconds, where 0 is never."""

    idle_suspend: float = 0
    suspended_ttl: float = 0
    max_lifetime: float = 0

    def expiry(self, created: float, asleep_since: float | None) -> float:
        """When the kernel is removed, as a Unix time, or infinity."""
        of_age = created + (self.max_lifetime or math.inf)
        return min(of_age, (asleep_since or math.inf) + (self.suspended_ttl or math.inf))


class Checkpoint(msgspec.Struct, frozen=True):
    folder: str
    created: float
    stored_bytes: int
    snapshot: SnapshotInfo = msgspec.field(name="memento")


class Session(msgspec.Struct):
    """One of Jupyter's: a name for a kernel."""

    id: str
    owner: str
    path: str
    name: str
    type: str


class Record(msgspec.Struct):
    """All that a process needs to take a kernel up. Its unsent messages are in its snapshot."""

    id: str
    owner: str
    image: str
    template: str
    created: float
    policy: Policy
    generation: int = 0  # grows with each save, so that a stale copy of the bundle can be told
    backend: str = ""
    size: dict[str, int] = {}
    key: WrappedKey | None = None
    env: bytes = b""  # sealed with the data key, or with the host key if there is none
    auto_restart: bool = True
    share_with: str | None = None
    snapshot: SnapshotInfo | None = msgspec.field(default=None, name="memento")  # void if its file is gone
    memory_lost: bool = False  # and no client had been told when it was suspended
    restarted: bool = False  # unasked, and no cell's result had said so by then
    cpu_seconds: float = 0  # of the VMMs that have ended
    asleep_since: float | None = None
    checkpoints: dict[str, Checkpoint] = {}
    sessions: list[Session] = []
    listeners: list[str] = []  # sessions that were waiting for a frozen cell's output
    interrupted: bool = False  # frozen in a cell by a gateway that was stopping
    alias: str | None = None  # no other kernel of its owner has it
    labels: dict[str, str] = {}
    parent: str | None = None  # of a fork
    doors: bytes = b""  # sealed with the data key
    pip_allow: list[str] = []  # only with no gateway. A gateway's setting holds for all of its kernels
    datasets: dict[str, str] = {}  # each one's id by its name, in the order of their slots
    start_from: str | None = None  # the name that its saved state had
    keep_home: bool = False
    files_from: float | None = None  # if its worker was lost: the time that its files went back to
