"""A kernel's state machine.

    spare ⇄ starting ──► running ⇄ suspended
                ▲           │          │
                └─ restart ─┴── dead ◄─┘

A fork, a rollback and a kernel that is found on disk go from starting straight to suspended.
From any state a kernel can be released or removed, and neither can be undone.
"""

import asyncio
import enum
from collections.abc import Awaitable, Callable
from typing import Literal, TypeVar

from warmcell._util import aio
from warmcell.errors import KernelDead, Unavailable, on_host

T = TypeVar("T")

PublicState = Literal["starting", "running", "suspended", "dead"]


class State(enum.StrEnum):
    SPARE = "spare"  # restored and waiting, with no identity
    STARTING = "starting"
    RUNNING = "running"
    SUSPENDED = "suspended"  # on disk, with no VM
    DEAD = "dead"  # its memory is gone, and its files wait for a restart
    RELEASED = "released"  # left on disk for another process
    REMOVED = "removed"  # with its files

    @property
    def public(self) -> PublicState:
        """The state as a kernel's model shows it."""
        return _PUBLIC[self]

    @property
    def is_final(self) -> bool:
        return self in (State.RELEASED, State.REMOVED)


_PUBLIC: dict[State, PublicState] = {
    State.SPARE: "starting",
    State.STARTING: "starting",
    State.RUNNING: "running",
    State.SUSPENDED: "suspended",
    State.DEAD: "dead",
    State.RELEASED: "suspended",
    State.REMOVED: "dead",
}
_EXITS = {State.RELEASED, State.REMOVED}
MOVES = {
    State.SPARE: {State.STARTING, *_EXITS},
    State.STARTING: {State.SPARE, State.RUNNING, State.SUSPENDED, State.DEAD, *_EXITS},
    State.RUNNING: {State.SUSPENDED, State.STARTING, State.DEAD, *_EXITS},
    State.SUSPENDED: {State.RUNNING, State.STARTING, State.DEAD, *_EXITS},
    State.DEAD: {State.STARTING, *_EXITS},
    State.RELEASED: {State.REMOVED},
}


class Lifecycle:
    """Holds a kernel's state, and the lock under which it changes."""

    def __init__(self) -> None:
        self.changes = aio.Notifier()
        self._state = State.STARTING
        self._cause_of_death = ""
        self._exit_code = 0
        self._lock = asyncio.Lock()

    @property
    def state(self) -> State:
        return self._state

    @property
    def cause_of_death(self) -> str:
        return self._cause_of_death

    @property
    def exit_code(self) -> int:
        """ipykernel's, when it last died. It is negative for a signal."""
        return self._exit_code

    def require_present(self) -> None:
        """Raise if the kernel has been released or removed."""
        if self._state is State.RELEASED:
            raise Unavailable("the gateway is stopping; the kernel will be there when it is back")
        if self._state is State.REMOVED:
            raise self._dead_error()

    def _require_alive(self) -> None:
        self.require_present()
        if self._state is State.DEAD:
            raise self._dead_error()

    def _dead_error(self) -> KernelDead:
        return KernelDead(f"the kernel has ended: {self._cause_of_death}")

    async def _step(self, step: Callable[[], Awaitable[T]], verb: str) -> T:
        """Run `step` under the lock, and to its end even if the caller is cancelled."""

        async def locked() -> T:
            async with self._lock:
                with on_host(f"{verb} the kernel"):
                    return await step()

        return await aio.uninterrupted(locked())

    def _mark_dead(self, cause: str, exit_code: int, state: State = State.DEAD) -> None:
        if self._state not in (State.DEAD, State.REMOVED):
            self._cause_of_death, self._exit_code = cause, exit_code
        self._move(state)

    def _move(self, state: State) -> None:
        """A removal alone does not wait for the lock. A step that it overtakes then moves nothing."""
        if self._state not in (state, State.REMOVED):
            assert state in MOVES[self._state], f"{self._state} cannot become {state}"
            self._state = state
            self._on_move()
            self.changes.notify()

    def _on_move(self) -> None:
        """Called after each change of state."""
