"""One life of a kernel, from a start to a death or restart: one ipykernel process, in a series of Machines.

A Life knows how to do each step. When a step may be taken is the Kernel's business.
"""

import asyncio
import contextlib
import copy
import logging
import os
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from warmcell import waiting
from warmcell.errors import GuestError, HostError, IntegrityError, InvalidInput, LinkError
from warmcell.image import identity, warmup
from warmcell.image.template import Template
from warmcell.kernel import memento as mementos
from warmcell.kernel.activity import Activity
from warmcell.kernel.clients import Client, Clients
from warmcell.kernel.keeper import Keeper
from warmcell.kernel.memento import DISK, SPARE, Memento, Renewal
from warmcell.kernel.voice import Voice
from warmcell.machine.base import Machine, State
from warmcell.machine.link import Link
from warmcell.message import Message
from warmcell_guest.media import FILE_REQUEST
from warmcell_guest.wire import MIB, Lane, Parts

if TYPE_CHECKING:
    from warmcell.kernel.snapshot import Snapshot

log = logging.getLogger(__name__)

_HALT_PATIENCE = 10.0
_WORTH_SHEDDING = 64 * MIB
_JUPYTER_LANES = [lane for lane in Lane if lane is not Lane.AGENT]


class Life:
    def __init__(
        self,
        kernel_id: str,
        template: Template,
        folder: Path,
        clients: Clients,
        keeper: Keeper,
        memento: Memento | None = None,
    ) -> None:
        """With a `memento`, it is a suspended life. Otherwise it has yet to begin."""
        self.link = Link()
        self.activity = Activity(lambda seconds: keeper.observe("execute", seconds))
        self.voice = Voice(template.kernel_info)
        self.machine: Machine | None = None
        self.memento = memento
        self._kernel_id = kernel_id
        self._template = template
        self._folder = folder
        self._used_disk = memento.used_disk if memento else (folder / DISK).exists()
        self._clients = clients
        self._keeper = keeper
        self._relays: list[asyncio.Task[None]] = []
        if memento:
            self.voice.session = memento.session
            self.activity.pending, self.activity.comms = copy.deepcopy((memento.pending, memento.comms))

    @property
    def over(self) -> str | None:
        """Why this life cannot go on, if it cannot."""
        return self.link.exit.explanation if self.link.exit else self.link.fault

    @property
    def suspended_bytes(self) -> int:
        return self.memento.size if self.memento else 0

    async def stand_by(self) -> None:
        """Do ahead of time all of `begin` that needs no identity, and run what a first cell will."""
        await self._clone()
        await warmup.limber(self.link)

    async def warm_up(self) -> None:
        """More of the same, for a spare that there is time for."""
        await self._hook("on_spare")

    async def begin(self, env: Mapping[str, str], share_with: str | None) -> None:
        if not self.machine:
            await self._clone()
        await identity.confer(
            self.link, session=self.voice.session, env=env, used_disk=self._used_disk, share_with=share_with
        )
        self._attend()

    async def suspend(self) -> None:
        """If this fails and the life is not `over`, the guest is running again."""
        async with self._stopped() as state:
            try:
                self.memento = await self._write(state, self._folder, self._kernel_id)
                await self._keeper.keep()
            except Exception:
                await self._discard_snapshot()
                raise
            await self._kill_machine()

    async def resume(self) -> None:
        """If this fails and the life is not `over`, it is still suspended, and can be tried again."""
        assert self.memento is not None
        renewal = self.memento.renewal
        self.machine = await self._template.restore(self._disks, await self._read())
        with self._fatal():
            await self._discard_snapshot()
            await self._go_on()
            if renewal != "none":
                self.voice = Voice(self._template.kernel_info)
                await identity.renew(
                    self.link, session=self.voice.session, keep_random_state=renewal != "all"
                )
            await self._resume_hook()
        self._attend()

    async def copy_to(self, folder: Path, kernel_id: str, renewal: Renewal) -> Memento:
        """Leave in `folder` this life as it is now, suspended, for the kernel `kernel_id`. It goes on."""
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(_writing("the copy"))
            state = await (self._read() if self.memento else stack.enter_async_context(self._stopped()))
            written = await self._write(state, folder, kernel_id)
            await waiting.in_thread(mementos.copy_disks, self._folder, folder)
        return msgspec.structs.replace(written, renewal=renewal)

    async def shed_freed_memory(self) -> None:
        """Go on in a new machine, if much of ours is memory that the guest has freed.

        A VMM cannot drop pages of a read-only file that it has written to, so no balloon would work.
        """
        old = self.machine
        assert old is not None
        if (held := old.usage().memory_bytes) < 2 * _WORTH_SHEDDING:
            return
        if await waiting.in_thread(old.freed_bytes) < max(_WORTH_SHEDDING, held / 4):
            return
        async with self._stopped(hooks=False) as state:
            new = await self._template.restore(self._disks, state)
            await self._kill_machine()
            self.machine = new

    async def halt(self, grace: float) -> None:
        """Bring the disk up to date, if the guest is awake and answers, and then `end`."""
        if self.machine and not self.over:
            with contextlib.suppress(LinkError, GuestError, TimeoutError):
                async with asyncio.timeout(grace + _HALT_PATIENCE):
                    await self.link.call("halt", grace=grace)
        await self.end()

    async def end(self) -> None:
        await self.let_go()
        await self._discard_snapshot()

    async def let_go(self) -> None:
        """End all that is in this process, and leave the files as they are."""
        self.link.close()
        for relay in self._relays:
            relay.cancel()
        await self._kill_machine()

    @property
    def _disks(self) -> tuple[Path, Path]:
        """See the guest's Workspace for why there are two, and why their order matters."""
        disk, spare = self._folder / DISK, self._folder / SPARE
        return (spare, disk) if self._used_disk else (disk, spare)

    async def _clone(self) -> None:
        with _writing("the kernel's disk"):
            for name in [SPARE] if self._used_disk else [DISK, SPARE]:
                self._template.make_disk(self._folder / name)
        self.machine = await self._template.restore(self._disks)
        await self.machine.proceed()
        await self.link.dial(await self.machine.open_link())

    @contextlib.asynccontextmanager
    async def _stopped(self, *, hooks: bool = True) -> AsyncIterator[State]:
        """The guest runs on afterwards, unless the block has killed its machine."""
        assert self.machine is not None
        if hooks:
            await self._hook("on_suspend")
        await self.link.call("flush")  # so that the disk is whole without the memory
        await self.link.quiesce()
        try:
            # What has left the guest is in no snapshot, so it goes to the clients now, room or no room.
            for lane in _JUPYTER_LANES:
                for parts in self.link.drain(lane):
                    self._deliver(lane, parts)
            with _writing("the snapshot", "; the kernel is still running"):
                yield await self.machine.snapshot()
        finally:
            if self.machine and not self.over:
                with self._fatal():
                    await self._go_on()
                    if hooks:
                        await self._resume_hook()

    async def _go_on(self) -> None:
        assert self.machine is not None
        await self.machine.proceed()
        await self.link.dial(await self.machine.open_link())
        await self.link.call("wake", now_ns=time.time_ns())

    async def _hook(self, name: str) -> None:
        if name in self._template.artifact.facts["hooks"]:
            await self.link.call("hook", hook=name)

    async def _resume_hook(self) -> None:
        try:
            await self._hook("on_resume")
        except GuestError as error:  # no reason to take the user's variables away
            log.warning("kernel %s: %s", self._kernel_id, error)

    async def _write(self, state: State, folder: Path, kernel_id: str) -> Memento:
        salt = os.urandom(32)
        size = await waiting.in_thread(self._snapshot(folder, kernel_id, salt).write, state)
        pending, comms = copy.deepcopy((self.activity.pending, self.activity.comms))
        return Memento(self._template.id, salt, size, self._used_disk, self.voice.session, pending, comms)

    async def _read(self) -> State:
        assert self.memento is not None
        if self.memento.template != self._template.id:
            raise IntegrityError(
                f"kernel {self._kernel_id} needs the template {self.memento.template}, which is missing "
                "or was made for another processor. Put it back, or restart the kernel, which keeps its files"
            )
        return await waiting.in_thread(self._snapshot(self._folder, self._kernel_id, self.memento.salt).read)

    def _snapshot(self, folder: Path, kernel_id: str, salt: bytes) -> "Snapshot":
        from warmcell.kernel.snapshot import Snapshot  # its ciphers would slow every start

        return Snapshot(
            mementos.snapshot_path(folder, salt), self._template.home, kernel_id, self._template.id, salt
        )

    async def _discard_snapshot(self) -> None:
        self.memento = None
        await waiting.in_thread(mementos.discard_snapshots, self._folder)

    def _attend(self) -> None:
        self._relays = self._relays or [waiting.spawn(self._relay(lane)) for lane in _JUPYTER_LANES]
        self.activity.touch()

    async def _relay(self, lane: Lane) -> None:
        """Take nothing more from the lane until its last message's recipients have room."""
        with contextlib.suppress(LinkError):
            while True:
                for client in self._deliver(lane, await self.link.receive(lane)):
                    await client.room()

    def _deliver(self, lane: Lane, parts: Parts) -> list[Client]:
        try:
            message = Message.from_parts(lane, parts)
            self.activity.received(message)
            recipients = self._clients.deliver(message)
            if message.type == FILE_REQUEST and not recipients and self.link.has_room(lane):
                self.link.send(lane, self.voice.no_such_file(message).to_parts())  # in a fork, say
        except InvalidInput as error:
            raise self.link.reject(error) from None
        self.link.changes.notify()
        return recipients

    async def _kill_machine(self) -> None:
        if self.machine:
            self._keeper.charge(self.machine.usage().cpu_seconds)
            await self.machine.kill()
            self.machine = None

    @contextlib.contextmanager
    def _fatal(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.link.close(str(error))
            raise


@contextlib.contextmanager
def _writing(what: str, outcome: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HostError(f"cannot write {what} ({error.strerror}){outcome}") from error
