"""The control plane's routes for sandboxes."""

import asyncio
import hashlib
import math
import time
import urllib.parse

from warmcell._util.units import MIB
from warmcell.errors import InvalidInput, Unsupported, WarmcellError
from warmcell.models import KernelQuery, KernelUpdate, NewKernel, validating
from warmcell.protocol.message import timestamp
from warmcell.server.e2b import shapes, snapshots
from warmcell.server.e2b.base import Control, InSandbox
from warmcell.server.e2b.lease import MAX_METADATA, TEMPLATE, Lease, Sandbox, unix_time
from warmcell.server.e2b.sandboxes import among, require_running
from warmcell.server.operations import Access, Place, operation

_CPU_SAMPLE = 0.25  # seconds


class _Granting(Control):
    def grant(self, sandbox: Sandbox) -> dict[str, object]:
        """What a client needs to use a sandbox."""
        token = self.sandboxes.tokens.issue(sandbox.id, self.caller.id)
        return shapes.summary(sandbox) | {"envdAccessToken": token, "trafficAccessToken": token}


class AllSandboxes(_Granting):
    states: tuple[str, ...] = ("running", "paused")

    @operation("List sandboxes", Access.OWNER, query=shapes.SandboxQuery)
    async def get(self) -> None:
        query = self.query(shapes.SandboxQuery)
        states = {state for some in query.state for state in some.split(",")} or set(self.states)
        pairs = urllib.parse.parse_qsl(query.metadata, keep_blank_values=True)
        metadata = {urllib.parse.unquote(key): urllib.parse.unquote(value) for key, value in pairs}
        try:
            earliest = unix_time(query.startedAfter) if query.startedAfter else 0
        except ValueError:
            raise InvalidInput("`startedAfter` must be a time, such as 2030-01-31T12:00:00Z") from None
        labels, newest_first = [f"{key}={value}" for key, value in metadata.items()], query.order == "desc"
        pages = KernelQuery(
            labels[:MAX_METADATA], None, query.limit + 1, query.nextToken or None, newest_first
        )
        found: dict[str, Sandbox] = {}
        async for sandbox in among(self.service, pages):
            if (
                sandbox.state in states
                and metadata.items() <= sandbox.metadata.items()
                and query.template in ("", sandbox.template)
                and sandbox.started >= earliest
            ):
                found[sandbox.model.cursor] = sandbox
            if len(found) > query.limit:
                break
        page = self.page_of(found, query.nextToken, query.limit, newest_first=newest_first)
        self.reply(list(map(shapes.detail, page)))

    @operation(
        "Create a sandbox",
        Access.OWNER,
        status=201,
        action="create",
        takes=shapes.NewSandbox,
        place=Place.ROOM,
    )
    async def post(self) -> None:
        wanted = self.body(shapes.NewSandbox)
        wanted.check()
        lease = Lease(
            key=self.caller.id,
            ends=wanted.timeout,
            timeout=wanted.timeout,
            pauses=wanted.auto_pause,
            keeps_memory=wanted.auto_pause_memory,
            auto_resume=bool(wanted.auto_resume and wanted.auto_resume.enabled),
            retention=_within(self.gateway.settings.suspended_ttl, wanted.paused_retention_seconds),
        )
        kernelspec = await snapshots.kernelspec_for(wanted.template, self.service, self.gateway.settings)
        retry = self.request.headers.get("Idempotency-Key")  # as an alias, it finds what the first try made
        with validating():
            new = NewKernel(
                name=kernelspec,
                alias=f"e2b-{hashlib.sha256(retry.encode()).hexdigest()[:32]}" if retry else None,
                labels=(wanted.metadata or {}) | {TEMPLATE: wanted.template} | lease.label(),
                env=wanted.env_vars,
                memory_mib=wanted.memory_mib,
                cpus=wanted.cpu_count,
                allow=wanted.network.allowed() if wanted.network else [],
                keep_home=True,
            )
        async with await self.service.create(new) as kernel:
            self.kernel_id = kernel.id
            if kernel.is_new:  # the time that it took to start is not the caller's
                await self.sandboxes.set_timeout(kernel, wanted.timeout)
            self.reply(self.grant(await self.sandboxes.look(kernel)))


class OldSandboxes(AllSandboxes):
    states = ("running",)


class OneSandbox(_Granting):
    @operation("Describe a sandbox", Access.OWNER, place=Place.ANYWHERE)
    async def get(self, id: str) -> None:
        self.reply(shapes.detail(self.sandbox) | self.grant(self.sandbox))

    @operation("Kill a sandbox", Access.OWNER, status=204, action="stop", place=Place.HOLDER_IF_ANY)
    async def delete(self, id: str) -> None:
        await self.sandboxes.kill(self.kernel)
        self.reply()


class Connect(_Granting):
    @operation("Connect to a sandbox", Access.OWNER, action="resume", takes=shapes.Connection)
    async def post(self, id: str) -> None:
        wanted = self.body(shapes.Connection)
        wanted.check(self.sandbox.model)
        sandbox = await self.sandboxes.connect(
            self.kernel, self.caller.id, wanted.timeout, keep_memory=wanted.memory
        )
        self.reply(self.grant(sandbox), 201 if self.sandbox.lease.is_paused else 200)


class Pause(Control):
    @operation("Pause a sandbox", Access.OWNER, status=204, action="suspend", takes=shapes.Pause)
    async def post(self, id: str) -> None:
        await self.sandboxes.pause(self.kernel, keep_memory=self.body(shapes.Pause).memory)
        self.reply()


class Timeout(Control):
    @operation("Set a sandbox's timeout", Access.OWNER, status=204, action="update", takes=shapes.NewTimeout)
    async def post(self, id: str) -> None:
        await self.sandboxes.set_timeout(self.kernel, self.body(shapes.NewTimeout).timeout)
        self.reply()


class Retention(Control):
    @operation(
        "Set how long a sandbox may stay paused",
        Access.OWNER,
        status=204,
        action="update",
        takes=shapes.NewRetention,
    )
    async def put(self, id: str) -> None:
        wanted = self.body(shapes.NewRetention).paused_retention_seconds
        most = self.sandbox.model.warmcell.policy["suspended_ttl"]
        await self.sandboxes.set_retention(self.kernel, _within(most, wanted))
        self.reply()


class Network(Control):
    @operation("Replace a sandbox's doors", Access.OWNER, status=204, action="update", takes=shapes.Network)
    async def put(self, id: str) -> None:
        with validating():
            changes = KernelUpdate(allow=self.body(shapes.Network).allowed())
        await self.kernel.update(changes)
        self.reply()


class Fork(_Granting):
    @operation("Fork a sandbox", Access.OWNER, status=201, action="fork", takes=shapes.NewForks)
    async def post(self, id: str) -> None:
        wanted, results, forks = self.body(shapes.NewForks), list[object](), list[str]()
        require_running(self.sandbox)
        self.details["forks"] = forks
        for _ in range(wanted.count):
            try:
                fork = await self.sandboxes.fork(self.kernel, self.caller.id, wanted.timeout)
            except WarmcellError as error:
                results.append({"error": {"code": error.status, "message": str(error)}})
            else:
                results.append({"sandbox": self.grant(fork)})
                forks.append(fork.id)
        self.reply(results)


class Metrics(Control):
    @operation("Measure a sandbox now. No history is kept", Access.OWNER, query=shapes.Period)
    async def get(self, id: str) -> None:
        period, now, began = self.query(shapes.Period), int(time.time()), time.monotonic()
        end = math.inf if period.end is None else period.end
        if self.sandbox.lease.is_paused or not period.start <= now <= end:
            self.reply([])
            return
        await asyncio.sleep(_CPU_SAMPLE)
        before, kernel = self.sandbox.model.warmcell.usage, (await self.kernel.describe()).warmcell
        share = (
            (kernel.usage.cpu_seconds - before.cpu_seconds) / (time.monotonic() - began) / kernel.size["cpus"]
        )
        sample = {
            "timestamp": timestamp(now),
            "timestampUnix": now,
            "cpuCount": kernel.size["cpus"],
            "cpuUsedPct": round(100 * min(max(share, 0), 1), 1),
            "memUsed": kernel.usage.memory_bytes,
            "memTotal": kernel.size["memory_mib"] * MIB,
            "memCache": 0,  # the host cannot tell it from the rest
            "diskUsed": kernel.usage.disk_bytes,
            "diskTotal": kernel.size["disk_mib"] * MIB,
        }
        self.reply([sample])


class Health(InSandbox):
    wakes = False

    @operation("Say whether a sandbox is running", Access.KERNEL, status=204, place=Place.ANYWHERE)
    async def get(self) -> None:
        self.reply()


class NotOffered(Control):
    @operation("Refuse", Access.OWNER)
    async def get(self, path: str) -> None:
        raise Unsupported(
            "warmcell has no volumes or secrets; its own SDK has datasets and services in their place"
        )

    post = put = patch = delete = get


def _within(suspended_ttl: float, retention: int | None) -> int | None:
    if retention and 0 < suspended_ttl < retention:
        raise InvalidInput(
            f"this gateway's `suspended_ttl` keeps a paused sandbox for {suspended_ttl:g} s at most"
        )
    return retention
