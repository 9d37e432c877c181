"""The lifecycle, written once for the provisioner, the gateway and the command."""

import asyncio
import contextlib
import functools
import logging
import signal
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path
from typing import Self, TypeVar

import msgspec

from warmcell._util import aio, scratch
from warmcell.bundle import layout
from warmcell.bundle.layout import Renewal, SnapshotInfo
from warmcell.errors import KernelDead, LinkError, Unavailable, WarmcellError, on_host
from warmcell.image.template import Template
from warmcell.kernel import idle
from warmcell.kernel.kernel_process import SHUTDOWN_TIMEOUT, KernelProcess
from warmcell.kernel.lifecycle import MOVES, State
from warmcell.kernel.subscribers import Subscribers
from warmcell.kernel.supervisor import Supervisor
from warmcell.link.link import Link
from warmcell.protocol.message import Message
from warmcell_guest.shared.wire import Lane

T = TypeVar("T")

log = logging.getLogger(__name__)

SUSPEND_GRACE = 3.0  # for requests under way to finish before they are frozen
RESTART_GRACE = 2.0  # for ipykernel to close the user's files


class Kernel:
    """Every change of state happens under one lock, and runs to its end even if its caller is cancelled."""

    def __init__(
        self,
        template: Template,
        *,
        idle_suspend: float = 0,
        env: Mapping[str, str] | None = None,
        id: str | None = None,
        folder: Path | None = None,
        supervisor: Supervisor | None = None,
    ) -> None:
        self.id = id or str(uuid.uuid4())
        self.template = template
        self.idle_suspend = idle_suspend
        self.env = dict(env or {})
        self.share_with: str | None = None  # the id of a client that shares a folder with it
        self.state = State.STARTING
        self.cause_of_death = ""
        self.exit_code = 0
        self.removed = False  # dead for good, with its files gone
        self.released = False  # left on disk for another process
        self.memory_lost = False  # and no client has been told yet
        self.changes = aio.Notifier()
        self.subscribers = Subscribers()
        self.turn = asyncio.Lock()  # for callers that want their cells to run one at a time
        self.folder = folder or scratch.new_folder(template.home)
        self._supervisor = supervisor or Supervisor()
        self.process = self._new_process()
        self._lock = asyncio.Lock()
        self._watchers: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.remove()

    @property
    def execution_state(self) -> str:
        """In Jupyter's terms, where a suspended kernel is idle."""
        if self.state in (State.STARTING, State.DEAD):
            return self.state.value
        in_a_cell = any(request.lane is Lane.SHELL for request in self.process.activity.working)
        return "busy" if in_a_cell and self.state is State.RUNNING else "idle"

    @property
    def in_use(self) -> bool:
        return self._lock.locked() or self.turn.locked() or self.process.occupied

    async def start(self) -> None:
        """If this fails or is cancelled, nothing is left behind."""
        await self._first(self._begin, queue=self.process.machine is None)

    async def stand_by(self) -> None:
        """Get as far as a kernel can with no identity, so that `start` is quick. Fails as `start` does."""
        await self._first(self.process.stand_by, queue=True)

    async def warm_up(self) -> None:
        """After `stand_by`: run the recipe's `on_spare` hook. Fails as `start` does."""
        await self._first(self.process.warm_up, queue=False)

    def load(self, snapshot: SnapshotInfo | None) -> None:
        """Instead of `start`: take up what is in the folder. With no memento, only the files are there."""
        self.process, self.memory_lost = self._new_process(snapshot), snapshot is None
        self._move(State.SUSPENDED)

    async def suspend(self, grace: float = SUSPEND_GRACE) -> None:
        """A cell that is still running after `grace` seconds is frozen until the kernel resumes."""

        async def step() -> None:
            self._require_alive()
            if self.state is State.RUNNING:
                await self._settle(grace)
                await self._suspend()

        await self._step(step, "suspend")

    async def suspend_if_idle(self, period: float) -> bool:
        process = self.process

        async def step() -> bool:
            # Only now can nothing be sent: a message may have come while we waited for the lock.
            if (
                process is not self.process
                or self.state is not State.RUNNING
                or not idle.is_idle(process, period)
            ):
                return False
            await self._suspend()
            return True

        return await self._step(step, "suspend")

    async def resume(self) -> None:
        await self._step(self._wake, "resume")

    async def recovered(self) -> None:
        """Wait, if it has died and is about to be restarted."""
        await self.changes.until(
            lambda: (
                not (self.state is State.DEAD or self.process.over)
                or self.removed
                or self.released
                or not self._supervisor.restarts
            ),
        )

    async def restart(self, *, if_dead: bool = False) -> None:
        """Begin a new life, with new memory and the same files."""

        async def step() -> None:
            self.require_present()
            if if_dead and self.state is not State.DEAD:
                return
            await self._save_files()
            await self._supervisor.admit()
            self._move(State.STARTING)
            await self.process.shut_down(RESTART_GRACE)
            self.memory_lost &= if_dead  # whoever asks for a restart needs no telling
            await self._begin(new_process=True)

        await self._step(step, "restart")

    async def copy_to(self, folder: Path, kernel_id: str, renewal: Renewal) -> SnapshotInfo:
        """Fill `folder` for `load` or `replace_with`. A suspended kernel is not woken."""

        async def step() -> SnapshotInfo:
            if not self.process.snapshot:
                await self._wake()
                await self._settle(SUSPEND_GRACE)
            self._require_alive()
            async with self._reaping():
                return await self.process.copy_to(folder, kernel_id, renewal)

        return await self._step(step, "copy")

    async def replace_with(self, snapshot: SnapshotInfo, folder: Path) -> None:
        """Drop this life and its files for the suspended one in `folder`, a subfolder of ours.

        Nothing is given up until the new state has been recorded. From then on it stands,
        and whatever cuts the rest short only leaves its files to be moved later.
        """
        snapshot = msgspec.structs.replace(snapshot, staged_in=folder.name)

        async def step() -> None:
            self.require_present()
            await self._install()
            await self._supervisor.keep(snapshot)
            self._move(State.STARTING)
            await self.process.close()
            self._tell_cells(KernelDead("the kernel was rolled back"))
            self.load(snapshot)
            with contextlib.suppress(OSError):
                await self._install()

        await self._step(step, "roll back")

    async def shut_down(self, grace: float = 0) -> None:
        """End this life, but keep the files for a restart. A suspended kernel is not woken."""

        async def step() -> None:
            if self.state is not State.DEAD and not self.released:
                self.process.require_disk()
                await self._install()
                await self.process.shut_down(grace)
                self._mark_dead("it was shut down", 0)

        await self._step(step, "shut down")

    async def release(self) -> str | None:
        """Leave the kernel on disk, suspended at once. If it loses its memory instead, say why."""

        async def step() -> str | None:
            loss = None
            try:
                if self.state is State.RUNNING:
                    await self._suspend()
            except Exception as error:
                loss = str(error)
                await self.process.shut_down(RESTART_GRACE)
            self.released = True
            self._watch()
            await self.process.close()
            self.subscribers.close("the gateway is stopping")
            self.changes.notify()
            return loss

        async def stop_waiting_for_room(process: KernelProcess) -> None:
            await process.link.changes.until(lambda: process.waiting_for)
            process.link.close(f"it was waiting for {process.waiting_for}")

        watcher = aio.spawn(stop_waiting_for_room(self.process))
        try:
            return await self._step(step, "suspend")
        finally:
            watcher.cancel()

    async def remove(self) -> None:
        """End the kernel and remove its files, without waiting for the guest. Idempotent."""

        async def step() -> None:
            await self.process.close()
            if self.state is not State.DEAD:
                self._mark_dead("it was stopped", 0)
            self.subscribers.close("the kernel was stopped")
            self.changes.notify()
            await self._supervisor.remove(self.folder)

        self.removed = True
        self.process.link.close("it was stopped")  # fails whichever step is waiting for the guest
        await self._step(step, "stop")

    async def cpu_seconds(self) -> float:
        """Of the user's processes, while it is running. Asking neither wakes it nor counts as use."""
        async with self.held():
            if self.state is not State.RUNNING:
                return 0
        return await self.process.link.ask("cpu_seconds", float)

    async def signal(self, number: int = signal.SIGINT) -> None:
        """Signal the kernel's process group. Interrupting a kernel that sleeps between cells does nothing."""
        if number == signal.SIGINT and self.state is State.SUSPENDED and not self.process.activity.pending:
            return
        async with self.awake() as link:
            await link.call("signal", number=int(number))

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        """Until the block ends the kernel stays as it is, unless the block calls this to wake it."""

        async def wake() -> None:
            if self.state is State.SUSPENDED:
                with self._doing("resume"):
                    await aio.uninterrupted(self._wake())

        async with self._lock:
            self._require_alive()
            yield wake

    @contextlib.asynccontextmanager
    async def awake(self) -> AsyncIterator[Link]:
        """The Link, for one call to the agent, which must be the first thing that the block awaits.

        The lock is not held while the agent works, so a slow call holds up no message and no interrupt.
        A suspend waits for its answer.
        """
        async with self.held() as wake:
            await wake()
        self.process.activity.touch()
        try:
            yield self.process.link
        except LinkError as error:
            raise KernelDead(f"the kernel has ended: {error}") from error

    def deliver(self, *messages: Message) -> None:
        for message in messages:
            self.subscribers.deliver(message)

    async def _step(self, step: Callable[[], Awaitable[T]], verb: str) -> T:
        async def locked() -> T:
            async with self._lock:
                with self._doing(verb):
                    return await step()

        return await aio.uninterrupted(locked())

    def _doing(self, verb: str) -> contextlib.AbstractContextManager[None]:
        return on_host(f"{verb} the kernel")

    async def _first(self, step: Callable[[], Awaitable[None]], *, queue: bool) -> None:
        try:
            await self._supervisor.admit()
            async with self._supervisor.turn_to_start() if queue else contextlib.nullcontext():
                await self._step(step, "start")
        except BaseException:
            await self.remove()
            raise

    async def _begin(self, *, new_process: bool = False) -> None:
        """With `new_life`, in the place of one that has ended. That waits its turn among other starts."""
        try:
            async with self._supervisor.turn_to_start() if new_process else contextlib.nullcontext():
                if self.removed:
                    raise KernelDead("it was stopped")
                with self._doing("start"), self._supervisor.timing("start"):
                    if new_process:
                        self.process = self._new_process()
                    await self.process.begin(self.env, self.share_with)
        except Exception as error:
            await self.process.kill()
            self._mark_dead(f"it could not start: {error}", 1)
            self.require_present()  # if it was stopped meanwhile, that is the cause
            raise
        self._move(State.RUNNING)
        # ipykernel said this once, before the snapshot, and Jupyter Server relies on hearing it.
        self.deliver(self.process.messages.status("starting"), self.process.messages.status("idle"))

    async def _save_files(self) -> None:
        """Before a restart, which is refused if the host's disk cannot take what the guest has written."""
        await self._install()
        if self.state is State.RUNNING:
            with contextlib.suppress(LinkError):  # then there is nothing more to save
                await self.process.flush(SHUTDOWN_TIMEOUT)

    async def _install(self) -> None:
        if self.process.snapshot:
            await aio.in_thread(layout.install, self.process.snapshot, self.folder)

    async def _settle(self, grace: float) -> None:
        process = self.process
        await process.link.changes.until(
            lambda: not process.activity.pending or process.over or process.waiting_for, grace
        )

    async def _suspend(self) -> None:
        async with self._reaping():
            with self._supervisor.timing("suspend"):
                await self.process.suspend()
        self._move(State.SUSPENDED)

    async def _wake(self) -> None:
        self._require_alive()
        if self.state is not State.SUSPENDED:
            return
        await self._supervisor.admit()
        if not self.process.snapshot:
            self._move(State.STARTING)
            await self._begin(new_process=True)
            return
        try:
            async with self._supervisor.turn_to_start():
                with self._supervisor.timing("resume"):
                    await self.process.resume()
        except Exception:
            self._supervisor.dismiss()
            if not self.removed and await self._reap():
                self.memory_lost = True
            self._require_alive()
            raise
        self._move(State.RUNNING)

    @contextlib.asynccontextmanager
    async def _reaping(self) -> AsyncIterator[None]:
        """Around a step that may find, or leave, the life over."""
        try:
            yield
        finally:
            if await self._reap():
                raise self._dead_error()

    async def _reap(self) -> bool:
        process = self.process
        if not (cause := process.over):
            return False
        await process.kill()
        if not self.removed:
            log.warning("kernel %s died: %s", self.id, cause)
        self._mark_dead(cause, process.link.exit.code if process.link.exit else 1)
        self._tell_cells(self._dead_error())
        return True

    def _tell_cells(self, error: WarmcellError) -> None:
        """A front end reports only that the kernel died. The cell's output is where the cause can be seen."""
        self.deliver(
            *(self.process.messages.error(error, request.header) for request in self.process.activity.working)
        )

    def _mark_dead(self, cause: str, exit_code: int) -> None:
        self.cause_of_death, self.exit_code = cause, exit_code
        self._move(State.DEAD)

    def _move(self, state: State) -> None:
        assert state in MOVES[self.state], f"{self.state} cannot become {state}"
        self.state = state
        if state in (State.SUSPENDED, State.DEAD):
            self._supervisor.dismiss()
        self._watch()
        self.changes.notify()

    def _watch(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        self._watchers = []
        if self.state is State.RUNNING and not self.released:
            chores = {
                "tidy up after": self._watch_for_death,
                "give back the memory of": self._shed_when_quiet,
                "set the clock of": self._set_clock_after_a_pause,
                "slow down": idle.doze_when_quiet,
                **({"suspend": self._suspend_when_idle} if self.idle_suspend else {}),
            }
            self._watchers = [
                aio.repeat(functools.partial(chore, self.process), f"{verb} kernel {self.id}")
                for verb, chore in chores.items()
            ]

    async def _watch_for_death(self, process: KernelProcess) -> None:
        async def step() -> None:
            if process is self.process and self.state is State.RUNNING and not self.released:
                await self._reap()

        await process.link.changes.until(lambda: process.over)
        await self._step(step, "end")

    async def _suspend_when_idle(self, process: KernelProcess) -> None:
        try:
            await idle.wait_until_idle(process, self.cpu_seconds, self.idle_suspend)
            await self.suspend_if_idle(self.idle_suspend)
        except (LinkError, KernelDead):
            await self.changes.until(lambda: False)  # its death is about to cancel us
        except WarmcellError:
            process.activity.touch()  # so that the next try is a whole period away
            raise

    async def _shed_when_quiet(self, process: KernelProcess) -> None:
        async def step() -> None:
            if process is self.process and self.state is State.RUNNING and not process.occupied:
                async with self._reaping():
                    await process.shed_freed_memory()

        await idle.wait_for_a_pause(process)
        await self._step(step, "move")

    async def _set_clock_after_a_pause(self, process: KernelProcess) -> None:
        await process.link.changes.until(lambda: process.waiting_for)
        await process.link.changes.until(lambda: not process.waiting_for)
        async with self.awake() as link:
            await link.call("wake", now_ns=time.time_ns())

    def _new_process(self, snapshot: SnapshotInfo | None = None) -> KernelProcess:
        return KernelProcess(
            self.id, self.template, self.folder, self.subscribers, self._supervisor, snapshot
        )

    def require_present(self) -> None:
        if self.released:
            raise Unavailable("the gateway is stopping; the kernel will be there when it is back")
        if self.removed:
            raise self._dead_error()

    def _require_alive(self) -> None:
        self.require_present()
        if self.state is State.DEAD:
            raise self._dead_error()

    def _dead_error(self) -> KernelDead:
        return KernelDead(f"the kernel has ended: {self.cause_of_death or 'it was removed'}")
