"""One ipykernel process, from a kernel's start to its death or restart, in a series of Machines.

A KernelProcess knows how to do each step. When a step may be taken is the Kernel's business.
"""

import asyncio
import contextlib
import copy
import logging
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

from warmcell._util import aio
from warmcell._util.units import MIB
from warmcell.bundle import layout
from warmcell.bundle.bases import Base
from warmcell.bundle.keys import DataKey
from warmcell.bundle.layout import Renewal, SnapshotInfo
from warmcell.bundle.saved_state import SavedState
from warmcell.errors import GuestError, HostError, LinkError, Unavailable, on_host
from warmcell.image import warmup
from warmcell.image.template import Template
from warmcell.kernel.relay import JUPYTER_LANES, Relay
from warmcell.kernel.storage import Storage
from warmcell.kernel.subscribers import Subscribers
from warmcell.kernel.supervisor import Supervisor
from warmcell.link import identity
from warmcell.link.link import MAX_WAIT, Link
from warmcell.machine.base import Machine, MachineState
from warmcell.protocol.activity import Activity
from warmcell.protocol.factory import MessageFactory
from warmcell_guest.shared import calls
from warmcell_guest.shared.wire import Capability

if TYPE_CHECKING:
    from warmcell.bundle.snapshot_file import Unsent

T = TypeVar("T")

log = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT = 10.0  # seconds that a guest may show no sign of life before it is ended without its help

_WORTH_SHEDDING = 64 * MIB
_RECONNECT_DELAY = 0.1


class KernelProcess:
    def __init__(
        self,
        key: DataKey,
        template: Template,
        folder: Path,
        subscribers: Subscribers,
        supervisor: Supervisor,
        snapshot: SnapshotInfo | None = None,
    ) -> None:
        """With a `snapshot`, the process is suspended. Otherwise it has yet to begin."""
        self.link = Link(self._cpu_seconds, self._is_paused)
        self.link.on_stream = supervisor.on_stream
        self.activity = Activity(lambda seconds: supervisor.observe("execute", seconds))
        self.messages = MessageFactory(template.kernel_info)
        self.machine: Machine | None = None
        self.snapshot = snapshot
        self.storage = Storage(key, template, folder, snapshot)
        self._key = key
        self._template = template
        self._folder = folder
        self._subscribers = subscribers
        self._supervisor = supervisor
        self._relay = Relay(self.link, self.activity, subscribers, self.messages)
        if snapshot:
            self.messages.session = snapshot.session
            self.activity.pending, self.activity.comms = copy.deepcopy((snapshot.pending, snapshot.comms))

    @property
    def over(self) -> str | None:
        """Why the process cannot go on, if it cannot."""
        return self.link.exit.explanation if self.link.exit else self.link.fault

    @property
    def occupied(self) -> bool:
        """Whether ipykernel or the agent is at work on a request or a stream."""
        return self.activity.occupied or self.link.is_serving_calls or self.link.has_streams

    @property
    def waiting_for(self) -> str | None:
        """What the guest is paused for, if it is."""
        cause = self.machine and self.machine.disk_error
        return f"the host's disk ({cause})" if cause else None

    async def stand_by(self) -> None:
        """Do ahead of time all of `begin` that needs no identity, and run what a first cell will."""
        await self._clone()
        await warmup.exercise(self.link)

    async def warm_up(self) -> None:
        """Run the recipe's `on_spare` hook."""
        await self._hook("on_spare")

    async def begin(self, env: Mapping[str, str], share_with: str | None, state: SavedState | None) -> None:
        if not self.machine:
            await self._clone(state)
        await identity.assign(
            self.link,
            session=self.messages.session,
            env=env,
            used_disk=self.storage.used_disk and not state,
            share_with=share_with,
            is_from_state=bool(state),
            keep_home=self._supervisor.keeps_home(),
        )
        if datasets := await self._supervisor.datasets(self._template):
            await self.link.call(calls.MountDatasets(names=list(datasets)))
        await self._supervisor.open_doors(self.link)
        self._attend()
        if state:
            self.activity.comms = dict(state.comms)
            await self._resume_hook()

    async def settle(self, grace: float) -> None:
        """Wait up to `grace` seconds for the requests that are under way."""
        await self.link.changes.until(
            lambda: not self.activity.pending or self.over or self.waiting_for, grace
        )

    async def suspend(self) -> None:
        """Write a snapshot and end the VM. If this fails and the process is not `over`, it runs on."""
        async with self._stopped() as state:
            snapshot = await self._write(state, self._unsent(), self._folder, self._key, self.storage.base)
            try:
                await self._supervisor.keep(snapshot)
            except Exception:
                await aio.in_thread(layout.discard, snapshot, self._folder)
                raise
            self.snapshot = snapshot
            self._relay.stop()
            await self._kill_machine()
        self.link.reset()

    async def resume(self) -> None:
        """Restore the snapshot. If this fails and the process is not `over`, it can be tried again.

        The snapshot is given up only once the guest has answered. Until then no client's message
        crosses the Link either way, so a guest that fails and has not written to its disks never ran.
        """
        assert self.snapshot is not None
        snapshot = self.snapshot
        session = self.messages.session if snapshot.renewal == "none" else str(uuid.uuid4())
        datasets = await self._datasets()
        with contextlib.closing(await self.storage.read(snapshot)) as contents:
            stamp = await aio.in_thread(layout.stamp_disks, self._folder)
            self._attach(await self.storage.restore(contents, datasets))
        try:
            await aio.in_thread(layout.withdraw, snapshot, self._folder)
            await self._go_on()
            if snapshot.renewal != "none":
                await identity.renew(self.link, session=session, keep_random_state=snapshot.renewal != "all")
        except Exception as error:
            await self._kill_machine()
            if await aio.in_thread(layout.reinstate, snapshot, self._folder, stamp):
                self.link.reset()
            else:
                self.link.close(f"it could not be resumed: {error}")
            raise
        self.snapshot, self.messages.session = None, session
        self._attend()
        with self._only_logging():
            await self._supervisor.open_doors(self.link)
        await self._resume_hook()
        for lane, parts in contents.unsent:
            self.link.send(lane, parts)
        await aio.in_thread(layout.discard, snapshot, self._folder)
        self.storage.base_for_forks = None
        await self.storage.discard_unused_bases()

    async def copy_to(self, folder: Path, key: DataKey, renewal: Renewal) -> SnapshotInfo:
        """Write a suspended copy into `folder`, for the kernel that has `key`.

        This process goes on; after a fork, perhaps in a new machine that shares its memory with the copy.
        """
        async with contextlib.AsyncExitStack() as stack:
            state: MachineState
            if self.snapshot:
                state = contents = await self.storage.read(self.snapshot)
                stack.callback(contents.close)
                unsent = contents.unsent
            else:
                state, unsent = await stack.enter_async_context(self._stopped()), self._unsent()
            is_fork = key != self._key
            state, base = await self._share_memory(state) if is_fork else (state, self.storage.base)
            written = await self._write(state, unsent, folder, key, base)
            await aio.in_thread(layout.copy_disks, self._folder, folder)
        return msgspec.structs.replace(written, renewal=renewal)

    async def save_to(self, folder: Path) -> SavedState:
        """Write a saved state into `folder`. This process must be running, and goes on."""
        async with self._stopped() as state:
            base, comms = await self.storage.write_base(state, folder), dict(self.activity.comms)
            saved = SavedState(folder, self._template.id, base, self.storage.used_disk, comms)
            await aio.in_thread(saved.pack_disks, self._folder)
        return saved

    async def install(self) -> None:
        """Finish moving a rollback's files into place."""
        if self.snapshot:
            await aio.in_thread(layout.install, self.snapshot, self._folder)
            await self.storage.discard_unused_bases()

    async def flush(self, timeout: float | None = None) -> None:
        """Bring the disk up to date. Rather than wait for room on the host's disk, this fails."""
        self.require_disk()
        flushing = asyncio.create_task(self.link.call(calls.Flush(), timeout))
        flushing.add_done_callback(lambda _: self.link.changes.notify())
        try:
            await self.link.changes.until(lambda: flushing.done() or self.waiting_for)
            if not flushing.done():
                self.require_disk()
            await flushing
        except GuestError as error:
            raise HostError(f"cannot write the kernel's files to the host's disk ({error})") from error
        finally:
            flushing.cancel()

    def require_disk(self) -> None:
        if self.waiting_for:
            raise Unavailable(
                f"the kernel is paused, waiting for {self.waiting_for}; free some space, and it goes on",
                "disk",
            )

    async def fail_if_paused(self) -> None:
        """Break the Link once the guest is paused, for a caller that cannot wait for the host's disk."""
        await self.link.changes.until(lambda: self.waiting_for)
        self.link.close(f"it was waiting for {self.waiting_for}")

    async def doze(self, after: float) -> None:
        """If the Link stays silent for `after` seconds, let the machine slow down until its next use."""
        before = self.link.traffic
        await asyncio.sleep(after)
        if self.machine and not self.occupied and self.link.traffic == before:
            with self.machine.dozing():
                await self.link.changes.until(lambda: self.link.traffic != before or self.over)

    async def shed_freed_memory(self) -> None:
        """Go on in a new machine, if much of ours is memory that the guest has freed.

        A VMM cannot drop pages of a read-only file that it has written to, so no balloon would work.
        """
        old = self.machine
        assert old is not None
        held = old.usage().memory_bytes
        if held < 2 * _WORTH_SHEDDING:
            return
        if await aio.in_thread(old.freed_bytes) < max(_WORTH_SHEDDING, held / 4):
            return
        async with self._stopped(to_store=False) as state:
            await self._move_to(await self.storage.restore(state, await self._datasets()))

    async def shut_down(self, grace: float) -> None:
        """Bring the disk up to date, if the guest is awake and answers, and then `kill`."""
        if self.machine and not self.over:
            with contextlib.suppress(LinkError, GuestError, Unavailable):
                await self.link.call(calls.ShutDown(grace=grace), grace + SHUTDOWN_TIMEOUT)
        await self.kill()

    async def kill(self) -> None:
        """End the guest and free its snapshot, and leave the disks for a restart."""
        await self.close()
        if snapshot := self.snapshot:
            self.snapshot = None
            await aio.in_thread(layout.discard, snapshot, self._folder)

    async def close(self) -> None:
        """End all that is in this process, and leave the files as they are."""
        self.link.close()
        self._relay.stop()
        await self._kill_machine()

    async def _clone(self, state: SavedState | None = None) -> None:
        datasets = await self._datasets()
        storage = self.storage
        self._attach(await (storage.clone_state(state, datasets) if state else storage.clone(datasets)))
        assert self.machine is not None
        await self.machine.proceed()
        await self.link.dial(await self.machine.open_link())

    async def _datasets(self) -> list[Path]:
        return list((await self._supervisor.datasets(self._template)).values())

    async def _share_memory(self, state: MachineState) -> tuple[MachineState, Base | None]:
        """If it has much memory of its own, make that a base. Returns what is left, and its base."""
        storage, machine = self.storage, self.machine
        if self.snapshot:
            own_bytes = max(self.snapshot.page_bytes, self.snapshot.size)
        else:
            assert machine is not None
            own_bytes = await aio.in_thread(lambda: machine.changed_bytes() - machine.freed_bytes())
        if not storage.is_worth_sharing(own_bytes):
            return state, storage.base
        try:
            base = storage.base_for_forks or await storage.write_base(state, self._folder)
            if self.snapshot:
                storage.base_for_forks = base
            else:  # it moves there too, so that its next fork has little to copy
                await self._move_to(await storage.restore_base(base, await self._datasets()))
        finally:
            await storage.discard_unused_bases()
        return MachineState(state.devices), base

    async def _move_to(self, new: Machine) -> None:
        await self._kill_machine(keep_memory=True)
        self._attach(new)

    def _attach(self, machine: Machine) -> None:
        self.machine = machine
        machine.on_disk_error = self._on_disk_error

    def _on_disk_error(self) -> None:
        if self.waiting_for:
            log.warning("kernel %s is paused, waiting for %s", self._key.kernel_id, self.waiting_for)
            for request in self.activity.working:
                self._subscribers.deliver(self.messages.paused(self.waiting_for, request.header))
        else:
            log.warning("kernel %s goes on, as the host's disk can be written again", self._key.kernel_id)
        self.link.changes.notify()

    @contextlib.asynccontextmanager
    async def _stopped(self, *, to_store: bool = True) -> AsyncIterator[MachineState]:
        """Stop the guest for a snapshot. It runs on afterwards, unless the block has killed its machine."""
        assert self.machine is not None
        self.require_disk()
        if to_store:
            await self._hook("on_suspend")
        try:
            await self.flush()  # so that the disk is whole without the memory
            if to_store and self.link.supports(Capability.SHARED_DATA):
                with contextlib.suppress(GuestError):  # then the snapshot is only larger
                    await self.link.call(calls.DropCache())
            await self.link.quiesce()
        except (HostError, Unavailable):
            if to_store:
                aio.spawn(self._resume_hook())  # not awaited, since the guest may be paused
            raise
        try:
            self._relay.drain()
            with on_host("write the snapshot", "the kernel is still running"):
                yield await self.machine.snapshot()
        finally:
            if self.machine and not self.over:
                try:
                    await self._go_on(retry=True)
                except Exception as error:
                    self.link.close(str(error))
                    raise
                if to_store:
                    await self._resume_hook()

    async def _go_on(self, *, retry: bool = False) -> None:
        """Let a stopped guest run, and reconnect. With `retry`, wait out a shortage on the host."""
        assert self.machine is not None
        deadline = time.monotonic() + (MAX_WAIT if retry else 0)
        await self._persist(self.machine.proceed, deadline)
        await self.link.dial(await self._persist(self.machine.open_link, deadline))
        await self.link.wake()

    async def _persist(self, step: Callable[[], Awaitable[T]], deadline: float) -> T:
        while True:
            try:
                return await step()
            except OSError:
                if self.over or time.monotonic() >= deadline:
                    raise
            await asyncio.sleep(_RECONNECT_DELAY)

    async def _hook(self, name: str) -> None:
        if name in self._template.hooks:
            await self.link.call(calls.RunHook(hook=name))

    async def _resume_hook(self) -> None:
        with self._only_logging():
            await self._hook("on_resume")

    @contextlib.contextmanager
    def _only_logging(self) -> Iterator[None]:
        """For a step whose failure is no reason to take the user's variables away."""
        try:
            yield
        except (GuestError, LinkError, Unavailable) as error:
            log.warning("kernel %s: %s", self._key.kernel_id, error)

    def _unsent(self) -> "Unsent":
        return [(lane, parts) for lane in JUPYTER_LANES for parts in self.link.unsent(lane)]

    async def _write(
        self, state: MachineState, unsent: "Unsent", folder: Path, key: DataKey, base: Base | None
    ) -> SnapshotInfo:
        pending, comms = copy.deepcopy((self.activity.pending, self.activity.comms))
        written = await self.storage.write(state, unsent, folder, key, base)
        return msgspec.structs.replace(written, session=self.messages.session, pending=pending, comms=comms)

    def _attend(self) -> None:
        self._relay.start()
        self.activity.touch()

    def _is_paused(self) -> bool:
        return bool(self.machine and (self.machine.disk_error or self.machine.is_frozen))

    def _cpu_seconds(self) -> float:
        return self.machine.usage().cpu_seconds if self.machine else 0

    async def _kill_machine(self, *, keep_memory: bool = False) -> None:
        if self.machine:
            self._supervisor.charge(self._cpu_seconds())
            await self.machine.kill()
            self.machine = None
        if not keep_memory:
            self.storage.memory = None
