"""The bases of E2B's routes: how each names its caller and its sandbox, and how it refuses."""

import base64
import binascii
import contextlib
from collections.abc import Mapping
from typing import Any, TypeVar

from tornado.httputil import HTTPServerRequest

from warmcell.errors import (
    GuestError,
    InvalidInput,
    KernelDead,
    NotFound,
    Unauthorized,
    Unsupported,
    WarmcellError,
)
from warmcell.models import Problem
from warmcell.server.base import Handler
from warmcell.server.e2b.lease import Sandbox
from warmcell.server.e2b.sandboxes import Sandboxes
from warmcell.server.gateway import Gateway
from warmcell.server.tokens import Token

T = TypeVar("T")

USER = "user"


class NotRunning(WarmcellError):
    """A sandbox is paused or gone. The SDK knows this by its status, and by the words "was not found"."""

    status = 502

    def __init__(self, id: str | None, cause: str = "it was killed, or its time ran out") -> None:
        super().__init__(f"the sandbox {id} was not found: {cause}")


class Route(Handler):
    def initialize(self, gateway: Gateway, sandboxes: Sandboxes) -> None:  # type: ignore[override]
        super().initialize(gateway)
        self.sandboxes = sandboxes

    def refuse(self, status: int, problem: Problem) -> None:
        if problem.code == "GuestError":
            status = 500  # to the SDK, 502 means that the sandbox has gone
        elif problem.limit == "disk_mib":
            status = 507
        if status != 503:
            self.set_header("Should-Retry", "false")
        self.send(status, {"code": status, "message": problem.message})


class Control(Route):
    """A route of the control plane, whose caller has an API key."""

    sandbox: Sandbox  # the one that the path names

    async def identify(self) -> Token:
        if caller := await self.gateway.callers.identify_own(self.request.headers.get("X-API-Key", "")):
            return caller
        raise Unauthorized(
            "the API key is missing, wrong or no longer valid; `warmcell token create --e2b` makes one"
        )

    async def find_kernel(self) -> None:
        await super().find_kernel()
        if "id" in self.path_kwargs:
            self.sandbox = await self.sandboxes.look(self.kernel)

    def page_of(self, items: Mapping[str, T], after: str, limit: int, *, newest_first: bool) -> list[T]:
        """Choose a page, and name the next in a header. `items` are by cursors that sort as their ages do."""
        later = (place for place in items if not after or (place < after if newest_first else place > after))
        places = sorted(later, reverse=newest_first)
        if len(places) > limit:
            self.set_header("X-Next-Token", places[limit - 1])
        return [items[place] for place in places[:limit]]


class InSandbox(Route):
    """A route that E2B serves from within a sandbox. Its caller has that one's access token."""

    wakes = True  # whether it counts as traffic

    @classmethod
    async def kernel_in(
        cls, request: HTTPServerRequest, names: dict[str, str], gateway: Gateway, **more: Any
    ) -> str | None:
        return _access_token(request).partition(".")[0]

    @property
    def has_gone(self) -> bool:
        return hasattr(self, "kernel") and self.kernel.id not in self.sandboxes

    async def identify(self) -> Token:
        caller = await self.sandboxes.tokens.identify(_access_token(self.request))
        if not caller or self.request.headers.get("E2b-Sandbox-Id", caller.kernel) != caller.kernel:
            raise Unauthorized("the access token is missing, wrong or no longer valid; connect again")
        return caller

    async def find_kernel(self) -> None:
        self.kernel_id = id = self.caller.kernel or ""
        if (user := self.named_user()) not in ("", USER):
            raise Unsupported(
                f"warmcell runs everything as {USER!r}, and has no {user[:64]!r}; leave `user` out"
            )
        try:
            await self.reach(id)
            sandbox = await (self.sandboxes.wake_for_traffic if self.wakes else self.sandboxes.look)(
                self.kernel
            )
        except NotFound:
            raise NotRunning(id) from None
        if sandbox.lease.is_paused:
            raise NotRunning(id, "it is paused, so connect to it first")

    async def save_files(self) -> None:
        """Have gVisor put what a process wrote on the disk, which it does when it is asked for changes."""
        with contextlib.suppress(GuestError):  # the host's disk is full, and a later call will save them
            await self.kernel.take_changes()

    def named_user(self) -> str:
        scheme, _, credentials = self.request.headers.get("Authorization", "").partition(" ")
        try:
            named = base64.b64decode(credentials).decode() if scheme.lower() == "basic" else ""
        except (binascii.Error, ValueError):
            raise InvalidInput("the Authorization header is malformed") from None
        return named.partition(":")[0] or self.get_query_argument("username", "")

    def refuse(self, status: int, problem: Problem) -> None:
        if problem.code in (NotFound.__name__, KernelDead.__name__) and self.has_gone:
            status, problem = NotRunning.status, Problem.of(NotRunning(self.kernel_id))
        self.refuse_as_envd(status, problem)

    def refuse_as_envd(self, status: int, problem: Problem) -> None:
        super().refuse(status, problem)


def _access_token(request: HTTPServerRequest) -> str:
    return request.headers.get("X-Access-Token") or request.headers.get("E2B-Traffic-Access-Token", "")
