"""How a kernel's guest is reached, whether it is awake or not."""

import abc
import contextlib
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from warmcell._util import aio
from warmcell.errors import KernelDead, LinkError, on_host
from warmcell.kernel.lifecycle import State
from warmcell.kernel.status import KernelStatus
from warmcell.kernel.supervisor import Supervisor
from warmcell.link.link import Link
from warmcell_guest.shared import calls
from warmcell_guest.shared.requests import Call
from warmcell_guest.shared.wire import Capability

T = TypeVar("T")


class KernelAccess(KernelStatus, abc.ABC):
    """The part of Kernel that talks to its agent, and takes no step but to wake it."""

    _supervisor: Supervisor

    async def interrupt(self) -> None:
        """Interrupt the cell that is running, and every shell command."""
        self._interrupts += 1
        self.changes.notify()
        await self.signal(signal.SIGINT)

    async def interrupt_cell(self) -> None:
        """Interrupt the cell that `execute` has sent, and spare the processes that were there before it."""
        if self._state is State.SUSPENDED and not self._process.activity.pending:
            return
        async with self.awake() as link:
            can_spare = link.supports(Capability.CELLS)
            await link.call(calls.InterruptCell() if can_spare else calls.Signal(number=int(signal.SIGINT)))

    async def signal(self, number: int = signal.SIGINT) -> None:
        """Signal ipykernel's process group. SIGINT does not wake a kernel that sleeps between cells."""
        if number != signal.SIGINT or self._state is not State.SUSPENDED or self._process.activity.pending:
            await self.call(calls.Signal(number=int(number)))

    async def cpu_seconds(self) -> float:
        """What the user's processes have used."""
        return await self.call_if_running(calls.CpuSeconds()) or 0

    async def call_if_running(self, request: Call[T]) -> T | None:
        """Ask its agent, or give None if the kernel is not running. Asking does not count as use."""
        async with self.held():
            if self._state is not State.RUNNING:
                return None
        return await self._process.link.call(request)

    async def call(self, request: Call[T]) -> T:
        """Wake the kernel, and ask its agent."""
        async with self.awake() as link:
            return await link.call(request)

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        """Keep the kernel as it is until the block ends, unless the block calls this to wake it."""

        async def wake() -> None:
            if self._state is State.SUSPENDED:
                with on_host("resume the kernel"):
                    await aio.uninterrupted(self._wake())

        async with self._lock:
            self._require_alive()
            self._supervisor.require_authority()
            yield wake

    @contextlib.asynccontextmanager
    async def awake(self) -> AsyncIterator[Link]:
        """The Link, for one call or one new stream, which must come before the block awaits anything else.

        The lock is not held while the agent works, so a slow call holds up no message and no interrupt.
        A suspend waits for its answer.
        """
        async with self.held() as wake:
            await wake()
        self.touch()
        try:
            yield self._process.link
        except LinkError as error:
            raise KernelDead(f"the kernel has ended: {error}") from error

    @abc.abstractmethod
    async def _wake(self) -> None:
        """Resume it, if it is suspended. The caller holds the lock."""
