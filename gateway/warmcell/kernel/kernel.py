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

from warmcell import waiting
from warmcell.errors import KernelDead, LinkError, Unavailable, WarmcellError, on_host
from warmcell.image.template import Template
from warmcell.kernel import idle
from warmcell.kernel import memento as mementos
from warmcell.kernel.clients import Clients
from warmcell.kernel.keeper import Keeper
from warmcell.kernel.life import HALT_PATIENCE, Life
from warmcell.kernel.lifecycle import MOVES, State
from warmcell.kernel.memento import Memento, Renewal
from warmcell.machine import scratch
from warmcell.machine.link import Link
from warmcell.message import Message
from warmcell_guest.wire import Lane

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
        keeper: Keeper | None = None,
    ) -> None:
        self.id = id or str(uuid.uuid4())
        self.template = template
        self.idle_suspend = idle_suspend
        self.env = dict(env or {})
        self.share_with: str | None = None  # the id of a client that shares a folder with it
        self.state = State.STARTING
        self.cause_of_death = ""
        self.exit_code = 0
        self.stopped = False  # dead for good, with its files gone
        self.retired = False  # left on disk for another process
        self.memory_lost = False  # and no client has been told yet
        self.changes = waiting.Changes()
        self.clients = Clients()
        self.turn = asyncio.Lock()  # for callers that want their cells to run one at a time
        self.folder = folder or scratch.new_folder(template.home)
        self._keeper = keeper or Keeper()
        self.life = self._new_life()
        self._lock = asyncio.Lock()
        self._watchers: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    @property
    def execution_state(self) -> str:
        """In Jupyter's terms, where a suspended kernel is idle."""
        if self.state in (State.STARTING, State.DEAD):
            return self.state.value
        in_a_cell = any(request.lane is Lane.SHELL for request in self.life.activity.working)
        return "busy" if in_a_cell and self.state is State.RUNNING else "idle"

    @property
    def in_use(self) -> bool:
        return self._lock.locked() or self.turn.locked() or self.life.occupied

    async def start(self) -> None:
        """If this fails or is cancelled, nothing is left behind."""
        await self._first(self._begin, queue=self.life.machine is None)

    async def stand_by(self) -> None:
        """Get as far as a kernel can with no identity, so that `start` is quick. Fails as `start` does."""
        await self._first(self.life.stand_by, queue=True)

    async def warm_up(self) -> None:
        """After `stand_by`: run the recipe's `on_spare` hook. Fails as `start` does."""
        await self._first(self.life.warm_up, queue=False)

    def revive(self, memento: Memento | None) -> None:
        """Instead of `start`: take up what is in the folder. With no memento, only the files are there."""
        self.life, self.memory_lost = self._new_life(memento), memento is None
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
        life = self.life

        async def step() -> bool:
            # Only now can nothing be sent: a message may have come while we waited for the lock.
            if life is not self.life or self.state is not State.RUNNING or not idle.is_idle(life, period):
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
                not (self.state is State.DEAD or self.life.over)
                or self.stopped
                or self.retired
                or not self._keeper.restarts
            ),
        )

    async def restart(self, *, if_dead: bool = False) -> None:
        """Begin a new life, with new memory and the same files."""

        async def step() -> None:
            self.require_present()
            if if_dead and self.state is not State.DEAD:
                return
            await self._save_files()
            await self._keeper.admit()
            self._move(State.STARTING)
            await self.life.halt(RESTART_GRACE)
            self.memory_lost &= if_dead  # whoever asks for a restart needs no telling
            await self._begin(new_life=True)

        await self._step(step, "restart")

    async def copy_to(self, folder: Path, kernel_id: str, renewal: Renewal) -> Memento:
        """Fill `folder` for `revive` or `replace_with`. A suspended kernel is not woken."""

        async def step() -> Memento:
            if not self.life.memento:
                await self._wake()
                await self._settle(SUSPEND_GRACE)
            self._require_alive()
            async with self._mortal():
                return await self.life.copy_to(folder, kernel_id, renewal)

        return await self._step(step, "copy")

    async def replace_with(self, memento: Memento, folder: Path) -> None:
        """Drop this life and its files for the suspended one in `folder`, a subfolder of ours.

        Nothing is given up until the new state has been recorded. From then on it stands,
        and whatever cuts the rest short only leaves its files to be moved later.
        """
        memento = msgspec.structs.replace(memento, staged_in=folder.name)

        async def step() -> None:
            self.require_present()
            await self._install()
            await self._keeper.keep(memento)
            self._move(State.STARTING)
            await self.life.let_go()
            self._tell_cells(KernelDead("the kernel was rolled back"))
            self.revive(memento)
            with contextlib.suppress(OSError):
                await self._install()

        await self._step(step, "roll back")

    async def halt(self, grace: float = 0) -> None:
        """End this life, but keep the files for a restart. A suspended kernel is not woken."""

        async def step() -> None:
            if self.state is not State.DEAD and not self.retired:
                self.life.require_disk()
                await self._install()
                await self.life.halt(grace)
                self._die("it was shut down", 0)

        await self._step(step, "shut down")

    async def retire(self) -> str | None:
        """Leave the kernel on disk, suspended at once. If it loses its memory instead, say why."""

        async def step() -> str | None:
            loss = None
            try:
                if self.state is State.RUNNING:
                    await self._suspend()
            except Exception as error:
                loss = str(error)
                await self.life.halt(RESTART_GRACE)
            self.retired = True
            self._watch()
            await self.life.let_go()
            self.clients.close("the gateway is stopping")
            self.changes.notify()
            return loss

        async def stop_waiting_for_room(life: Life) -> None:
            await life.link.changes.until(lambda: life.waiting_for)
            life.link.close(f"it was waiting for {life.waiting_for}")

        watcher = waiting.spawn(stop_waiting_for_room(self.life))
        try:
            return await self._step(step, "suspend")
        finally:
            watcher.cancel()

    async def stop(self) -> None:
        """End the kernel and remove its files, without waiting for the guest. Idempotent."""

        async def step() -> None:
            await self.life.let_go()
            if self.state is not State.DEAD:
                self._die("it was stopped", 0)
            self.clients.close("the kernel was stopped")
            self.changes.notify()
            await self._keeper.remove(self.folder)

        self.stopped = True
        self.life.link.close("it was stopped")  # fails whichever step is waiting for the guest
        await self._step(step, "stop")

    async def cpu_seconds(self) -> float:
        """Of the user's processes, while it is running. Asking neither wakes it nor counts as use."""
        async with self.held():
            if self.state is not State.RUNNING:
                return 0
        return await self.life.link.ask("cpu_seconds", float)

    async def signal(self, number: int = signal.SIGINT) -> None:
        """Signal the kernel's process group. Interrupting a kernel that sleeps between cells does nothing."""
        if number == signal.SIGINT and self.state is State.SUSPENDED and not self.life.activity.pending:
            return
        async with self.awake() as link:
            await link.call("signal", number=int(number))

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        """Until the block ends the kernel stays as it is, unless the block calls this to wake it."""

        async def wake() -> None:
            if self.state is State.SUSPENDED:
                with self._doing("resume"):
                    await waiting.uninterrupted(self._wake())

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
        self.life.activity.touch()
        try:
            yield self.life.link
        except LinkError as error:
            raise KernelDead(f"the kernel has ended: {error}") from error

    def say(self, *messages: Message) -> None:
        for message in messages:
            self.clients.deliver(message)

    async def _step(self, step: Callable[[], Awaitable[T]], verb: str) -> T:
        async def locked() -> T:
            async with self._lock:
                with self._doing(verb):
                    return await step()

        return await waiting.uninterrupted(locked())

    def _doing(self, verb: str) -> contextlib.AbstractContextManager[None]:
        return on_host(f"{verb} the kernel")

    async def _first(self, step: Callable[[], Awaitable[None]], *, queue: bool) -> None:
        try:
            await self._keeper.admit()
            async with self._keeper.turn_to_start() if queue else contextlib.nullcontext():
                await self._step(step, "start")
        except BaseException:
            await self.stop()
            raise

    async def _begin(self, *, new_life: bool = False) -> None:
        """With `new_life`, in the place of one that has ended. That waits its turn among other starts."""
        try:
            async with self._keeper.turn_to_start() if new_life else contextlib.nullcontext():
                if self.stopped:
                    raise KernelDead("it was stopped")
                with self._doing("start"), self._keeper.timing("start"):
                    if new_life:
                        self.life = self._new_life()
                    await self.life.begin(self.env, self.share_with)
        except Exception as error:
            await self.life.end()
            self._die(f"it could not start: {error}", 1)
            self.require_present()  # if it was stopped meanwhile, that is the cause
            raise
        self._move(State.RUNNING)
        # ipykernel said this once, before the snapshot, and Jupyter Server relies on hearing it.
        self.say(self.life.voice.status("starting"), self.life.voice.status("idle"))

    async def _save_files(self) -> None:
        """Before a restart, which is refused if the host's disk cannot take what the guest has written."""
        await self._install()
        if self.state is State.RUNNING:
            with contextlib.suppress(LinkError):  # then there is nothing more to save
                await self.life.flush(HALT_PATIENCE)

    async def _install(self) -> None:
        if self.life.memento:
            await waiting.in_thread(mementos.install, self.life.memento, self.folder)

    async def _settle(self, grace: float) -> None:
        life = self.life
        await life.link.changes.until(
            lambda: not life.activity.pending or life.over or life.waiting_for, grace
        )

    async def _suspend(self) -> None:
        async with self._mortal():
            with self._keeper.timing("suspend"):
                await self.life.suspend()
        self._move(State.SUSPENDED)

    async def _wake(self) -> None:
        self._require_alive()
        if self.state is not State.SUSPENDED:
            return
        await self._keeper.admit()
        if not self.life.memento:
            self._move(State.STARTING)
            await self._begin(new_life=True)
            return
        try:
            async with self._keeper.turn_to_start():
                with self._keeper.timing("resume"):
                    await self.life.resume()
        except Exception:
            self._keeper.release()
            if not self.stopped and await self._bury():
                self.memory_lost = True
            self._require_alive()
            raise
        self._move(State.RUNNING)

    @contextlib.asynccontextmanager
    async def _mortal(self) -> AsyncIterator[None]:
        """Around a step that may find, or leave, the life over."""
        try:
            yield
        finally:
            if await self._bury():
                raise self._obituary()

    async def _bury(self) -> bool:
        life = self.life
        if not (cause := life.over):
            return False
        await life.end()
        if not self.stopped:
            log.warning("kernel %s died: %s", self.id, cause)
        self._die(cause, life.link.exit.code if life.link.exit else 1)
        self._tell_cells(self._obituary())
        return True

    def _tell_cells(self, error: WarmcellError) -> None:
        """A front end reports only that the kernel died. The cell's output is where the cause can be seen."""
        self.say(*(self.life.voice.error(error, request.header) for request in self.life.activity.working))

    def _die(self, cause: str, exit_code: int) -> None:
        self.cause_of_death, self.exit_code = cause, exit_code
        self._move(State.DEAD)

    def _move(self, state: State) -> None:
        assert state in MOVES[self.state], f"{self.state} cannot become {state}"
        self.state = state
        if state in (State.SUSPENDED, State.DEAD):
            self._keeper.release()
        self._watch()
        self.changes.notify()

    def _watch(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        self._watchers = []
        if self.state is State.RUNNING and not self.retired:
            chores = {
                "tidy up after": self._watch_for_death,
                "give back the memory of": self._shed_when_quiet,
                "set the clock of": self._set_clock_after_a_pause,
                "slow down": idle.doze_when_quiet,
                **({"suspend": self._suspend_when_idle} if self.idle_suspend else {}),
            }
            self._watchers = [
                waiting.repeat(functools.partial(chore, self.life), f"{verb} kernel {self.id}")
                for verb, chore in chores.items()
            ]

    async def _watch_for_death(self, life: Life) -> None:
        async def step() -> None:
            if life is self.life and self.state is State.RUNNING and not self.retired:
                await self._bury()

        await life.link.changes.until(lambda: life.over)
        await self._step(step, "end")

    async def _suspend_when_idle(self, life: Life) -> None:
        try:
            await idle.wait_until_idle(life, self.cpu_seconds, self.idle_suspend)
            await self.suspend_if_idle(self.idle_suspend)
        except (LinkError, KernelDead):
            await self.changes.until(lambda: False)  # its death is about to cancel us
        except WarmcellError:
            life.activity.touch()  # so that the next try is a whole period away
            raise

    async def _shed_when_quiet(self, life: Life) -> None:
        async def step() -> None:
            if life is self.life and self.state is State.RUNNING and not life.occupied:
                async with self._mortal():
                    await life.shed_freed_memory()

        await idle.wait_for_a_pause(life)
        await self._step(step, "move")

    async def _set_clock_after_a_pause(self, life: Life) -> None:
        await life.link.changes.until(lambda: life.waiting_for)
        await life.link.changes.until(lambda: not life.waiting_for)
        async with self.awake() as link:
            await link.call("wake", now_ns=time.time_ns())

    def _new_life(self, memento: Memento | None = None) -> Life:
        return Life(self.id, self.template, self.folder, self.clients, self._keeper, memento)

    def require_present(self) -> None:
        if self.retired:
            raise Unavailable("the gateway is stopping; the kernel will be there when it is back")
        if self.stopped:
            raise self._obituary()

    def _require_alive(self) -> None:
        self.require_present()
        if self.state is State.DEAD:
            raise self._obituary()

    def _obituary(self) -> KernelDead:
        return KernelDead(f"the kernel has ended: {self.cause_of_death or 'it was stopped'}")
