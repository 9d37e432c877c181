"""What the routes for commands and processes take and give."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Literal

import msgspec

from warmcell.protocol.fields import Env, PathText, Script, Timeout, check_env

MAX_COMMAND = 1000  # characters of a command that describe its process


class Command(msgspec.Struct, forbid_unknown_fields=True):
    """A command for bash, to be run to its end. `cwd` is from /workspace, and `env` adds to the kernel's."""

    command: Script
    timeout: Timeout | None = None
    cwd: PathText | None = None
    env: Env = {}

    def __post_init__(self) -> None:
        check_env(self.env)


class TerminalSize(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    columns: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 80
    rows: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 24


class NewProcess(msgspec.Struct, forbid_unknown_fields=True):
    """A command for bash, to be left running. `cwd` is from /workspace, and `env` adds to the kernel's."""

    command: Script
    cwd: PathText | None = None
    env: Env = {}
    pty: bool = False
    size: TerminalSize = TerminalSize()
    stdin: bool = True  # or else it reads nothing
    timeout: Timeout | None = None  # after which it is killed. Time spent suspended does not count
    followed: bool = False  # its output is about to be read, and none may be dropped before that

    def __post_init__(self) -> None:
        check_env(self.env)


class ProcessModel(msgspec.Struct):
    id: str
    pid: int  # in the guest
    command: str  # its first MAX_COMMAND characters
    pty: bool
    started_at: str
    exit_code: int | None  # None while it runs; 128 and the number, for a signal
    output_bytes: int  # in all, kept or not


class Output(msgspec.Struct):
    """A piece of a process's output. `offset` counts both streams from their start, and shows any gap."""

    type: Literal["stdout", "stderr"]
    offset: int
    data: bytes


OutputSink = Callable[[Output], Awaitable[None]]


class OutputQuery(msgspec.Struct):
    offset: Annotated[int, msgspec.Meta(ge=0, lt=2**53)] = 0
    follow: bool = False  # until the process ends


class InputQuery(msgspec.Struct):
    close: bool = False  # stdin, after this
