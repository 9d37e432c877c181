"""A kernel's states, and the moves between them.

starting ──► running ⇄ suspended
    ▲           │          │
    └─ restart ─┴── dead ◄─┘

A fork, a rollback and a kernel that a gateway finds on disk go from starting straight to suspended.
"""

import enum


class State(enum.StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    SUSPENDED = "suspended"
    DEAD = "dead"


MOVES = {
    State.STARTING: {State.RUNNING, State.SUSPENDED, State.DEAD},
    State.RUNNING: {State.SUSPENDED, State.STARTING, State.DEAD},
    State.SUSPENDED: {State.RUNNING, State.STARTING, State.DEAD},
    State.DEAD: {State.STARTING},
}
