"""A fleet as its callers see it: each reaches only their own kernels, and anyone else's do not exist."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from warmcell import models
from warmcell.errors import NotFound
from warmcell.fleet import view
from warmcell.fleet.audit import Audit
from warmcell.fleet.fleet import Fleet, fleet_in
from warmcell.fleet.member import Member
from warmcell.fleet.tokens import Token, Tokens
from warmcell.image import images
from warmcell.jupyter import kernelspec
from warmcell.server.backlog import Backlog
from warmcell.server.callers import Callers
from warmcell.server.connections import Connections
from warmcell.settings import Settings


class Gateway:
    def __init__(self, fleet: Fleet, tokens: Tokens, callers: Callers, audit: Audit) -> None:
        self.settings = fleet.settings
        self.fleet = fleet
        self.tokens = tokens
        self.callers = callers
        self.audit = audit
        self.opening: dict[tuple[str, str], asyncio.Event] = {}  # sessions on their way, by owner and path
        self._connections: dict[Member, Connections] = {}
        self.backlog = Backlog(self._connections)
        fleet.on_removal = self._forget
        for member in fleet.members.values():
            if member.record.interrupted:
                self.connections(member).expect(member.record.listeners)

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

    def kernels(self, caller: Token) -> list[Member]:
        return [
            member for id, member in self.fleet.members.items() if caller.reaches(member.record.owner, id)
        ]

    def kernel(self, caller: Token, id: str) -> Member:
        return self.fleet.member(id, lambda member: caller.reaches(member.record.owner, id))

    async def create_kernel(self, caller: Token, wanted: models.NewKernel) -> Member:
        image = self.image_for(wanted.name or self.default_kernelspec)
        return await self.fleet.create(caller.owner, image, wanted)

    def connections(self, member: Member) -> Connections:
        if member not in self._connections:
            self._connections[member] = Connections(member.kernel.clients)
        return self._connections[member]

    def model(self, member: Member) -> models.KernelModel:
        return view.kernel_model(
            member, self._connections[member].count if member in self._connections else 0
        )

    def note_listeners(self) -> None:
        for member, connections in self._connections.items():
            member.record.listeners = connections.sessions

    def _forget(self, member: Member, why: str) -> None:
        self._connections.pop(member, None)
        if why == "expired":
            self.audit.record("expire", member.record.id, owner=member.record.owner)


@contextlib.asynccontextmanager
async def open_gateway(settings: Settings, admin_token: str) -> AsyncIterator[Gateway]:
    async with contextlib.AsyncExitStack() as stack:
        folder = settings.state_folder
        tokens = stack.enter_context(contextlib.closing(Tokens(folder, admin_token)))
        audit = stack.enter_context(contextlib.closing(Audit(folder)))
        callers = stack.enter_context(contextlib.closing(Callers(tokens)))
        gateway = Gateway(await stack.enter_async_context(fleet_in(folder, settings)), tokens, callers, audit)
        stack.callback(gateway.backlog.close)
        stack.callback(gateway.note_listeners)
        tokens.open()  # only now, as loading the fleet may have replaced a damaged database
        gateway.fleet.thaw()
        yield gateway
