"""What the gateway's routes take and give. The SDK reads the same shapes."""

import contextlib
import http
import re
from collections.abc import Awaitable, Callable, Iterator
from typing import Annotated, Any, Literal

import msgspec

from warmcell import errors
from warmcell.protocol.catalog import STATE_PREFIX, checked_name
from warmcell.protocol.doors import Doors, Service
from warmcell_guest.shared.datasets import SLOTS

Seconds = Annotated[float, msgspec.Meta(ge=0, lt=1e9)]
Timeout = Annotated[float, msgspec.Meta(gt=0, lt=1e9)]
Label = Annotated[str, msgspec.Meta(max_length=4096)]
Env = dict[
    Annotated[str, msgspec.Meta(pattern=r"^[^=\x00]+$")], Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$")]
]
Script = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$")]
PathText = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$", max_length=4096)]
Alias = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
Labels = Annotated[
    dict[
        Annotated[str, msgspec.Meta(min_length=1, max_length=64)],
        Annotated[str, msgspec.Meta(max_length=256)],
    ],
    msgspec.Meta(max_length=32),
]
Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]
Lifetime = Annotated[float, msgspec.Meta(ge=1, le=86_400)]  # of a token or a link, in seconds
Amount = Annotated[int, msgspec.Meta(ge=1, le=2**31)]

NO_SUCH_ROUTE = "there is no such route"
NDJSON = "application/x-ndjson"
MAX_ENV = 128 * 1024
MAX_PAGE = 1000
MAX_COMMAND = 1000  # characters of a command that describe its process

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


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
        _check_env(self.env)
        _check_names(self.alias, self.labels)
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
        _check_names(self.alias or None, self.labels or {})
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
        _check_env(self.env)


class Shutdown(msgspec.Struct, forbid_unknown_fields=True):
    gracefully: bool = True  # whether ipykernel gets time to close the user's files


class Signal(msgspec.Struct, forbid_unknown_fields=True):
    number: Annotated[int, msgspec.Meta(ge=1, le=64)]  # Linux's


class Command(msgspec.Struct, forbid_unknown_fields=True):
    """A command for bash, to be run to its end. `cwd` is from /workspace, and `env` adds to the kernel's."""

    command: Script
    timeout: Timeout | None = None
    cwd: PathText | None = None
    env: Env = {}

    def __post_init__(self) -> None:
        _check_env(self.env)


class TerminalSize(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    columns: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 80
    rows: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 24


class NewProcess(msgspec.Struct, forbid_unknown_fields=True):
    """A command for bash, to be left running. `cwd` is from /workspace, and `env` adds to the kernel's."""

    command: Script
    cwd: PathText | None = None
    env: Env = {}
    pty: bool = False
    size: TerminalSize = TerminalSize()
    stdin: bool = True  # or else it reads nothing
    timeout: Timeout | None = None  # after which it is killed. Time spent suspended does not count
    followed: bool = False  # its output is about to be read, and none may be dropped before that

    def __post_init__(self) -> None:
        _check_env(self.env)


class ProcessModel(msgspec.Struct):
    id: str
    pid: int  # in the guest
    command: str  # its first MAX_COMMAND characters
    pty: bool
    started_at: str
    exit_code: int | None  # None while it runs; 128 and the number, for a signal
    output_bytes: int  # in all, kept or not


class Output(msgspec.Struct):
    """A piece of a process's output. `offset` counts both streams from their start, and shows any gap."""

    type: Literal["stdout", "stderr"]
    offset: int
    data: bytes


OutputSink = Callable[[Output], Awaitable[None]]


class OutputQuery(msgspec.Struct):
    offset: Annotated[int, msgspec.Meta(ge=0, lt=2**53)] = 0
    follow: bool = False  # until the process ends


class InputQuery(msgspec.Struct):
    close: bool = False  # stdin, after this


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


def _check_names(alias: str | None, labels: dict[str, str]) -> None:
    if any(_CONTROL.search(name) for name in (alias or "", *labels, *labels.values())):
        raise ValueError("an alias or a label cannot have a newline or another control character in it")
    if any("=" in key for key in labels):
        raise ValueError("a label's key cannot have = in it")


def _check_env(env: dict[str, str] | None) -> None:
    if len(msgspec.json.encode(env)) > MAX_ENV:
        raise ValueError(f"`env` may hold {MAX_ENV // 1024} KiB; put larger values in a file")
