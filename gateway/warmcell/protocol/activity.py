"""What a kernel is doing, as far as its messages show.

`execution_state` cannot say: every control or subshell request ends in an `idle` of its own, even in
the middle of a cell. So each request is followed from when we send it until its own `idle`
and its reply, which travel on different lanes.
"""

import dataclasses
import time
from collections.abc import Callable
from typing import Annotated

import msgspec

from warmcell.errors import LimitExceeded
from warmcell.protocol.message import Message
from warmcell_guest.shared.wire import Lane

MAX_PENDING = 10_000
MAX_REQUEST_HEADER = 2048
MAX_COMMS = 20_000

# These ask about the kernel without using it, so they do not keep it awake.
POLLS = {"kernel_info_request", "comm_info_request", "usage_request"}

_DROPPED_AFTER = 10.0
_Name = Annotated[str, msgspec.Meta(max_length=256)]


class Status(msgspec.Struct):
    execution_state: str


class _Comm(msgspec.Struct):
    comm_id: _Name
    target_name: _Name = ""


@dataclasses.dataclass(slots=True)
class Request:
    header: bytes
    type: str
    lane: Lane
    begun: bool = False
    idle: bool = False
    replied: bool = False
    sent: float = dataclasses.field(default_factory=time.time)
    route: list[bytes] = dataclasses.field(default_factory=list)  # of its reply

    @property
    def client(self) -> bytes | None:
        """The id of the client that sent it."""
        return self.route[0] if self.route else None


class Activity:
    def __init__(self, on_cell: Callable[[float], None]) -> None:
        """`on_cell` is told how many seconds each cell took."""
        self._on_cell = on_cell
        self.pending: dict[str, Request] = {}
        self.comms: dict[str, str] = {}
        self.touch()

    def touch(self) -> None:
        self.last_seen = time.time()
        self._last_tick = time.monotonic()

    @property
    def quiet_for(self) -> float:
        return time.monotonic() - self._last_tick

    @property
    def working(self) -> list[Request]:
        return [
            request
            for request in self.pending.values()
            if request.begun and not request.idle and request.type not in POLLS
        ]

    @property
    def occupied(self) -> bool:
        """Whether a request is running, or about to. One that has not begun for long has been dropped."""
        waiting = any(not request.begun for request in self.pending.values())
        return bool(self.working) or (waiting and self.quiet_for < _DROPPED_AFTER)

    def sending(self, message: Message) -> None:
        if len(self.pending) >= MAX_PENDING and message.lane is Lane.SHELL:
            raise LimitExceeded(f"the kernel already has {MAX_PENDING} requests waiting; let it catch up")
        if len(message.header) + sum(map(len, message.route)) > MAX_REQUEST_HEADER:  # we keep both
            raise LimitExceeded(f"a request's header may hold {MAX_REQUEST_HEADER} bytes")
        self._follow_comms(message)
        if message.lane is not Lane.STDIN and len(self.pending) < 2 * MAX_PENDING:
            needs_no_reply = not message.type.endswith("_request")
            self.pending[message.id] = Request(
                message.header, message.type, message.lane, replied=needs_no_reply, route=message.route
            )
        if message.type not in POLLS:
            self.touch()

    def received(self, message: Message) -> None:
        request = self.pending.get(message.parent_id or "")
        if request:
            if message.type == "status":
                request.begun, request.idle = True, message.read(Status).execution_state == "idle"
            request.replied |= message.lane is request.lane
            if request.idle and request.replied:
                del self.pending[message.parent_id or ""]
                if request.type == "execute_request":
                    self._on_cell(time.time() - request.sent)
        self._follow_comms(message)
        is_poll = request.type in POLLS if request else message.type.replace("_reply", "_request") in POLLS
        if not is_poll:
            self.touch()

    def _follow_comms(self, message: Message) -> None:
        if message.type == "comm_open" and len(self.comms) < MAX_COMMS:
            comm = message.read(_Comm)
            self.comms[comm.comm_id] = comm.target_name
        elif message.type == "comm_close":
            self.comms.pop(message.read(_Comm).comm_id, None)
