"""The states that a kernel may be in, given what its gateway has acknowledged. There is no I/O here.

A request that was answered has had its effect. One that was not may have had it, wholly or not at all. So a
kernel has a set of possible states, which grows at each kill and shrinks to one when a cell looks at it.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Self


@dataclasses.dataclass(frozen=True)
class State:
    """Each cell puts one new number in a variable and in a file, so memory and disk can be compared."""

    variable: int | None = None
    file: int | None = None
    uploads: tuple[tuple[str, str], ...] = ()  # the name and fingerprint of each, in order

    def after_cell(self, number: int) -> Self:
        return dataclasses.replace(self, variable=number, file=number)

    def without_memory(self) -> Self:
        return dataclasses.replace(self, variable=None)

    def with_upload(self, name: str, fingerprint: str) -> Self:
        return dataclasses.replace(
            self, uploads=tuple(sorted((dict(self.uploads) | {name: fingerprint}).items()))
        )

    def without_upload(self, name: str) -> Self:
        return dataclasses.replace(self, uploads=tuple(pair for pair in self.uploads if pair[0] != name))


@dataclasses.dataclass(eq=False)
class Kernel:
    id: str
    possible: set[State]
    checkpoints: dict[str, set[State]] = dataclasses.field(default_factory=dict)
    acknowledged_checkpoints: set[str] = dataclasses.field(default_factory=set)
    suspended: bool = False  # the gateway said so, with no `memory_lost`, and it has not been used since
    running: bool = False  # as far as we know. It steers the traffic, and nothing is checked by it
    may_lose_memory: bool = False  # a gateway was killed while it may have been running
    may_be_deleted: bool = False
    checked: bool = True  # a cell has looked at it since the last stop
    broken: bool = False  # a request has failed, so it is only fit to be deleted
    history: collections.deque[str] = dataclasses.field(default_factory=lambda: collections.deque(maxlen=16))

    @property
    def route(self) -> str:
        return f"/api/kernels/{self.id}"

    @property
    def certain_uploads(self) -> list[str]:
        return sorted(set.intersection(*(set(dict(state.uploads)) for state in self.possible)))

    @contextlib.contextmanager
    def becoming(self, states: Iterable[State]) -> Iterator[None]:
        """Surround a request that leads to one of these states. If the block raises, it may not have."""
        after = set(states)
        self.possible = self.possible | after
        yield
        self.possible = after

    @contextlib.contextmanager
    def checkpointing(self, name: str) -> Iterator[None]:
        """Surround a request that saves a checkpoint. If the block raises, an earlier one may remain."""
        self.checkpoints[name] = self.checkpoints.get(name, set()) | self.possible
        yield
        self.checkpoints[name] = set(self.possible)
        self.acknowledged_checkpoints.add(name)

    def reconcile(self, memory_lost: bool, checkpoints: set[str]) -> list[str]:
        """Take in what a new gateway says of this kernel. Returns the promises that it breaks."""
        faults = []
        if memory_lost:
            had_memory = all(state.variable is not None for state in self.possible)
            if self.suspended or (had_memory and not self.may_lose_memory):
                faults.append("its memory was lost, though it was suspended")
            self.possible, self.suspended = {state.without_memory() for state in self.possible}, False
        if missing := self.acknowledged_checkpoints - checkpoints:
            faults.append(f"acknowledged checkpoints are gone: {sorted(missing)}")
        if unknown := checkpoints - set(self.checkpoints):
            faults.append(f"it has checkpoints that nobody asked for: {sorted(unknown)}")
        self.checkpoints = {name: states for name, states in self.checkpoints.items() if name in checkpoints}
        self.acknowledged_checkpoints = set(self.checkpoints)
        self.running = self.may_lose_memory = self.may_be_deleted = self.checked = False
        return faults


@dataclasses.dataclass
class Model:
    kernels: dict[str, Kernel] = dataclasses.field(default_factory=dict)
    unborn: list[set[State]] = dataclasses.field(default_factory=list)  # asked for, and not acknowledged
    deleted: set[str] = dataclasses.field(default_factory=set)
