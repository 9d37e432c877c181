"""What the gateway's routes take and give. The SDK reads the same shapes."""

import contextlib
import http
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec

from warmcell import errors
from warmcell.protocol.catalog import STATE_PREFIX, checked_name
from warmcell.protocol.doors import Doors, Service
from warmcell.protocol.fields import (
    Alias,
    Amount,
    Env,
    Label,
    Labels,
    Lifetime,
    PathText,
    Port,
    Seconds,
    Timeout,
    check_env,
    check_names,
)
from warmcell_guest.shared.datasets import SLOTS

NO_SUCH_ROUTE = "there is no such route"
NDJSON = "application/x-ndjson"
MAX_PAGE = 1000


class Problem(msgspec.Struct, omit_defaults=True):
    """A refusal or a failure. `code` names its class in `warmcell.errors`."""

    reason: str
    message: str
    code: str | None = None
    limit: str | None = None  # the setting or the limit that was reached
    errno: int | None = None  # the guest's

    @classmethod
    def of(cls, error: errors.WarmcellError) -> "Problem":
        limit, errno = getattr(error, "limit", None), getattr(error, "errno", None)
        return cls(http.HTTPStatus(error.status).phrase, str(error), errors.code_of(error), limit, errno)


class PolicyOptions(msgspec.Struct, kw_only=True):
    """A kernel's own policy, within the gateway's. In seconds, where 0 is never."""

    idle_suspend: Seconds | None = None
    suspended_ttl: Seconds | None = None
    max_lifetime: Seconds | None = None


class NewKernel(PolicyOptions):
    name: str | None = None
    env: Env | None = None
    share_with: Annotated[str, msgspec.Meta(min_length=1, max_length=256)] | None = None  # a session_id
    auto_restart: bool = True  # or else a kernel that dies stays dead until it is restarted
    alias: Alias | None = None  # if the owner has a kernel of this name, that one is the answer, as it is
    labels: Labels = {}
    memory_mib: Amount | None = None  # the least of each that will do
    cpus: Amount | None = None
    disk_mib: Amount | None = None
    allow: list[str] = []  # each HOST[:PORT] or *.DOMAIN[:PORT] that its proxy may reach
    services: dict[str, str | Service] = {}
    datasets: Annotated[list[str], msgspec.Meta(max_length=SLOTS)] = []  # each is read-only at /data/NAME
    start_from: str | None = None  # a saved state, which decides the image and the size
    keep_home: bool = False  # make /home/user a second name for /workspace, and the working folder

    def __post_init__(self) -> None:
        if self.keep_home and self.share_with:
            raise ValueError("a kernel that shares a project cannot have `keep_home`")
        if self.name and self.name.startswith(STATE_PREFIX) and not self.start_from:
            self.start_from, self.name = self.name.removeprefix(STATE_PREFIX), None
        for name in [*self.datasets, *([] if self.start_from is None else [self.start_from])]:
            checked_name(name)
        check_env(self.env)
        check_names(self.alias, self.labels)
        Doors.of(self.allow, self.services)

    @property
    def doors(self) -> Doors:
        return Doors.of(self.allow, self.services)

    @property
    def size(self) -> dict[str, int]:
        """The parts of a size that it names."""
        parts = {"memory_mib": self.memory_mib, "cpus": self.cpus, "disk_mib": self.disk_mib}
        return {name: least for name, least in parts.items() if least}


class KernelUpdate(PolicyOptions, forbid_unknown_fields=True):
    """What is left out stays as it is. An `alias` of null takes the name away.

    Each of `labels`, `allow` and `services` replaces all that there was. A service of null is kept as it is.
    """

    alias: Alias | msgspec.UnsetType | None = msgspec.UNSET
    labels: Labels | None = None
    allow: list[str] | None = None
    services: dict[str, str | Service | None] | None = None

    def __post_init__(self) -> None:
        check_names(self.alias or None, self.labels or {})
        Doors.of(
            self.allow or [], {name: one for name, one in (self.services or {}).items() if one is not None}
        )

    def doors(self, before: Doors) -> Doors:
        allow = list(map(str, before.allow)) if self.allow is None else self.allow
        named = before.services if self.services is None else self.services
        try:
            with validating():
                return Doors.of(allow, {name: one or before.services[name] for name, one in named.items()})
        except KeyError as error:
            raise errors.InvalidInput(f"the kernel has no service {str(error)[:70]} to keep") from None


class KernelQuery(msgspec.Struct, omit_defaults=True):
    """Which kernels to list, and which page of them."""

    label: Annotated[list[str], msgspec.Meta(max_length=32)] = []  # each is KEY=VALUE, or KEY for any value
    alias: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=MAX_PAGE)] | None = None
    after: str | None = None  # the `cursor` of the last kernel that was seen, which need not exist now
    newest_first: bool = False

    def is_on_page(self, place: str) -> bool:
        """Whether a cursor comes after `after`."""
        return not self.after or (place < self.after if self.newest_first else place > self.after)

    def matches(self, alias: str | None, labels: dict[str, str]) -> bool:
        wanted = (label.partition("=") for label in self.label)
        has_labels = all(
            labels.get(key) == value if equals else key in labels for key, equals, value in wanted
        )
        return has_labels and self.alias in (None, alias)


class SuspendQuery(msgspec.Struct):
    if_idle: bool = False  # leave it awake if it is at work, where otherwise a cell would be frozen


class NewFork(PolicyOptions, forbid_unknown_fields=True):
    keep_random_state: bool = False


class Cell(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    code: str
    timeout: Timeout | None = None
    store_history: bool = True  # whether it counts as a cell
    env: Env = {}  # set while it runs
    forms: Literal["warmcell", "e2b"] = "warmcell"  # whose shapes its tables and charts have

    def __post_init__(self) -> None:
        check_env(self.env)


class Shutdown(msgspec.Struct, forbid_unknown_fields=True):
    gracefully: bool = True  # whether ipykernel gets time to close the user's files


class Signal(msgspec.Struct, forbid_unknown_fields=True):
    number: Annotated[int, msgspec.Meta(ge=1, le=64)]  # Linux's


class PathQuery(msgspec.Struct):
    """A path from /workspace, or an absolute one."""

    path: PathText


class StatQuery(PathQuery):
    follow_links: bool = True


class NewFolder(msgspec.Struct, forbid_unknown_fields=True):
    path: PathText


class Move(msgspec.Struct, forbid_unknown_fields=True):
    source: PathText
    target: PathText  # its new name, and not a folder to put it in


class Packages(msgspec.Struct, forbid_unknown_fields=True):
    """Python packages, each a name with any extras and versions: no URL, path or option."""

    packages: list[Label]


class Installation(msgspec.Struct):
    """What an install has changed. All is empty if the kernel had what was asked for."""

    installed: dict[str, str] = {}  # each package's version, with those of what it needed
    replaced: dict[str, str] = {}  # the version that some of them had before
    needs_restart: list[str] = []  # those of them that the kernel had imported, and still runs as they were

    def __str__(self) -> str:
        if not self.installed:
            return "Nothing to install: the kernel has all that was asked for."
        lines = [f"Successfully installed {' '.join(map('-'.join, self.installed.items()))}"]
        for name in self.needs_restart:
            lines.append(
                f"The kernel has already imported {name} {self.replaced[name]}: "
                f"restart it to use {self.installed[name]}."
            )
        return "\n".join(lines)


class Project(msgspec.Struct, forbid_unknown_fields=True):
    """Where a shared folder is on its client's host, and the notebook's folder from there."""

    root: PathText
    notebook_folder: PathText


class Refresh(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """What has changed in a shared folder."""

    superseded: Annotated[list[PathText], msgspec.Meta(max_length=100)] = []  # files that the kernel has too
    touched: Annotated[list[PathText], msgspec.Meta(max_length=100)] = []  # folders that it has listed
    project: Project | None = None  # for a kernel that may have started since it was last told


class Ports(msgspec.Struct):
    port: Port  # in the guest
    local_port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 0


class NewPreview(msgspec.Struct, forbid_unknown_fields=True):
    expires: Lifetime = 3600


class PreviewModel(msgspec.Struct):
    url: str
    expires_at: str


class ServiceModel(msgspec.Struct):
    url: str
    methods: list[str]  # none for TCP
    headers: list[str]  # only their names

    @classmethod
    def of(cls, service: Service) -> "ServiceModel":
        return cls(
            service.url, [] if service.scheme == "tcp" else list(service.methods), list(service.headers)
        )


class Usage(msgspec.Struct):
    cpu_seconds: float
    memory_bytes: int
    disk_bytes: int


class Details(msgspec.Struct):
    state: Literal["starting", "running", "suspended", "dead"]
    backend: str
    accelerator: str
    transport: str
    image: str
    owner: str
    suspended_bytes: int
    created_at: str
    suspends_at: str | None
    expires_at: str | None
    memory_lost: bool
    size: dict[str, int]
    policy: dict[str, float]
    usage: Usage
    latency: dict[str, float]
    waiting_for: str | None = None  # what a running kernel is paused for, such as room on the host's disk
    alias: str | None = None
    labels: dict[str, str] = {}
    parent: str | None = None  # the id of the kernel that it is a fork of, which may have gone
    allow: list[str] = []
    services: dict[str, ServiceModel] = {}
    datasets: list[str] = []
    start_from: str | None = None  # the name that its saved state had
    worker: str | None = None  # in a cluster, the one that holds it. None does while it sleeps
    files_from: str | None = None  # with `memory_lost`, if its worker was lost: the time of its files


class KernelModel(msgspec.Struct):
    id: str
    name: str
    last_activity: str
    execution_state: str
    connections: int
    warmcell: Details

    @property
    def cursor(self) -> str:
        return cursor(self.warmcell.created_at, self.id)


class NewCheckpoint(msgspec.Struct, forbid_unknown_fields=True):
    name: str


class CheckpointModel(msgspec.Struct):
    name: str
    created_at: str
    stored_bytes: int


class NewToken(msgspec.Struct, forbid_unknown_fields=True):
    expires: Lifetime = 3600


class TokenModel(msgspec.Struct):
    id: str
    token: str
    expires_at: str


class KernelChoice(msgspec.Struct):
    id: str | None = None
    name: str | None = None


class SessionFields(msgspec.Struct):
    path: Label | None = None
    name: Label | None = None
    type: Label | None = None
    kernel: KernelChoice | None = None


class SessionModel(msgspec.Struct, omit_defaults=True):
    id: str
    path: str
    name: str
    type: str
    kernel: KernelModel
    notebook: dict[str, str] | None = None


class KernelspecModel(msgspec.Struct):
    name: str
    spec: dict[str, Any]
    resources: dict[str, str]


class KernelspecList(msgspec.Struct):
    default: str
    kernelspecs: dict[str, KernelspecModel]


def cursor(created_at: str, id: str) -> str:
    """A kernel's place in a list."""
    return f"{created_at}_{id}"


@contextlib.contextmanager
def validating() -> Iterator[None]:
    """Turn a shape's refusal into InvalidInput, as decoding would, where the shape is built by hand."""
    try:
        yield
    except ValueError as error:
        raise errors.InvalidInput(str(error)) from None
