"""What is stored about a kernel. The fields' names are a stored format: add to them, and rename none."""

import msgspec

from warmcell.bundle.layout import SnapshotInfo
from warmcell.manager.policy import Policy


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
    id: str
    owner: str
    image: str
    template: str
    created: float
    policy: Policy
    env: bytes = b""  # sealed
    share_with: str | None = None
    snapshot: SnapshotInfo | None = msgspec.field(
        default=None, name="memento"
    )  # void unless its file is there
    memory_lost: bool = False  # and no client had been told when it was suspended
    cpu_seconds: float = 0  # of the VMMs that have ended
    asleep_since: float | None = None
    checkpoints: dict[str, Checkpoint] = {}
    sessions: list[Session] = []
    listeners: list[str] = []  # sessions that were waiting for a frozen cell's output
    interrupted: bool = False  # frozen in a cell by a gateway that was stopping
