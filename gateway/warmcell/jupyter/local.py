"""A kernel on this host."""

from typing import Self

from warmcell.image.prepare import prepare
from warmcell.jupyter.upstream import Upstream
from warmcell.kernel import dispatch, files
from warmcell.kernel.kernel import RESTART_GRACE, Kernel
from warmcell.kernel.lifecycle import State
from warmcell.models import Refresh
from warmcell.protocol.message import Message
from warmcell.settings import Settings
from warmcell.workspace import Change, Sink


class Local(Upstream):
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.changes = kernel.changes
        self.disk_mib = kernel.template.size.disk_mib
        self._subscriber = kernel.subscribers.add()
        self._subscriber.is_trusted = True  # the bridge has its own limit, and may be busy saving files

    @classmethod
    async def start(cls, settings: Settings, kernel_id: str | None, *, share: bool) -> Self:
        local = cls(Kernel(await prepare(settings), idle_suspend=settings.idle_suspend, id=kernel_id))
        local.kernel.share_with = local._subscriber.id.decode() if share else None
        await local.kernel.start()
        return local

    @property
    def exit_code(self) -> int | None:
        return self.kernel.exit_code if self.kernel.state is State.DEAD else None

    async def send(self, message: Message) -> None:
        await dispatch.send(self.kernel, self._subscriber, message)

    async def receive(self) -> Message | None:
        return await self._subscriber.receive()

    async def signal(self, number: int) -> None:
        await self.kernel.signal(number)

    async def halt(self, *, restarting: bool) -> None:
        await self.kernel.shut_down(RESTART_GRACE if restarting else 0)

    async def restart(self) -> None:
        await self.kernel.restart()

    async def stop(self) -> None:
        await self.kernel.remove()

    async def is_awake(self) -> bool:
        return self.kernel.state is State.RUNNING

    async def refresh(self, news: Refresh) -> None:
        await files.refresh(self.kernel, news)

    async def written(self) -> list[Change]:
        return await files.changed(self.kernel, "share")

    async def fetch(self, path: str, sink: Sink) -> None:
        await files.read(self.kernel, path, sink)
