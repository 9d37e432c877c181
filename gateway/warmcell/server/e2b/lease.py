"""What a sandbox has that a kernel lacks. It is kept in the kernel's labels."""

import contextlib
import datetime
import math
from typing import Literal, NamedTuple, Self

import msgspec

from warmcell.models import KernelModel

PREFIX = "e2b."
LEASE, TEMPLATE = f"{PREFIX}lease", f"{PREFIX}template"
MAX_METADATA = 30  # the labels that are left


class Lease(msgspec.Struct, frozen=True, kw_only=True):
    """How long a sandbox may run, and what happens then.

    The fields' names are a stored format: add to them, and rename none. A label holds 256 characters.
    """

    version: Literal[1] = 1
    key: str  # the id of the API key that last connected
    ends: float  # in seconds from the kernel's creation: when its time runs out, or when it was paused
    timeout: int  # the last that was asked for
    pauses: bool = False  # when its time runs out, or else it is killed
    keeps_memory: bool = True  # in that pause
    auto_resume: bool = False
    is_paused: bool = False
    retention: int | None = None  # seconds that it may stay paused
    parent: str = ""  # see `parent_mark`

    def label(self) -> dict[str, str]:
        return {LEASE: msgspec.json.encode(self).decode()}


class Sandbox(NamedTuple):
    """A kernel and its lease, as they were at one moment."""

    model: KernelModel
    lease: Lease

    @classmethod
    def of(cls, model: KernelModel) -> Self | None:
        with contextlib.suppress(KeyError, msgspec.DecodeError):
            lease = msgspec.json.decode(model.warmcell.labels[LEASE], type=Lease)
            if lease.parent == parent_mark(model.warmcell.parent) and abs(lease.ends) < 1e10:
                return cls(model, lease)
        return None

    @property
    def id(self) -> str:
        return self.model.id

    @property
    def state(self) -> Literal["running", "paused"]:
        """Its state to E2B. One that was suspended for being idle is running, as any request wakes it."""
        return "paused" if self.lease.is_paused else "running"

    @property
    def template(self) -> str:
        return self.model.warmcell.labels.get(TEMPLATE, self.model.warmcell.image)

    @property
    def metadata(self) -> dict[str, str]:
        return {key: value for key, value in self.model.warmcell.labels.items() if not key.startswith(PREFIX)}

    @property
    def started(self) -> float:
        return unix_time(self.model.warmcell.created_at)

    @property
    def ends(self) -> float:
        return self.started + self.lease.ends

    @property
    def due(self) -> float:
        """When it is next to be paused or killed. It may be infinity."""
        if not self.lease.is_paused:
            return self.ends
        return max(self.ends, unix_time(self.model.last_activity)) + (self.lease.retention or math.inf)


def parent_mark(parent: str | None) -> str:
    """What ties a lease to one kernel: the start of the id of that kernel's parent.

    A fork has its parent's labels. One that was made through another door must not end with that lease.
    """
    return (parent or "")[:8]


def unix_time(timestamp: str) -> float:
    return datetime.datetime.fromisoformat(timestamp).timestamp()
