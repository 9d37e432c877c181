"""What can be asked of a kernel without waking it."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import Final

from warmcell.bundle.keys import DataKey
from warmcell.errors import WarmcellError
from warmcell.image.template import Template
from warmcell.kernel.kernel_process import KernelProcess
from warmcell.kernel.lifecycle import Lifecycle, State
from warmcell.kernel.shared_memory import SharedMemory
from warmcell.kernel.subscribers import Subscriber, Subscribers
from warmcell.machine.base import Usage
from warmcell.protocol.factory import MessageFactory
from warmcell.protocol.message import Message
from warmcell_guest.shared.wire import Lane

MAX_COMMANDS = 16  # that run at once; the rest wait


class KernelStatus(Lifecycle):
    """The part of Kernel that takes no lock and no step."""

    _key: DataKey
    _env: dict[str, str]
    _process: KernelProcess
    _subscribers: Subscribers

    def __init__(self, template: Template, folder: Path) -> None:
        super().__init__()
        self.folder: Final = folder
        self.cell_turn: Final = asyncio.Lock()  # for callers that want their cells to run one at a time
        self.command_turn: Final = asyncio.Semaphore(MAX_COMMANDS)
        self.install_turn: Final = asyncio.Lock()
        self._template = template
        self._memory_lost = False
        self._restarted = False
        self._interrupts = 0

    @property
    def id(self) -> str:
        return self._key.kernel_id

    @property
    def template(self) -> Template:
        """What its current process began from. Only a restart or a rollback changes it."""
        return self._template

    @property
    def key(self) -> DataKey:
        return self._key

    @property
    def env(self) -> Mapping[str, str]:
        return self._env

    @property
    def process(self) -> KernelProcess:
        """The current ipykernel process. It is for this package alone."""
        return self._process

    @property
    def messages(self) -> MessageFactory:
        """Makes messages in the name of the current process."""
        return self._process.messages

    @property
    def execution_state(self) -> str:
        """The state in Jupyter's terms, where a suspended kernel is idle."""
        if self._state.public in ("starting", "dead"):
            return self._state.public
        in_a_cell = any(request.lane is Lane.SHELL for request in self._process.activity.working)
        return "busy" if in_a_cell and self._state is State.RUNNING else "idle"

    @property
    def has_died(self) -> bool:
        """Whether it is dead, or is about to be found so."""
        return self._state is State.DEAD or bool(self._process.over)

    @property
    def memory_lost(self) -> bool:
        """Whether its memory was lost, and no client has been told."""
        return self._memory_lost

    @property
    def restarted(self) -> bool:
        """Whether it has begun again unasked, and no cell's result has said so."""
        return self._restarted

    @property
    def interrupts(self) -> int:
        """How often `interrupt` has been called."""
        return self._interrupts

    @property
    def is_working(self) -> bool:
        """Whether ipykernel is at work on a request, or a client is following a process."""
        return bool(self._process.activity.working) or self._process.link.has_streams

    @property
    def has_work(self) -> bool:
        """Whether a cell, an install, a request or a stream is under way."""
        return self.cell_turn.locked() or self.install_turn.locked() or self._process.occupied

    @property
    def in_use(self) -> bool:
        """Whether it has work, or is in a step of its lifecycle."""
        return self._lock.locked() or self.has_work

    @property
    def last_seen(self) -> float:
        """When it was last used, as a Unix time."""
        return self._process.activity.last_seen

    @property
    def quiet_for(self) -> float:
        return self._process.activity.quiet_for

    @property
    def waiting_for(self) -> str | None:
        """What its VM is paused for, if it is."""
        return self._process.waiting_for

    @property
    def suspended_bytes(self) -> int:
        """The size of its snapshot, or 0 if it has none."""
        return self._process.snapshot.size if self._process.snapshot else 0

    @property
    def bases(self) -> dict[str, int]:
        """The size on disk of each base snapshot that it holds, by id."""
        storage = self._process.storage
        return {base.id: base.size for base in (storage.base, storage.base_for_forks) if base}

    @property
    def shared_memory(self) -> SharedMemory | None:
        """What its VM maps, if that is not its template's."""
        return self._process.storage.memory

    @property
    def vmm_pid(self) -> int:
        assert self._process.machine is not None
        return self._process.machine.jail.pid

    def vmm_usage(self) -> Usage:
        return self._process.machine.usage() if self._process.machine else Usage()

    def is_idle(self, period: float) -> bool:
        """Whether nothing is under way, and nothing has been for `period` seconds."""
        return self.quiet_for >= period and not self._process.occupied

    def touch(self) -> None:
        """Count this moment as a use."""
        self._process.activity.touch()

    async def next_use(self) -> None:
        """Wait until the current process is used."""
        process, seen = self._process, self.last_seen
        await process.link.changes.until(lambda: process.activity.last_seen != seen)

    async def doze(self, after: float) -> None:
        """If the Link stays silent for `after` seconds, let the VM slow down until its next use."""
        await self._process.doze(after)

    def take_memory_lost(self) -> bool:
        """Say `memory_lost`, to a caller that will tell a client."""
        was_lost, self._memory_lost = self._memory_lost, False
        self._restarted |= was_lost
        return was_lost

    def take_restarted(self) -> bool:
        """Say `restarted`, to a caller that will put that in a cell's result."""
        if self._state is State.DEAD or self._state.is_final:
            return False
        restarted, self._restarted = self._restarted, False
        return restarted

    def subscribe(self, id: bytes | None = None) -> Subscriber:
        """A new client, which gets all output and the replies to its own requests."""
        return self._subscribers.add(id)

    def drop_slow_subscribers(self) -> None:
        self._subscribers.drop_full()

    def deliver(self, *messages: Message) -> None:
        for message in messages:
            self._subscribers.deliver(message)

    def _tell_cells(self, error: WarmcellError) -> None:
        """Put the cause in each running cell's output, since a front end says only that the kernel died."""
        working = self._process.activity.working
        self.deliver(*(self.messages.error(error, request.header) for request in working))
        self._abandon_requests(error)

    def _abandon_requests(self, error: WarmcellError) -> None:
        """Answer for a process that has ended, so that no client waits for ever."""
        pending = self._process.activity.pending
        for request in pending.values():
            self.deliver(*self.messages.abandoned(request, error))
        pending.clear()
