"""What a gateway's routes share: its host, tokens, metrics and audit log."""

import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING

import msgspec

from warmcell.bundle.records import Record
from warmcell.doors.connection import Connection
from warmcell.errors import WarmcellError
from warmcell.image import images
from warmcell.manager import sizes
from warmcell.manager.backlog import Backlog
from warmcell.manager.durable_host import DurableHost, open_host
from warmcell.manager.host import HostKernels
from warmcell.manager.observer import Observer
from warmcell.protocol.callers import CallerModel, UsageModel, Use
from warmcell.server.audit_log import Audit
from warmcell.server.callers import Callers
from warmcell.server.inflight import InFlight
from warmcell.server.metrics import Metrics
from warmcell.server.preview_links import Links
from warmcell.server.tokens import Token, Tokens
from warmcell.service import KernelService
from warmcell.service.local.scope import Scope
from warmcell.service.local.service import LocalService
from warmcell.settings import Settings

if TYPE_CHECKING:
    from warmcell.cluster.shared import Cluster
    from warmcell.cluster.worker import Worker


@dataclasses.dataclass(frozen=True)
class Gateway:
    settings: Settings
    callers: Callers
    in_flight: InFlight
    audit: Audit
    metrics: Metrics
    links: Links
    _host: HostKernels
    _backlog: Backlog
    worker: "Worker | None"  # in a cluster
    _service: Callable[..., KernelService]

    def service_for(self, caller: Token, settings: Settings | None = None) -> KernelService:
        """The kernels that `caller` reaches. To it, anyone else's do not exist."""
        return self._service(Scope(caller.owner, caller.admin, caller.kernel), settings)

    def service_for_preview(self, kernel_id: str) -> KernelService:
        """The one kernel that a preview's link names."""
        return self._service(Scope("", kernel=kernel_id))

    def holds(self, kernel_id: str) -> bool:
        return kernel_id in self._host.kernels

    async def hold(self, kernel_id: str | None) -> contextlib.ExitStack:
        """In a cluster, keep a kernel here until what is returned is closed. One host has all of its own."""
        return await self.worker.hold(kernel_id) if self.worker else contextlib.ExitStack()

    async def kernel_of_session(self, id: str) -> str | None:
        from warmcell.cluster import sessions

        assert self.worker is not None
        return await sessions.kernel_of(self.worker.host.cluster.database, id)

    def describe(self, caller: Token) -> CallerModel:
        offered = {}
        for name, image in images.kernelspecs(self.settings).items():
            with contextlib.suppress(WarmcellError):  # one damaged recipe must not hide the other images
                offered[name] = list(map(dataclasses.asdict, sizes.offered(self.settings, image)))
        return CallerModel(caller.owner, caller.admin, caller.kernel, offered)

    async def usage(self) -> UsageModel:
        limits, owner_limits = (
            Use(*(getattr(self.settings, prefix + field) for field in Use.__struct_fields__))
            for prefix in ("max_", "owner_max_")
        )
        owners, total = await self._host.admission.use_by_owner(), Use()
        for use in owners.values():
            total.add(*msgspec.structs.astuple(use))
        return UsageModel(total, Use(limits.kernels) if self.worker else limits, dict(owners), owner_limits)

    def scrape(self) -> bytes:
        return self.metrics.scrape(self._host, self._backlog)


@dataclasses.dataclass(frozen=True)
class _Recorder(Observer):
    metrics: Metrics
    audit: Audit

    def on_step(self, step: str, seconds: float) -> None:
        self.metrics.seconds[step].observe(seconds)

    def on_create(self, *, was_spare: bool) -> None:
        (self.metrics.pool_hits if was_spare else self.metrics.pool_misses).inc()

    def on_expiry(self, record: Record) -> None:
        self.audit.record("expire", record.id, owner=record.owner)

    def on_pip_request(self, record: Record, packages: list[str], outcome: str) -> None:
        self.audit.record("pip install", record.id, owner=record.owner, packages=packages, outcome=outcome)

    def on_connection(self, record: Record, connection: Connection) -> None:
        self.audit.record("connection", record.id, owner=record.owner, **connection.fields())


@contextlib.asynccontextmanager
async def open_gateway(
    settings: Settings, admin_token: str, cluster: "Cluster | None"
) -> AsyncIterator[Gateway]:
    async with contextlib.AsyncExitStack() as stack:
        folder, metrics, hub, worker = settings.state_folder, Metrics(), None, None
        audit = stack.enter_context(contextlib.closing(Audit(folder)))
        service: Callable[..., KernelService]
        if cluster:
            from warmcell.cluster.sessions import WithSessionRows
            from warmcell.cluster.worker import open_worker

            tokens = Tokens.in_cluster(cluster.database, admin_token)
            worker = await stack.enter_async_context(
                open_worker(settings, cluster, _Recorder(metrics, audit))
            )
            host: DurableHost = worker.host
            service = functools.partial(WithSessionRows, worker.host)
        else:
            tokens = stack.enter_context(contextlib.closing(Tokens.in_folder(folder, admin_token)))
            host = await stack.enter_async_context(open_host(folder, settings, _Recorder(metrics, audit)))
            tokens.open()  # only now, as loading the host may have replaced a damaged database
            host.resume_interrupted()
            service = functools.partial(LocalService, host)
        if settings.hub_url:
            from warmcell.server.hub import Hub

            stack.push_async_callback((hub := Hub(settings.hub_url, settings.hub_service)).close)
        callers = Callers(tokens, hub)
        in_flight = stack.enter_context(contextlib.closing(InFlight(callers)))
        backlog = stack.enter_context(contextlib.closing(Backlog(host.kernels.values())))
        yield Gateway(
            settings, callers, in_flight, audit, metrics, Links(settings), host, backlog, worker, service
        )
