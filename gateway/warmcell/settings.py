"""The settings, each defined once. A flag beats `WARMCELL_<NAME>`, which beats the config file."""

import dataclasses
import difflib
import math
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import platformdirs

from warmcell.errors import InvalidInput

NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,62}")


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


def _one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if value not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return str(value)

    return parse


def _matching(pattern: re.Pattern[str], description: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if not isinstance(value, str) or not pattern.fullmatch(value):
            raise ValueError(description)
        return value

    return parse


def _path(value: object) -> Path:
    if not isinstance(value, str | Path) or not str(value) or "\0" in str(value):
        raise ValueError("a path")
    return Path(os.path.expanduser(value)).absolute()


def _setting(default: object, parse: Callable[[object], object], help: str, *, secret: bool = False) -> Any:
    factory = default if callable(default) else lambda: default
    return dataclasses.field(
        default_factory=factory, repr=not secret, metadata={"parse": parse, "help": help}
    )


_image_name = _matching(NAME, "a name of lower-case letters, digits, dots, dashes and underscores")
_token = _matching(re.compile(r"[!-~]+"), "printable ASCII with no spaces")
_address = _matching(re.compile(r"[\w.:%-]+"), "an address, such as 127.0.0.1")


@dataclasses.dataclass(frozen=True)
class Settings:
    home: Path = _setting(
        lambda: platformdirs.user_data_path("warmcell"), _path, "Where images and templates are kept."
    )
    backend: str = _setting(
        "auto", _one_of("auto", "firecracker", "qemu"), "What runs the VMs: firecracker or qemu."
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
    ip: str = _setting("127.0.0.1", _address, "The address that the gateway listens on.")
    port: int = _setting(8888, _whole_number(0, 65535), "The port that the gateway listens on; 0 = any.")
    token: str | None = _setting(None, _token, "The gateway's token; by default a new one.", secret=True)
    max_kernels: int = _setting(100, _whole_number(1, 1_000_000), "The most kernels that the gateway holds.")

    @classmethod
    def load(cls, given: Mapping[str, object] | None = None, origin: str = "the arguments") -> Self:
        """The settings in force. In `given`, None stands for a value that was not given."""
        path = config_path()
        values = {name: _parse(name, value, f"{name} in {path}") for name, value in _read(path).items()}
        for name in FIELDS:
            if text := os.environ.get(variable := f"WARMCELL_{name.upper()}"):
                values[name] = _parse(name, text, variable)
        for name, value in (given or {}).items():
            if value is not None:
                values[name] = _parse(name, value, f"{name} in {origin}")
        return cls(**values)


FIELDS = {field.name: field for field in dataclasses.fields(Settings)}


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


def _read(path: Path) -> dict[str, Any]:
    return read_toml(path) if os.path.exists(path) or os.environ.get("WARMCELL_CONFIG") else {}


def _parse(name: str, value: object, where: str) -> Any:
    if name not in FIELDS:
        raise InvalidInput(f"{where} is not a setting; {suggestion(name, FIELDS)}")
    try:
        return FIELDS[name].metadata["parse"](value)
    except ValueError as error:
        shown = f", not {value!r}" if FIELDS[name].repr else ""
        raise InvalidInput(f"{where} must be {error}{shown}") from None
