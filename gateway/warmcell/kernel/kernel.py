"""The Kernel: each step of the lifecycle, and when it may be taken."""

import asyncio
import contextlib
import functools
import logging
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path
from typing import Self

import msgspec

from warmcell._util import aio, scratch
from warmcell.bundle.keys import DataKey
from warmcell.bundle.layout import Renewal, SnapshotInfo
from warmcell.bundle.saved_state import SavedState
from warmcell.errors import Conflict, GuestError, KernelDead, LinkError, on_host
from warmcell.image.template import Template
from warmcell.kernel.access import KernelAccess
from warmcell.kernel.kernel_process import SHUTDOWN_TIMEOUT, KernelProcess
from warmcell.kernel.lifecycle import State
from warmcell.kernel.subscribers import Subscribers
from warmcell.kernel.supervisor import Supervisor
from warmcell_guest.shared import calls

log = logging.getLogger(__name__)

SUSPEND_GRACE = 3.0  # for requests under way to finish before they are frozen
RESTART_GRACE = 2.0  # for ipykernel to close the user's files


class Kernel(KernelAccess):
    """One user's kernel, through all of its VMs and restarts. Only its own methods change it."""

    def __init__(
        self,
        template: Template,
        *,
        env: Mapping[str, str] | None = None,
        share_with: str | None = None,
        key: DataKey | None = None,
        folder: Path | None = None,
        supervisor: Supervisor | None = None,
    ) -> None:
        """`share_with` is the id of a subscriber that shares a folder with it."""
        super().__init__(template, folder or scratch.new_folder(template.home))
        self._key = key or DataKey(str(uuid.uuid4()))
        self._env, self._share_with = dict(env or {}), share_with
        self._supervisor = supervisor or Supervisor()
        self._subscribers = Subscribers()
        self._process = self._new_process()
        self._watchers: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.remove()

    # Coming into being

    async def stand_by(self) -> None:
        """Become a spare: get as far as a kernel can with no identity. Fails as `start` does."""
        await self._first(self._process.stand_by, queue=True)
        self._move(State.SPARE)

    async def warm_up(self) -> None:
        """Run the recipe's `on_spare` hook in a spare. Fails as `start` does."""
        await self._first(self._process.warm_up, queue=False)

    def assign(self, env: Mapping[str, str], share_with: str | None) -> None:
        """Say what the kernel is to start with. A spare is then no longer one."""
        self._env, self._share_with = dict(env), share_with
        self._move(State.STARTING)

    async def start(self, state: SavedState | None = None) -> None:
        """Give the kernel a VM and an identity. If this fails or is cancelled, nothing is left behind."""
        await self._first(functools.partial(self._begin, state), queue=self._process.machine is None)

    def load(
        self,
        snapshot: SnapshotInfo | None,
        *,
        memory_lost: bool = False,
        restarted: bool = False,
        last_seen: float = 0,
    ) -> None:
        """Take up what is in the folder, instead of `start`. With no snapshot, only the files are there."""
        self._process = self._new_process(snapshot)
        self._memory_lost = memory_lost or snapshot is None
        self._restarted = restarted
        self._process.activity.last_seen = last_seen or time.time()
        self._move(State.SUSPENDED)

    def explain_loss(self) -> str:
        return self._supervisor.explain_loss()

    # Suspending and copying

    async def suspend(self, grace: float = SUSPEND_GRACE) -> None:
        """Write the kernel to disk. A cell that still runs after `grace` seconds is frozen with it."""

        async def step() -> None:
            self._require_alive()
            if self._state is State.RUNNING:
                await self._process.settle(grace)
                await self._suspend()

        await self._step(step, "suspend")

    async def suspend_if_idle(self, period: float) -> bool:
        """Suspend the kernel if nothing has used it for `period` seconds, and say whether that was so."""

        async def step() -> bool:
            # Only now can nothing be sent: a message may have come while we waited for the lock.
            is_idle = self._state is State.RUNNING and self.is_idle(period)
            if is_idle:
                await self._suspend()
            return is_idle

        return await self._step(step, "suspend")

    async def resume(self) -> None:
        await self._step(self._wake, "resume")

    async def shed_freed_memory(self) -> None:
        """Give the host back what the guest has freed, if that is much and a move would cut nothing short."""

        async def step() -> None:
            process = self._process
            if self._state is State.RUNNING and not (process.occupied or process.link.has_connections):
                async with self._reaping():
                    await self._process.shed_freed_memory()

        await self._step(step, "move")

    async def copy_to(self, folder: Path, key: DataKey, renewal: Renewal) -> SnapshotInfo:
        """Fill `folder` for the kernel that has `key` to `load`. A suspended kernel is not woken."""

        async def step() -> SnapshotInfo:
            if not self._process.snapshot:
                await self._wake()
                await self._process.settle(SUSPEND_GRACE)
            self._require_alive()
            async with self._reaping():
                return await self._process.copy_to(folder, key, renewal)

        return await self._step(step, "copy")

    async def save_to(self, folder: Path) -> tuple[SavedState, calls.Hazards | None]:
        """Fill `folder` for other kernels to start from, and say what they may not want to have in common."""

        async def step() -> tuple[SavedState, calls.Hazards | None]:
            await self._wake()
            await self._process.settle(SUSPEND_GRACE)
            if self._process.activity.pending:
                raise Conflict(
                    "a cell is running, and would go on in every copy; wait for it, or interrupt it"
                )
            async with self._reaping():
                try:
                    hazards = await self._process.link.call(calls.FindHazards())
                except GuestError:
                    hazards = None
                return await self._process.save_to(folder), hazards

        return await self._step(step, "save")

    async def check_copy(self, snapshot: SnapshotInfo, folder: Path, template: Template) -> None:
        """Refuse a copy of this kernel, in `folder`, that could not be resumed."""
        await self._new_process(template=template).storage.check(snapshot, folder)

    async def replace_with(self, snapshot: SnapshotInfo, folder: Path, template: Template) -> None:
        """Drop the kernel's memory and files for the copy in `folder`, a subfolder of its own.

        Nothing is given up until the new state has been recorded. From then on it stands,
        and whatever cuts the rest short only leaves its files to be moved later.
        """
        snapshot = msgspec.structs.replace(snapshot, staged_in=folder.name)

        async def step() -> None:
            self.require_present()
            await self._process.install()
            await self._supervisor.keep(snapshot)
            self._move(State.STARTING)
            await self._process.close()
            self._tell_cells(KernelDead("the kernel was rolled back"))
            self._template = template
            self.load(snapshot)
            with contextlib.suppress(OSError):
                await self._process.install()

        await self._step(step, "roll back")

    # Ending

    async def restart(
        self, *, if_dead: bool = False, unasked: bool = False, template: Template | None = None
    ) -> None:
        """Start again, with new memory and the same files. A `template` must be able to read its disk.

        If it is `unasked`, or follows a death, the next result of `execute` says so.
        """

        async def step() -> None:
            self.require_present()
            if if_dead and self._state is not State.DEAD:
                return
            await self._process.install()
            if self._state is State.RUNNING:  # refuse, if the host's disk cannot take the guest's files
                with contextlib.suppress(LinkError):
                    await self._process.flush(SHUTDOWN_TIMEOUT)
            await self._supervisor.admit()
            self._restarted = if_dead or unasked
            self._move(State.STARTING)
            await self._process.shut_down(RESTART_GRACE)
            self._abandon_requests(KernelDead("the kernel was restarted"))
            if (
                template
                and template.id != self._template.id
                and await self._supervisor.keep_template(template)
            ):
                self._template = template
            self._memory_lost &= if_dead  # whoever asks for a restart needs no telling
            await self._begin(new_process=True)

        await self._step(step, "restart")

    async def recovered(self) -> None:
        """Wait for the restart, if the kernel has died and is about to have one."""
        await self.changes.until(
            lambda: not self.has_died or self._state.is_final or not self._supervisor.restarts
        )

    async def shut_down(self, grace: float = 0) -> None:
        """End ipykernel and its VM, but keep the files for a restart. A suspended kernel is not woken."""

        async def step() -> None:
            if self._state is not State.DEAD and not self._state.is_final:
                self._process.require_disk()
                await self._process.install()
                await self._process.shut_down(grace)
                self._mark_dead("it was shut down", 0)
                self._abandon_requests(self._dead_error())

        await self._step(step, "shut down")

    async def release(self) -> str | None:
        """Suspend the kernel at once, and leave it on disk. If it loses its memory instead, say why."""

        async def step() -> str | None:
            loss = None
            try:
                if self._state is State.RUNNING:
                    if self.has_work:
                        self._supervisor.on_interruption()
                    await self._suspend()
            except Exception as error:
                loss = str(error)
                await self._process.shut_down(RESTART_GRACE)
            self._move(State.RELEASED)
            await self._process.close()
            self._subscribers.close("the gateway is stopping")
            return loss

        watcher = aio.spawn(self._process.fail_if_paused())
        try:
            return await self._step(step, "suspend")
        finally:
            watcher.cancel()

    async def remove(self) -> None:
        """End the kernel and remove its files, without waiting for the guest. Idempotent."""

        async def step() -> None:
            await self._process.close()
            self._supervisor.dismiss()
            self._subscribers.close("the kernel was stopped")
            await self._supervisor.remove(self.folder)

        self._mark_dead("it was stopped", 0, State.REMOVED)
        self._process.link.close("it was stopped")  # fails whichever step is waiting for the guest
        await self._step(step, "stop")

    async def _first(self, step: Callable[[], Awaitable[None]], *, queue: bool) -> None:
        try:
            await self._supervisor.admit()
            async with self._supervisor.turn_to_start() if queue else contextlib.nullcontext():
                await self._step(step, "start")
        except BaseException:
            await self.remove()
            raise

    async def _begin(self, state: SavedState | None = None, *, new_process: bool = False) -> None:
        """Start ipykernel. A `new_process` follows one that has ended, and waits its turn to start."""
        try:
            async with self._supervisor.turn_to_start() if new_process else contextlib.nullcontext():
                self.require_present()
                with on_host("start the kernel"), self._supervisor.timing("start"):
                    if new_process:
                        self._process = self._new_process()
                    await self._process.begin(self._env, self._share_with, state)
        except Exception as error:
            await self._process.kill()
            self._mark_dead(f"it could not start: {error}", 1)
            self.require_present()  # if it was removed meanwhile, that is the cause
            raise
        self._move(State.RUNNING)
        # ipykernel said this once, before the snapshot, and Jupyter Server relies on hearing it.
        self.deliver(self.messages.status("starting"), self.messages.status("idle"))

    async def _suspend(self) -> None:
        async with self._reaping():
            with self._supervisor.timing("suspend"):
                await self._process.suspend()
        self._move(State.SUSPENDED)

    async def _wake(self) -> None:
        self._require_alive()
        if self._state is not State.SUSPENDED:
            return
        await self._supervisor.admit()
        if not self._process.snapshot:
            self._move(State.STARTING)
            await self._begin(new_process=True)
            return
        try:
            async with self._supervisor.turn_to_start():
                with self._supervisor.timing("resume"):
                    await self._process.resume()
        except Exception:
            self._supervisor.dismiss()
            self.require_present()
            self._memory_lost |= await self._reap()
            self._require_alive()
            raise
        self._move(State.RUNNING)

    @contextlib.asynccontextmanager
    async def _reaping(self) -> AsyncIterator[None]:
        """Surrounds a step that may find, or leave, the process ended."""
        try:
            yield
        finally:
            if await self._reap():
                raise self._dead_error()

    async def _reap(self) -> bool:
        """Mark the kernel dead if its process has ended, and say whether it has."""
        process, cause = self._process, self._process.over
        if not cause:
            return False
        await process.kill()
        if self._state is not State.REMOVED:
            log.warning("kernel %s died: %s", self.id, cause)
        self._mark_dead(cause, process.link.exit.code if process.link.exit else 1)
        self._tell_cells(self._dead_error())
        return True

    def _on_move(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        self._watchers = []
        if self._state is State.RUNNING:
            self._watchers = [
                aio.repeat(functools.partial(watch, self._process), f"{verb} kernel {self.id}")
                for verb, watch in (("reap", self._reap_at_exit), ("set the clock of", self._set_clock))
            ]
        elif self._state in (State.SUSPENDED, State.DEAD):
            self._supervisor.dismiss()
        self._supervisor.on_move(self._state)

    async def _reap_at_exit(self, process: KernelProcess) -> None:
        async def step() -> None:
            if process is self._process and self._state is State.RUNNING:
                await self._reap()

        await process.link.changes.until(lambda: process.over)
        await self._step(step, "end")

    async def _set_clock(self, process: KernelProcess) -> None:
        """Once the guest has been paused, and goes on."""
        await process.link.changes.until(lambda: process.waiting_for)
        await process.link.changes.until(lambda: not process.waiting_for)
        async with self.awake() as link:
            await link.call(calls.Wake(now_ns=time.time_ns()))

    def _new_process(
        self, snapshot: SnapshotInfo | None = None, template: Template | None = None
    ) -> KernelProcess:
        template = template or self._template
        return KernelProcess(self._key, template, self.folder, self._subscribers, self._supervisor, snapshot)
