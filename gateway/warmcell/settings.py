"""The settings, each defined once. A flag beats `WARMCELL_<NAME>`, which beats the config file."""

import contextlib
import dataclasses
import difflib
import math
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import msgspec
import platformdirs

from warmcell.errors import InvalidInput
from warmcell.protocol import catalog, destinations
from warmcell.protocol.doors import Doors, Service

NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,62}")
SIZES = ("memory_mib", "cpus", "disk_mib")

SizeParts = tuple[tuple[str, int], ...]  # some of SIZES, each with its value


def _whole_number(low: int, high: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if not re.fullmatch(r"[0-9]{1,12}", str(value).strip()) or not low <= int(str(value)) <= high:
            raise ValueError(f"a whole number from {low} to {high}")
        return int(str(value))

    return parse


def seconds(value: object) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 <= number < 1e9:
        raise ValueError("a number of seconds, 0 or more")
    return number


def _at_least(least: float) -> Callable[[object], float]:
    def parse(value: object) -> float:
        with contextlib.suppress(ValueError):
            if seconds(value) >= least:
                return seconds(value)
        raise ValueError(f"a number of seconds, {least:g} or more")

    return parse


def _true_or_false(value: object) -> bool:
    if str(value).lower() not in ("true", "false", "1", "0"):
        raise ValueError("true or false")
    return str(value).lower() in ("true", "1")


def _one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if value not in choices:
            nearest = difflib.get_close_matches(str(value).lower(), choices, n=1)
            raise ValueError(
                f"one of {', '.join(choices)}" + "".join(f" (did you mean {word!r}?)" for word in nearest)
            )
        return str(value)

    return parse


def _matching(pattern: re.Pattern[str], description: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if not isinstance(value, str) or not pattern.fullmatch(value):
            raise ValueError(description)
        return value

    return parse


def _list_of(
    item: Callable[[object], str], tidy: Callable[[str], str] = lambda text: text.lower().rstrip("/")
) -> Callable[[object], tuple[str, ...]]:
    def parse(value: object) -> tuple[str, ...]:
        items = value if isinstance(value, list | tuple) else str(value).replace(",", " ").split()
        return tuple(tidy(item(one)) for one in items)

    return parse


def _base_path(value: object) -> str:
    path = _matching(re.compile(r"/?([A-Za-z0-9_~-][A-Za-z0-9._~-]*(/|\Z))*"), "a path, such as /warmcell")(
        value
    )
    return f"/{path.strip('/')}".rstrip("/")


def _path(value: object) -> Path:
    if not isinstance(value, str | Path) or not str(value) or "\0" in str(value):
        raise ValueError("a path")
    return Path(os.path.expanduser(value)).absolute()


def _project_root(value: object) -> str:
    return str(value if value in ("auto", "notebook") else _path(value))


def _sizes(value: object) -> tuple[SizeParts, ...]:
    """Each is a table, or is written MEMORY_MIB[xCPUS[xDISK_MIB]]."""

    def one(size: object) -> SizeParts:
        if not isinstance(size, dict):
            numbers = str(size).lower().split("x", len(SIZES) - 1)
            size = dict(zip(SIZES, numbers, strict=False))
        if not size or not set(size) <= set(SIZES):
            raise ValueError(f"a list in which each size has some of {', '.join(SIZES)}")
        parts = []
        for name, number in size.items():
            try:
                parts.append((name, FIELDS[name].metadata["parse"](number)))
            except ValueError as error:
                raise ValueError(f"a list like 512,8192x4,32768x8x16384, where {name} is {error}") from None
        return tuple(parts)

    return tuple(map(one, value if isinstance(value, list | tuple) else str(value).replace(",", " ").split()))


def _destination(value: object) -> str:
    try:
        return str(destinations.pattern(str(value)))
    except ValueError as error:
        raise ValueError(f"a list in which each entry is {error}") from None


def _services(value: object) -> tuple[tuple[str, Service], ...]:
    """A table, or NAME=URL for each. Only a table can give headers, which keeps them off command lines."""
    if isinstance(value, str):
        value = dict(pair.partition("=")[::2] for pair in value.replace(",", " ").split())
    try:
        named = msgspec.convert(msgspec.to_builtins(value), dict[str, str | Service])
        return tuple(Doors.of([], named).services.items())
    except (TypeError, ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"names with their URLs, like db=tcp://db.internal:5432: {error}") from None


def _setting(default: object, parse: Callable[[object], object], help: str, *, secret: bool = False) -> Any:
    factory = default if callable(default) else lambda: default
    return dataclasses.field(
        default_factory=factory, repr=not secret, metadata={"parse": parse, "help": help}
    )


_image_name = _matching(NAME, "a name of lower-case letters, digits, dots, dashes and underscores")
_entry_name = _matching(catalog.NAME, f"a name of {catalog.NAME_RULE}")
_url = _matching(re.compile(r"https?://[^\s/?#@]+(/[^\s?#]*)?"), "like http://host:8888, with no token in it")
_hosts = _list_of(_matching(re.compile(r"[\w.-]+"), "a list of host names, with no port"))
_origins = _list_of(_matching(re.compile(r"[\w+-]+://[\w.:\[\]-]+/?"), "a list like https://app.example.com"))
_variables = _list_of(
    _matching(re.compile(r"[A-Za-z_]\w*"), "a list of variables' names, with no values"), str
)
_packages = _list_of(
    _matching(
        re.compile(r"\*|[A-Za-z0-9][A-Za-z0-9._-]*"), "a list of packages' names with no versions, or *"
    )
)
_destinations = _list_of(_destination, str)
_wildcard_origin = _matching(
    re.compile(r"https?://\*(\.[a-z0-9-]+)+(:[0-9]{1,5})?"), "like https://*.previews.example.com"
)
_service = _matching(re.compile(r"[^\s!=]+"), "a service's name")
_database_url = _matching(re.compile(r"postgres(ql)?://\S*"), "like postgresql://USER:PASSWORD@HOST/NAME")
_store_url = _matching(
    re.compile(r"s3://[a-z0-9][a-z0-9.-]+(/[\w.-]+)*/?", re.ASCII), "like s3://BUCKET/PREFIX"
)
_host_keys = _list_of(
    _matching(re.compile(r"[0-9a-fA-F]{64}"), "a list of keys, each as `warmcell cluster key` prints it")
)
_limit = _whole_number(0, 10**12 - 1)
_token = _matching(re.compile(r"[!-~]+"), "printable ASCII with no spaces")
_address = _matching(re.compile(r"[\w.:%-]+"), "an address, such as 127.0.0.1")


@dataclasses.dataclass(frozen=True)
class Settings:
    home: Path = _setting(
        lambda: platformdirs.user_data_path("warmcell"), _path, "Where images and templates are kept."
    )
    backend: str = _setting(
        "auto",
        _one_of("auto", "firecracker", "qemu", "gvisor"),
        "What runs kernels: firecracker, qemu or gvisor. For gvisor's known flaw, see `doctor`.",
    )
    accelerator: str = _setting("auto", _one_of("auto", "kvm", "tcg"), "Hardware (kvm) or emulation (tcg).")
    transport: str = _setting(
        "auto", _one_of("auto", "virtio-serial", "vsock"), "How messages reach a VM: virtio-serial or vsock."
    )
    firecracker: Path | None = _setting(None, _path, "The Firecracker program; by default, the one on PATH.")
    image: str = _setting("default", _image_name, "The image that kernels start from.")
    memory_mib: int = _setting(2048, _whole_number(256, 1 << 18), "Each VM's memory.")
    cpus: int = _setting(1, _whole_number(1, 32), "Each VM's processors.")
    disk_mib: int = _setting(4096, _whole_number(16, 1 << 20), "The most that /workspace can hold.")
    idle_suspend: float = _setting(
        300.0, seconds, "Suspend a kernel after this many idle seconds; 0 = never."
    )
    suspended_ttl: float = _setting(
        7 * 86_400.0, seconds, "Remove a kernel that has been suspended this long; 0 = never."
    )
    max_lifetime: float = _setting(0.0, seconds, "Remove a kernel this long after its creation; 0 = never.")
    state_dir: Path | None = _setting(
        None, _path, "Where the gateway keeps its kernels; by default, in home."
    )
    pool: int = _setting(2, _whole_number(0, 1000), "How many spare VMs are kept ready; 0 = none.")
    pool_idle: float = _setting(
        600.0, seconds, "Let spares go when no kernel has started for this many seconds; 0 = never."
    )
    ip: str = _setting("127.0.0.1", _address, "The address that the gateway listens on.")
    port: int = _setting(8888, _whole_number(0, 65535), "The port that the gateway listens on; 0 = any.")
    base_path: str = _setting("", _base_path, "The path that all routes are beneath, such as /warmcell.")
    tls_cert: Path | None = _setting(None, _path, "A certificate chain in PEM, to serve HTTPS.")
    tls_key: Path | None = _setting(None, _path, "Its key, unless that is in the same file.")
    allowed_hosts: tuple[str, ...] = _setting((), _hosts, "More names that the gateway answers to.")
    allowed_origins: tuple[str, ...] = _setting((), _origins, "Sites whose pages may call the gateway.")
    e2b: bool = _setting(False, _true_or_false, "Answer E2B's API too, on the same port.")
    url: str | None = _setting(None, _url, "The gateway to use.")
    token: str | None = _setting(None, _token, "The token to send; for serve, the admin's.", secret=True)
    max_kernels: int = _setting(1000, _whole_number(1, 1_000_000), "The most kernels, awake or asleep.")
    max_running: int = _setting(100, _limit, "The most VMs that run at once; 0 = no limit.")
    max_memory_mib: int = _setting(0, _limit, "The most that their `memory_mib` may add up to; 0 = no limit.")
    max_stored_mib: int = _setting(0, _limit, "The most disk that kernels may take; 0 = no limit.")
    owner_max_kernels: int = _setting(0, _limit, "As max_kernels, for each owner.")
    owner_max_running: int = _setting(0, _limit, "As max_running, for each owner.")
    owner_max_memory_mib: int = _setting(0, _limit, "As max_memory_mib, for each owner.")
    owner_max_stored_mib: int = _setting(0, _limit, "As max_stored_mib, for each owner.")

    def served_at(self, port: int) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.ip, self.ip)
        scheme = "https" if self.tls_cert else "http"
        return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}{self.base_path}"

    workspace: str = _setting(
        "auto",
        _one_of("auto", "read", "write", "none"),
        "How a notebook's project is shared with its kernel.",
    )
    project_root: str = _setting(
        "auto", _project_root, "The folder that is shared: auto, notebook (only its folder) or a path."
    )
    pass_env: tuple[str, ...] = _setting((), _variables, "The variables that a notebook's kernel is given.")
    undo_mib: int = _setting(1024, _limit, "The most that is kept of files which kernels have overwritten.")
    pip_allow: tuple[str, ...] = _setting(
        (), _packages, "The packages that a cell's %pip install may fetch through the host; * is any."
    )
    allow: tuple[str, ...] = _setting(
        (),
        _destinations,
        "The hosts that a kernel may reach by its proxy, each HOST[:PORT] or *.DOMAIN[:PORT].",
    )
    services: tuple[tuple[str, Service], ...] = _setting(
        (), _services, "What a kernel finds on its own loopback, each NAME=URL.", secret=True
    )
    datasets: tuple[str, ...] = _setting(
        (), _list_of(_entry_name, str), "The datasets that a kernel finds in /data."
    )
    start_from: str | None = _setting(None, _entry_name, "The saved state that a kernel starts from.")
    egress_allow: tuple[str, ...] = _setting(
        (), _destinations, "The most that a gateway's kernels may have in `allow` and `services`."
    )
    preview_origin: str | None = _setting(
        None, _wildcard_origin, "Where browsers find a gateway's previews, such as https://*.example.net."
    )
    sizes: tuple[SizeParts, ...] = _setting(
        (), _sizes, "More sizes that a gateway's kernels may ask for, each MEMORY_MIB[xCPUS[xDISK_MIB]]."
    )
    hub_url: str | None = _setting(None, _url, "JupyterHub's API, whose users' tokens are then accepted.")
    hub_service: str = _setting("warmcell", _service, "The gateway's name among the Hub's services.")
    database_url: str | None = _setting(
        None, _database_url, "A cluster's PostgreSQL, as postgresql://USER@HOST/NAME.", secret=True
    )
    store_url: str | None = _setting(None, _store_url, "A cluster's bucket, as s3://BUCKET/PREFIX.")
    advertise_url: str | None = _setting(None, _url, "Where a cluster's other workers reach this one.")
    host_key: tuple[str, ...] = _setting(
        (),
        _host_keys,
        "A cluster's key, then any others that it still reads; by default, home's.",
        secret=True,
    )
    lease: float = _setting(60.0, _at_least(2), "Seconds until others take a silent worker's kernels.")
    drain_grace: float = _setting(30.0, seconds, "Seconds that a stopping worker waits for calls to end.")
    upload_interval: float = _setting(
        300.0, _at_least(1), "Seconds between uploads of a running kernel's files, in a cluster."
    )
    store_retention: float = _setting(
        86_400.0, _at_least(1), "Seconds that a cluster's bucket keeps what is no longer needed."
    )
    given: frozenset[str] = frozenset()  # no setting, but the names of those that are not defaults

    @property
    def state_folder(self) -> Path:
        return self.state_dir or self.home / "state"

    @property
    def catalog_folder(self) -> Path:
        """Where saved states and datasets are kept. Named kernels use those of the default state folder."""
        is_daemons = self.state_folder.parent == self.named_folder
        return (self.home / "state" if is_daemons else self.state_folder) / "catalog"

    @property
    def named_folder(self) -> Path:
        """Where named kernels are kept when there is no gateway."""
        return self.home / "named"

    @classmethod
    def load(cls, given: Mapping[str, object] | None = None, origin: str = "the arguments") -> Self:
        """The settings in force. In `given`, None stands for a value that was not given."""
        path = config_path()
        values = {
            name: parse(name, value, f"{name} in {place_of(name, path)}")
            for name, value in _read(path).items()
        }
        for name in FIELDS:
            variable = f"WARMCELL_{name.upper()}"
            if text := os.environ.get(variable):
                values[name] = parse(name, text, variable)
        for name, value in (given or {}).items():
            if value is not None:
                values[name] = parse(name, value, f"{name} in {origin}")
        return cls(**values, given=frozenset(values))

    def export(self) -> dict[str, object]:
        """Those that were given, as JSON, for a process of ours that may have another environment."""
        values = {name: getattr(self, name) for name in {*self.given, "home"} - _SECRETS}
        if "sizes" in values:
            values["sizes"] = [dict(parts) for parts in self.sizes]
        return {name: str(value) if isinstance(value, Path) else value for name, value in values.items()}

    @classmethod
    def from_export(cls, exported: Mapping[str, object]) -> Self:
        values = {name: parse(name, value, name) for name, value in exported.items()}
        return cls(**values, given=frozenset(values))


FIELDS = {field.name: field for field in dataclasses.fields(Settings) if field.metadata}
_SECRETS = {name for name, field in FIELDS.items() if not field.repr}
_OF_SERVERS = re.compile(
    r"(owner_)?max_(?!lifetime).*|allowed_.*|tls_.*|ip|port|base_path|pool.*|sizes|state_dir"
    r"|egress_allow|preview_origin|e2b|hub_.*|.*_url|host_key|lease|drain_grace|upload_interval|store_retention"
)
# Those that a kernelspec may give. A token there would be on show in the list of processes.
KERNEL_SETTINGS = tuple(name for name in FIELDS if name != "token" and not _OF_SERVERS.fullmatch(name))


def config_path() -> Path:
    return Path(
        os.environ.get("WARMCELL_CONFIG") or platformdirs.user_config_path("warmcell") / "config.toml"
    )


def suggestion(word: str, known: Iterable[str]) -> str:
    names = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), names, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else "the choices are " + ", ".join(names)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise InvalidInput(f"{path} is not TOML in UTF-8: {error}") from error


def place_of(key: str, path: Path) -> str:
    """The file and line of a key in a TOML file, which tomllib does not keep."""
    start = re.compile(rf"""\s*\[*\s*["']?{re.escape(key)}["']?\s*[=.\]]""")
    lines = path.read_text(encoding="utf-8-sig").split("\n")
    return next((f"{path}, line {n}," for n, line in enumerate(lines, 1) if start.match(line)), str(path))


def _read(path: Path) -> dict[str, Any]:
    return read_toml(path) if os.path.exists(path) or os.environ.get("WARMCELL_CONFIG") else {}


def parse(name: str, value: object, where: str) -> Any:
    if name not in FIELDS:
        raise InvalidInput(f"{where} is not a setting; {suggestion(name, FIELDS)}")
    try:
        return FIELDS[name].metadata["parse"](value)
    except ValueError as error:
        may_be_secret = name in {*_SECRETS, "url"} or re.search(r"://.*[@?]", repr(value))
        shown = "" if may_be_secret else f", not {value!r}"
        raise InvalidInput(f"{where} must be {error}{shown}") from None
