"""The seam behind the ZMQ bridge: a kernel, on this host or on a gateway."""

import abc

from warmcell._util import aio
from warmcell.models import Refresh
from warmcell.protocol.message import Message
from warmcell.workspace import Change, Sink


class Upstream(abc.ABC):
    changes: aio.Notifier  # notified when `exit_code` may have changed
    disk_mib: int

    @property
    @abc.abstractmethod
    def exit_code(self) -> int | None:
        """None while the kernel is alive, asleep or not. Any thread may ask."""

    @abc.abstractmethod
    async def send(self, message: Message) -> None: ...

    @abc.abstractmethod
    async def receive(self) -> Message | None:
        """None once the kernel has been stopped, and all of its messages have been taken."""

    @abc.abstractmethod
    async def signal(self, number: int) -> None: ...

    @abc.abstractmethod
    async def halt(self, *, restarting: bool) -> None:
        """From now on it counts as dead. Its files stay."""

    @abc.abstractmethod
    async def restart(self) -> None: ...

    @abc.abstractmethod
    async def stop(self) -> None: ...

    @abc.abstractmethod
    async def is_awake(self) -> bool: ...

    @abc.abstractmethod
    async def refresh(self, news: Refresh) -> None: ...

    @abc.abstractmethod
    async def written(self) -> list[Change]:
        """The next of the files that it has written since we last asked."""

    @abc.abstractmethod
    async def fetch(self, path: str, sink: Sink) -> None: ...
