"""Each step in a sandbox's life, and the timers that end its lease."""

import asyncio
import collections
import contextlib
import logging
import math
import time
import weakref
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from warmcell._util import aio
from warmcell.errors import Conflict, KernelDead, NotFound, Unavailable, WarmcellError
from warmcell.models import MAX_PAGE, KernelModel, KernelQuery, KernelUpdate, NewFork
from warmcell.server.e2b.access import AccessTokens
from warmcell.server.e2b.lease import LEASE, Lease, Sandbox, parent_mark
from warmcell.server.gateway import Gateway
from warmcell.server.tokens import ADMIN, Token
from warmcell.service import KernelHandle, KernelService

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 300  # and the least that a sandbox gets when traffic wakes it

_GRACE = 60  # seconds after our start, for clients that could not renew a lease while we were away
_LONGEST_WAIT = 600  # seconds. The wall clock can jump, and a kernel can be removed by another door


class Sandboxes:
    """Keeps a gateway's leases. Its methods take a handle that the caller has been found to reach."""

    def __init__(self, gateway: Gateway) -> None:
        self.tokens = AccessTokens(gateway, lambda: _all_of(self._service))
        self.followers: collections.Counter[str] = collections.Counter()  # of each command's output
        self._gateway, self._audit = gateway, gateway.audit
        self._began = time.monotonic()
        self._service = gateway.service_for(Token("", ADMIN, admin=True))
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._checks: set[asyncio.Task[None]] = set()
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    def __contains__(self, id: object) -> bool:
        """Whether it is not known to have gone."""
        return id in self._timers

    async def load(self) -> None:
        """In a cluster, a sandbox has a timer only on its holder. With none, its row says when it is due."""

        def watch(model: KernelModel) -> None:
            if sandbox := Sandbox.of(model):
                self._watch(sandbox, at_least=self._began + _GRACE - time.monotonic())

        if worker := self._gateway.worker:
            worker.watch(lambda model: one.due if (one := Sandbox.of(model)) else math.inf, watch)
        else:
            for sandbox in await _all_of(self._service):
                watch(sandbox.model)

    async def close(self) -> None:
        while self._checks:
            await asyncio.wait(self._checks)
        for timer in self._timers.values():
            timer.cancel()

    def lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    async def look(self, kernel: KernelHandle) -> Sandbox:
        if not (sandbox := Sandbox.of(await kernel.describe())):
            raise NotFound(f"kernel {kernel.id} is not a sandbox: it was not made through E2B's API")
        if sandbox.id not in self:
            self._watch(sandbox)
        return sandbox

    async def connect(self, kernel: KernelHandle, key: str, timeout: int, *, keep_memory: bool) -> Sandbox:
        """Resume it if it is paused. Its time is made longer, and never shorter."""
        async with self.lock(kernel.id):
            sandbox = await self.look(kernel)
            if sandbox.lease.is_paused:
                return await self._resume(kernel, sandbox, timeout, keep_memory=keep_memory, key=key)
            if time.time() + timeout > sandbox.ends:
                return await self._amend(kernel, key=key, timeout=timeout, ends=_after(sandbox, timeout))
            return await self._amend(kernel, key=key)

    async def wake_for_traffic(self, kernel: KernelHandle) -> Sandbox:
        """Resume it, if it is paused and its lease says to."""
        sandbox = await self.look(kernel)
        if sandbox.lease.is_paused and sandbox.lease.auto_resume:
            async with self.lock(kernel.id):
                if (sandbox := await self.look(kernel)).lease.is_paused:
                    return await self._resume(kernel, sandbox, max(sandbox.lease.timeout, DEFAULT_TIMEOUT))
        return sandbox

    async def pause(self, kernel: KernelHandle, *, keep_memory: bool) -> None:
        async with self.lock(kernel.id):
            if (sandbox := await self.look(kernel)).lease.is_paused:
                raise Conflict("the sandbox is already paused")
            await self._pause(kernel, sandbox, keep_memory=keep_memory)

    async def set_timeout(self, kernel: KernelHandle, timeout: int) -> None:
        async with self.lock(kernel.id):
            sandbox = require_running(await self.look(kernel))
            await self._amend(kernel, timeout=timeout, ends=_after(sandbox, timeout))

    async def set_retention(self, kernel: KernelHandle, retention: int | None) -> None:
        async with self.lock(kernel.id):
            sandbox = await self.look(kernel)
            ends = _after(sandbox, 0) if sandbox.lease.is_paused else sandbox.lease.ends  # it counts from now
            await self._amend(kernel, retention=retention, ends=ends)

    async def fork(self, kernel: KernelHandle, key: str, timeout: int) -> Sandbox:
        parent = await self.look(kernel)
        async with await kernel.fork(NewFork()) as child:
            try:
                model = await child.describe()
                ends, mark = _after(Sandbox(model, parent.lease), timeout), parent_mark(parent.id)
                lease = msgspec.structs.replace(
                    parent.lease, key=key, ends=ends, timeout=timeout, is_paused=False, parent=mark
                )
                return await self._store(child, model.warmcell.labels, lease)
            except BaseException:
                await child.remove()
                raise

    async def kill(self, kernel: KernelHandle) -> None:
        self._forget(kernel.id)  # first, so that the requests which now fail can tell why
        await kernel.remove()

    async def _pause(self, kernel: KernelHandle, sandbox: Sandbox, *, keep_memory: bool) -> None:
        await self._amend(kernel, is_paused=True, ends=_after(sandbox, 0))  # so that no request wakes it
        try:
            if not keep_memory or sandbox.model.warmcell.state == "dead":
                await kernel.restart()
            await kernel.suspend()
        except WarmcellError as error:
            with contextlib.suppress(WarmcellError):
                await self._amend(kernel, is_paused=False, ends=sandbox.lease.ends)
            if isinstance(error, KernelDead):  # whose status the SDK takes for "already paused"
                raise Unavailable(f"the sandbox was not paused, so try again: {error}") from error
            raise

    async def _resume(
        self, kernel: KernelHandle, sandbox: Sandbox, timeout: int, *, keep_memory: bool = True, key: str = ""
    ) -> Sandbox:
        await (kernel.resume() if keep_memory else kernel.restart())
        ends, key = _after(sandbox, timeout), key or sandbox.lease.key
        return await self._amend(kernel, key=key, is_paused=False, timeout=timeout, ends=ends)

    async def _amend(self, kernel: KernelHandle, **changes: Any) -> Sandbox:
        sandbox = await self.look(kernel)
        lease = msgspec.structs.replace(sandbox.lease, **changes)
        if lease == sandbox.lease:
            return sandbox
        return await self._store(kernel, sandbox.model.warmcell.labels, lease)

    async def _store(self, kernel: KernelHandle, labels: dict[str, str], lease: Lease) -> Sandbox:
        sandbox = Sandbox(await kernel.update(KernelUpdate(labels=labels | lease.label())), lease)
        self._watch(sandbox)
        return sandbox

    def _watch(self, sandbox: Sandbox, at_least: float = 0) -> None:
        self.tokens.issue(sandbox.id, sandbox.lease.key)
        self._check_after(sandbox.id, max(min(sandbox.due - time.time(), _LONGEST_WAIT), at_least))

    def _forget(self, id: str) -> None:
        self.tokens.forget(id)
        if timer := self._timers.pop(id, None):
            timer.cancel()

    def _check_after(self, id: str, delay: float) -> None:
        def begin() -> None:
            self._checks.add(check := aio.spawn(self._check(id)))
            check.add_done_callback(self._checks.remove)

        if id in self._timers:
            self._timers[id].cancel()
        self._timers[id] = asyncio.get_running_loop().call_later(delay, begin)

    async def _check(self, id: str) -> None:
        try:
            async with self.lock(id), await self._service.get(id) as kernel:
                sandbox = await self.look(kernel)
                lease, owner = sandbox.lease, sandbox.model.warmcell.owner
                is_due = sandbox.due <= time.time()
                if not (self._gateway.holds(id) or (is_due and not sandbox.model.warmcell.worker)):
                    self._forget(id)
                elif not is_due:
                    if lease.is_paused and sandbox.model.warmcell.state == "running":
                        await kernel.suspend()  # a request from before the pause, or another door, woke it
                    self._watch(sandbox)
                elif lease.pauses and not lease.is_paused:
                    with await self._gateway.hold(id):
                        await self._pause(kernel, sandbox, keep_memory=lease.keeps_memory)
                    self._audit.record("suspend", id, owner=owner)
                else:
                    await self.kill(kernel)
                    self._audit.record("expire", id, owner=owner)
        except NotFound:
            self._forget(id)
        except WarmcellError as error:
            log.warning("could not end the lease of sandbox %s: %s", id, error)
            self._check_after(id, aio.MAX_RETRY_DELAY)


@contextlib.asynccontextmanager
async def open_sandboxes(gateway: Gateway) -> AsyncIterator[Sandboxes]:
    sandboxes = Sandboxes(gateway)
    try:
        await sandboxes.load()
        yield sandboxes
    finally:
        await sandboxes.close()


async def among(service: KernelService, query: KernelQuery) -> AsyncIterator[Sandbox]:
    """The sandboxes that a caller reaches, read a page of that query at a time."""
    while True:
        page = await service.kernels(msgspec.structs.replace(query, label=[LEASE, *query.label]))
        for sandbox in filter(None, map(Sandbox.of, page)):
            yield sandbox
        if len(page) != query.limit:
            return
        query = msgspec.structs.replace(query, after=page[-1].cursor)


async def _all_of(service: KernelService) -> list[Sandbox]:
    return [sandbox async for sandbox in among(service, KernelQuery(limit=MAX_PAGE))]


def require_running(sandbox: Sandbox) -> Sandbox:
    if sandbox.lease.is_paused:
        raise Conflict(f"sandbox {sandbox.id} is paused; connect to it first")
    return sandbox


def _after(sandbox: Sandbox, seconds: int) -> float:
    """A lease's `ends`, for that long from now."""
    return round(time.time() + seconds - sandbox.started, 3)
