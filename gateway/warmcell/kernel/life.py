"""One life of a kernel, from a start to a death or restart: one ipykernel process, in a series of Machines.

A Life knows how to do each step. When a step may be taken is the Kernel's business.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from warmcell import waiting
from warmcell.errors import GuestError, HostError, InvalidInput, LinkError
from warmcell.image import identity
from warmcell.image.template import Template
from warmcell.kernel.activity import Activity
from warmcell.kernel.clients import Clients
from warmcell.kernel.voice import Voice
from warmcell.machine.base import Machine
from warmcell.machine.link import Link
from warmcell.message import Message
from warmcell_guest.wire import Lane

if TYPE_CHECKING:
    from warmcell.kernel.snapshot import Snapshot

_HALT_PATIENCE = 10.0


class Life:
    def __init__(self, kernel_id: str, template: Template, folder: Path, clients: Clients) -> None:
        self.link = Link()
        self.activity = Activity()
        self.voice = Voice(template.kernel_info)
        self.machine: Machine | None = None
        self.suspended_bytes = 0
        self._kernel_id = kernel_id
        self._template = template
        self._folder = folder
        # See the guest's Workspace for why there are two, and why their order matters.
        self._used_disk = (folder / "disk").exists()
        self._disks = (
            (folder / "spare", folder / "disk") if self._used_disk else (folder / "disk", folder / "spare")
        )
        self._clients = clients
        self._snapshot: Snapshot | None = None
        self._relays: list[asyncio.Task[None]] = []

    @property
    def over(self) -> str | None:
        """Why this life cannot go on, if it cannot."""
        return self.link.exit.explanation if self.link.exit else self.link.fault

    async def begin(self, env: Mapping[str, str]) -> None:
        if not self._used_disk:
            self._template.make_disk(self._folder / "disk")
        self._template.make_disk(self._folder / "spare")
        self.machine = await self._template.restore(self._disks)
        await self.machine.proceed()
        await self.link.dial(await self.machine.open_link())
        await identity.confer(self.link, session=self.voice.session, env=env, used_disk=self._used_disk)
        self._relays = [waiting.spawn(self._relay(lane)) for lane in Lane if lane is not Lane.AGENT]
        self.activity.touch()

    async def suspend(self) -> None:
        """If this fails and the life is not `over`, the guest is running again."""
        from warmcell.kernel.snapshot import Snapshot  # its ciphers would slow every start

        assert self.machine is not None
        snapshot = Snapshot(
            self._folder / "snapshot", self._template.home, self._kernel_id, self._template.id
        )
        await self.link.call("flush")  # so that the disk is whole without the memory
        await self.link.quiesce()
        try:
            self.suspended_bytes = await waiting.in_thread(snapshot.write, await self.machine.snapshot())
        except Exception as error:
            with self._fatal():
                await self._go_on()
            if isinstance(error, OSError):
                raise HostError(
                    f"cannot write the snapshot ({error.strerror}); the kernel is still running"
                ) from error
            raise
        self._snapshot = snapshot
        await self._kill_machine()

    async def resume(self) -> None:
        """If this fails and the life is not `over`, it is still suspended, and can be tried again."""
        assert self._snapshot is not None
        self.machine = await self._template.restore(self._disks, await waiting.in_thread(self._snapshot.read))
        self._discard_snapshot()  # once the guest runs, its disk may no longer match
        with self._fatal():
            await self._go_on()
        self.activity.touch()

    async def halt(self, grace: float) -> None:
        """Bring the disk up to date, if the guest is awake and answers, and then `end`."""
        if self.machine and not self.over:
            with contextlib.suppress(LinkError, GuestError, TimeoutError):
                async with asyncio.timeout(grace + _HALT_PATIENCE):
                    await self.link.call("halt", grace=grace)
        await self.end()

    async def end(self) -> None:
        self.link.close()
        for relay in self._relays:
            relay.cancel()
        await self._kill_machine()
        self._discard_snapshot()

    async def _go_on(self) -> None:
        assert self.machine is not None
        await self.machine.proceed()
        await self.link.dial(await self.machine.open_link())
        await self.link.call("wake", now_ns=time.time_ns())

    async def _relay(self, lane: Lane) -> None:
        """Take nothing more from the lane until its last message's recipients have room."""
        with contextlib.suppress(LinkError):
            while True:
                try:
                    message = Message.from_parts(lane, await self.link.receive(lane))
                    self.activity.received(message)
                except InvalidInput as error:
                    raise self.link.reject(error) from None
                self.link.changes.notify()
                for client in self._clients.deliver(message):
                    await client.room()

    async def _kill_machine(self) -> None:
        if self.machine:
            await self.machine.kill()
            self.machine = None

    def _discard_snapshot(self) -> None:
        if self._snapshot:
            self._snapshot.path.unlink(missing_ok=True)
        self._snapshot, self.suspended_bytes = None, 0

    @contextlib.contextmanager
    def _fatal(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.link.close(str(error))
            raise
