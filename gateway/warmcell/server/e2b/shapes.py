"""What the control plane's routes take and give, and what that means for a kernel."""

import math
from typing import Annotated, Any, Literal

import msgspec

from warmcell.errors import InvalidInput, Unsupported
from warmcell.models import MAX_PAGE, KernelModel
from warmcell.protocol.fields import Amount, Env, Labels
from warmcell.protocol.message import timestamp
from warmcell.server.e2b.lease import MAX_METADATA, PREFIX, Sandbox, unix_time
from warmcell.server.e2b.sandboxes import DEFAULT_TIMEOUT

ENVD_VERSION = "0.6.4"  # the SDK chooses its features by this
DOMAIN = "ports-are-not-published.invalid"  # `get_host` builds on it, and no resolver knows it
MAX_FORKS = 20

Seconds = Annotated[int, msgspec.Meta(ge=0, lt=10**9)]
Retention = Annotated[int, msgspec.Meta(ge=1, le=100 * 366 * 86_400)]
PageSize = Annotated[int, msgspec.Meta(ge=1, le=MAX_PAGE)]


class Shape(msgspec.Struct, rename="camel"):
    """A body in E2B's spelling. As at E2B, a field that is not known is ignored."""


class Network(Shape):
    """A sandbox's network options. Only `allow_out` opens anything, so those that close are not read."""

    allow_out: list[str] | None = None
    rules: dict[str, Any] | None = None
    egress_proxy: dict[str, Any] | None = None
    dns_servers: list[str] | None = None

    def allowed(self) -> list[str]:
        """As a kernel's `allow`."""
        _refuse(self, "rules", "egress_proxy", "dns_servers")
        hosts = [entry.removesuffix("/32") for entry in self.allow_out or ()]
        if ranges := [entry for entry in hosts if "/" in entry]:
            raise InvalidInput(f"`allow_out` cannot have a range such as {ranges[0][:100]!r}; name each host")
        return hosts


class AutoResume(Shape):
    enabled: bool = False


class NewSandbox(Shape):
    template: Annotated[str, msgspec.Meta(max_length=256)] = msgspec.field(name="templateID", default="base")
    timeout: Seconds = DEFAULT_TIMEOUT
    metadata: Labels | None = None
    env_vars: Env | None = None
    cpu_count: Amount | None = None
    memory_mib: Amount | None = msgspec.field(name="memoryMB", default=None)
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: AutoResume | None = None
    paused_retention_seconds: Retention | None = None
    network: Network | None = None
    mcp: dict[str, Any] | None = None
    iam: dict[str, Any] | None = None
    volume_mounts: list[Any] | None = None

    def check(self) -> None:
        _refuse(self, "mcp", "iam", "volume_mounts")
        metadata = self.metadata or {}
        if len(metadata) > MAX_METADATA or any(key.startswith(PREFIX) for key in metadata):
            raise InvalidInput(f"`metadata` may have {MAX_METADATA} keys, and none may begin with {PREFIX!r}")


class Connection(Shape):
    timeout: Seconds = DEFAULT_TIMEOUT
    memory: bool = True
    cpu_count: Amount | None = None
    memory_mib: Amount | None = msgspec.field(name="memoryMB", default=None)

    def check(self, kernel: KernelModel) -> None:
        size = kernel.warmcell.size
        if (self.cpu_count or 0) > size["cpus"] or (self.memory_mib or 0) > size["memory_mib"]:
            raise Unsupported("a sandbox keeps the size that it was made with; create a larger one")


class Pause(Shape):
    memory: bool = True


class NewTimeout(Shape):
    timeout: Seconds


class NewRetention(Shape):
    paused_retention_seconds: Retention | None


class NewForks(Shape):
    timeout: Seconds = DEFAULT_TIMEOUT
    count: Annotated[int, msgspec.Meta(ge=1, le=MAX_FORKS)] = 1


class SandboxQuery(msgspec.Struct):
    metadata: str = ""  # a query string, each of whose keys and values is quoted once more
    state: list[str] = []
    template: str = ""
    order: Literal["asc", "desc"] = "desc"
    limit: PageSize = 100
    startedAfter: str = ""
    nextToken: str = ""


class Period(msgspec.Struct):
    start: int = 0
    end: int | None = None


def summary(sandbox: Sandbox) -> dict[str, object]:
    return {
        "sandboxID": sandbox.id,
        "templateID": sandbox.template,
        "alias": sandbox.template,
        "clientID": "warmcell",
        "envdVersion": ENVD_VERSION,
        "domain": DOMAIN,
    }


def detail(sandbox: Sandbox) -> dict[str, object]:
    """Describe a sandbox in full. Its times take the gateway's own limits into account."""
    kernel, lease = sandbox.model.warmcell, sandbox.lease
    removal = unix_time(kernel.expires_at) if kernel.expires_at else math.inf
    expires = min(sandbox.due, removal) if lease.is_paused else math.inf
    return summary(sandbox) | {
        "state": sandbox.state,
        "startedAt": kernel.created_at,
        "endAt": timestamp(min(sandbox.ends, removal)),
        "expiresAt": timestamp(expires) if expires < math.inf else None,
        "pausedRetentionSeconds": lease.retention or round(kernel.policy["suspended_ttl"]) or None,
        "cpuCount": kernel.size["cpus"],
        "memoryMB": kernel.size["memory_mib"],
        "diskSizeMB": kernel.size["disk_mib"],
        "metadata": sandbox.metadata,
        "allowInternetAccess": False,
        "network": {"allowOut": [host.removesuffix(":443") for host in kernel.allow]},
        "lifecycle": {"autoResume": lease.auto_resume, "onTimeout": "pause" if lease.pauses else "kill"},
    }


def _refuse(shape: Shape, *names: str) -> None:
    for name in names:
        if getattr(shape, name):
            raise Unsupported(f"warmcell does not offer `{name}`; leave it out")
