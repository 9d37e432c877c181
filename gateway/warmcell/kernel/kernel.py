"""The lifecycle, written once for the provisioner, the gateway and the command."""

import asyncio
import contextlib
import dataclasses
import logging
import shutil
import signal
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Self

import msgspec

from warmcell import waiting
from warmcell.errors import InvalidInput, KernelDead, LimitExceeded, LinkError, WarmcellError
from warmcell.image.template import Template
from warmcell.kernel import idle
from warmcell.kernel.activity import POLLS
from warmcell.kernel.clients import Client, Clients
from warmcell.kernel.life import Life
from warmcell.kernel.lifecycle import MOVES, State
from warmcell.machine import scratch
from warmcell.machine.link import Link
from warmcell.message import Message
from warmcell_guest import wire
from warmcell_guest.wire import Lane

log = logging.getLogger(__name__)

SUSPEND_GRACE = 3.0  # for requests under way to finish before they are frozen
RESTART_GRACE = 2.0  # for ipykernel to close the user's files


class _Shutdown(msgspec.Struct):
    restart: bool = False


class Kernel:
    """Every change of state happens under one lock, and runs to its end even if its caller is cancelled."""

    def __init__(
        self,
        template: Template,
        *,
        idle_suspend: float = 0,
        env: Mapping[str, str] | None = None,
        id: str | None = None,
    ) -> None:
        self.id = id or str(uuid.uuid4())
        self.template = template
        self.state = State.STARTING
        self.cause_of_death = ""
        self.exit_code = 0
        self.stopped = False  # dead for good, with its files gone
        self.changes = waiting.Changes()
        self.clients = Clients()
        self.turn = asyncio.Lock()  # for callers that want their cells to run one at a time
        self._idle_suspend = idle_suspend
        self._env = dict(env or {})
        self._lock = asyncio.Lock()
        self._watchers: list[asyncio.Task[None]] = []
        self.folder = scratch.new_folder(template.home)
        self.life = self._new_life()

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

    async def start(self) -> None:
        """If this fails or is cancelled, nothing is left behind."""
        try:
            await self._step(self._begin)
        except BaseException:
            await self.stop()
            raise

    async def suspend(self, grace: float = SUSPEND_GRACE) -> None:
        """A cell that is still running after `grace` seconds is frozen until the kernel resumes."""

        async def step() -> None:
            self._require_alive()
            if self.state is State.RUNNING:
                life = self.life
                await life.link.changes.until(lambda: not life.activity.pending or life.over, grace)
                await self._suspend()

        await self._step(step)

    async def resume(self) -> None:
        await self._step(self._wake)

    async def restart(self) -> None:
        """Begin a new life, with new memory and the same files."""

        async def step() -> None:
            if self.stopped:
                raise self._obituary()
            self._move(State.STARTING)
            await self.life.halt(RESTART_GRACE)
            self.life = self._new_life()
            await self._begin()

        await self._step(step)

    async def halt(self, grace: float = 0) -> None:
        """End this life, but keep the files for a restart. A suspended kernel is not woken."""

        async def step() -> None:
            if self.state is not State.DEAD:
                await self.life.halt(grace)
                self._die("it was shut down", 0)

        await self._step(step)

    async def stop(self) -> None:
        """End the kernel and remove its files, without waiting for the guest. Idempotent."""

        async def step() -> None:
            await self.life.end()
            if self.state is not State.DEAD:
                self._die("it was stopped", 0)
            self.clients.close("the kernel was stopped")
            await waiting.in_thread(shutil.rmtree, self.folder, True)
            self.changes.notify()

        self.stopped = True
        self.life.link.close("it was stopped")  # fails whichever step is waiting for the guest
        await self._step(step)

    async def signal(self, number: int = signal.SIGINT) -> None:
        """Signal the kernel's process group. Interrupting a kernel that sleeps between cells does nothing."""
        if number == signal.SIGINT and self.state is State.SUSPENDED and not self.life.activity.pending:
            return
        async with self.awake() as link:
            await link.call("signal", number=int(number))

    @contextlib.asynccontextmanager
    async def awake(self) -> AsyncIterator[Link]:
        """The Link, for short calls to the agent. The kernel stays as it is until the block ends."""
        async with self._lock:
            await waiting.uninterrupted(self._wake())
            self.life.activity.touch()
            yield self.life.link

    async def send(self, client: Client, message: Message) -> None:
        """Take a client's message, waiting while the guest or the client is behind.

        It runs exactly once, or is refused with an error reply; this method does not fail.
        """
        message = dataclasses.replace(message, route=[client.id, *message.route])
        await client.room()
        try:
            if message.type == "shutdown_request":
                restart = message.read(_Shutdown).restart
                self.say(*self.life.voice.acknowledge_shutdown(message, restart))
                await self.halt(RESTART_GRACE if restart else 0)
            else:
                await self._forward(message)
        except WarmcellError as error:
            self.say(*self.life.voice.refuse(message, error))

    def say(self, *messages: Message) -> None:
        for message in messages:
            self.clients.deliver(message)

    async def _forward(self, message: Message) -> None:
        parts = message.to_parts()
        if message.lane is Lane.IOPUB:
            raise InvalidInput("clients cannot publish on iopub")
        if not wire.fits(message.lane, parts):
            limit = wire.MAX_MESSAGE[message.lane] // wire.MIB
            raise LimitExceeded(
                f"a message may hold {limit} MiB and {wire.MAX_PARTS} buffers; send less at once"
            )
        link = self.life.link
        if not link.has_room(message.lane):
            await self.resume()
            await link.changes.until(lambda: link.has_room(message.lane) or link.fault)
        async with self._lock:
            self._require_alive()
            life = self.life
            if message.type in POLLS and self._answers_poll(message):
                self.say(*life.voice.answer_poll(message, life.activity))
                return
            await waiting.uninterrupted(self._wake())
            life.activity.sending(message)
            life.link.send(message.lane, parts)

    def _answers_poll(self, poll: Message) -> bool:
        """Clients also use a poll to wait for earlier requests, so it must not overtake any."""
        is_same_as_guests = poll.type == "kernel_info_request" and not self.life.activity.pending
        return self.state is State.SUSPENDED or is_same_as_guests

    async def _step(self, step: Callable[[], Awaitable[None]]) -> None:
        async def locked() -> None:
            async with self._lock:
                await step()

        await waiting.uninterrupted(locked())

    async def _begin(self) -> None:
        try:
            if self.stopped:
                raise KernelDead("it was stopped")
            await self.life.begin(self._env)
        except Exception as error:
            await self.life.end()
            self._die(f"it could not start: {error}", 1)
            raise
        self._move(State.RUNNING)
        # ipykernel said this once, before the snapshot, and Jupyter Server relies on hearing it.
        self.say(self.life.voice.status("starting"), self.life.voice.status("idle"))

    async def _suspend(self) -> None:
        async with self._mortal():
            await self.life.suspend()
        self._move(State.SUSPENDED)

    async def _wake(self) -> None:
        self._require_alive()
        if self.state is State.SUSPENDED:
            async with self._mortal():
                await self.life.resume()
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
        # A front end reports only that the kernel died. The cell's output is where the cause can be seen.
        self.say(*(life.voice.error(self._obituary(), request.header) for request in life.activity.working))
        return True

    def _die(self, cause: str, exit_code: int) -> None:
        self.cause_of_death, self.exit_code = cause, exit_code
        self._move(State.DEAD)

    def _move(self, state: State) -> None:
        assert state in MOVES[self.state], f"{self.state} cannot become {state}"
        self.state = state
        for watcher in self._watchers:
            watcher.cancel()
        self._watchers = []
        if state is State.RUNNING:
            self._watchers.append(waiting.spawn(self._watch_for_death(self.life)))
            if self._idle_suspend:
                self._watchers.append(waiting.spawn(self._suspend_when_idle(self.life)))
        self.changes.notify()

    async def _watch_for_death(self, life: Life) -> None:
        async def step() -> None:
            if life is self.life and self.state is State.RUNNING:
                await self._bury()

        await life.link.changes.until(lambda: life.over)
        await self._step(step)

    async def _suspend_when_idle(self, life: Life) -> None:
        async def step() -> None:
            # Again, now that nothing can be sent: a message may have come while we waited for the lock.
            if life is self.life and self.state is State.RUNNING and idle.is_idle(life, self._idle_suspend):
                life.activity.pending.clear()  # ipykernel has dropped these without a word
                await self._suspend()

        while not life.over:
            try:
                await idle.wait_until_idle(life, self._idle_suspend)
                await self._step(step)
            except (LinkError, KernelDead):
                return
            except WarmcellError as error:
                log.warning("kernel %s could not be suspended: %s", self.id, error)
                life.activity.touch()

    def _new_life(self) -> Life:
        return Life(self.id, self.template, self.folder, self.clients)

    def _require_alive(self) -> None:
        if self.state is State.DEAD or self.stopped:
            raise self._obituary()

    def _obituary(self) -> KernelDead:
        return KernelDead(f"the kernel has ended: {self.cause_of_death or 'it was stopped'}")
