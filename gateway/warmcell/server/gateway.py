"""A fleet as its callers see it: each reaches only their own kernels, and anyone else's do not exist."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from warmcell import models
from warmcell.errors import NotFound
from warmcell.image import images
from warmcell.manager import view
from warmcell.manager.host import HostKernels, open_host
from warmcell.manager.managed import ManagedKernel
from warmcell.protocol import kernelspec
from warmcell.server.audit_log import Audit
from warmcell.server.backlog import Backlog
from warmcell.server.connections import Connections
from warmcell.server.inflight import InFlight
from warmcell.server.tokens import Token, Tokens
from warmcell.settings import Settings


class Gateway:
    def __init__(self, manager: HostKernels, tokens: Tokens, in_flight: InFlight, audit: Audit) -> None:
        self.settings = manager.settings
        self.manager = manager
        self.tokens = tokens
        self.in_flight = in_flight
        self.audit = audit
        self.opening: dict[tuple[str, str], asyncio.Event] = {}  # sessions on their way, by owner and path
        self._connections: dict[ManagedKernel, Connections] = {}
        self.backlog = Backlog(self._connections)
        manager.on_removal = self._forget
        for managed in manager.kernels.values():
            if managed.record.interrupted:
                self.connections(managed).expect(managed.record.listeners)

    @property
    def default_kernelspec(self) -> str:
        return kernelspec.name_for(self.settings.image)

    def kernelspecs(self) -> dict[str, str]:
        """The image behind each kernelspec. The host's own kernelspecs are never looked at."""
        return {kernelspec.name_for(image): image for image in images.names(self.settings.home)}

    def image_for(self, name: str) -> str:
        if name not in (known := self.kernelspecs()):
            raise NotFound(f"there is no kernelspec {name[:100]!r}; this gateway has {', '.join(known)}")
        return known[name]

    def kernels(self, caller: Token) -> list[ManagedKernel]:
        return [
            managed
            for id, managed in self.manager.kernels.items()
            if caller.reaches(managed.record.owner, id)
        ]

    def kernel(self, caller: Token, id: str) -> ManagedKernel:
        return self.manager.managed(id, lambda managed: caller.reaches(managed.record.owner, id))

    async def create_kernel(self, caller: Token, wanted: models.NewKernel) -> ManagedKernel:
        image = self.image_for(wanted.name or self.default_kernelspec)
        return await self.manager.create(caller.owner, image, wanted)

    def connections(self, managed: ManagedKernel) -> Connections:
        if managed not in self._connections:
            self._connections[managed] = Connections(managed.kernel.subscribers)
        return self._connections[managed]

    def model(self, managed: ManagedKernel) -> models.KernelModel:
        return view.kernel_model(
            managed, self._connections[managed].count if managed in self._connections else 0
        )

    def note_listeners(self) -> None:
        for managed, connections in self._connections.items():
            managed.record.listeners = connections.sessions

    def _forget(self, managed: ManagedKernel, why: str) -> None:
        self._connections.pop(managed, None)
        if why == "expired":
            self.audit.record("expire", managed.record.id, owner=managed.record.owner)


@contextlib.asynccontextmanager
async def open_gateway(settings: Settings, admin_token: str) -> AsyncIterator[Gateway]:
    async with contextlib.AsyncExitStack() as stack:
        folder = settings.state_folder
        tokens = stack.enter_context(contextlib.closing(Tokens(folder, admin_token)))
        audit = stack.enter_context(contextlib.closing(Audit(folder)))
        in_flight = stack.enter_context(contextlib.closing(InFlight(tokens)))
        gateway = Gateway(
            await stack.enter_async_context(open_host(folder, settings)), tokens, in_flight, audit
        )
        stack.callback(gateway.backlog.close)
        stack.callback(gateway.note_listeners)
        tokens.open()  # only now, as loading the fleet may have replaced a damaged database
        gateway.manager.resume_interrupted()
        yield gateway
