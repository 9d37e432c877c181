"""The seam beneath a Sandbox: one kernel, here or on a gateway. Used only on the background loop."""

import abc
from collections.abc import AsyncIterable
from typing import Literal, Self

from warmcell.execution import Execution, Listener
from warmcell.models import Cell, CheckpointModel, KernelModel, NewFork
from warmcell.workspace import Entry, Sink

Action = Literal["suspend", "resume", "restart", "interrupt"]


class Handle(abc.ABC):
    id: str

    @abc.abstractmethod
    async def describe(self) -> KernelModel: ...

    @abc.abstractmethod
    async def execute(self, cell: Cell, listener: Listener | None) -> Execution: ...

    @abc.abstractmethod
    async def act(self, action: Action) -> None: ...

    @abc.abstractmethod
    async def fork(self, options: NewFork) -> Self: ...

    @abc.abstractmethod
    async def stop(self) -> None: ...

    @abc.abstractmethod
    async def let_go(self) -> None:
        """Free what this handle holds, and leave the kernel be."""

    def suspend_at_exit(self, timeout: float) -> None:  # noqa: B027
        """For a kernel that outlives this process. It blocks, and does not use the loop."""

    @abc.abstractmethod
    async def checkpoint(self, name: str) -> CheckpointModel: ...

    @abc.abstractmethod
    async def checkpoints(self) -> list[CheckpointModel]: ...

    @abc.abstractmethod
    async def roll_back(self, name: str) -> None: ...

    @abc.abstractmethod
    async def delete_checkpoint(self, name: str) -> None: ...

    @abc.abstractmethod
    async def write_file(self, path: str, chunks: AsyncIterable[bytes]) -> None: ...

    @abc.abstractmethod
    async def fetch(self, path: str, write: Sink | None) -> list[Entry] | None:
        """A folder's entries; or for a file None, with its bytes given to `write` if there is one."""

    @abc.abstractmethod
    async def remove_file(self, path: str) -> None: ...
