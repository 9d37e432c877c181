"""pip's index settings, for uv, which does not read them. Whatever uv has been told itself comes first."""

import configparser
import os
import tomllib
from pathlib import Path

from warmcell.errors import InvalidInput

_VARIABLES = {
    "cert": ("SSL_CERT_FILE",),
    "client-cert": ("SSL_CLIENT_CERT",),
    "proxy": ("HTTP_PROXY", "HTTPS_PROXY"),
}


def environment(folder: Path) -> dict[str, str]:
    """Our environment, for uv. Its lowest level of configuration, the system's, is written in `folder`."""
    pip, env = _settings(), dict(os.environ)
    for key, names in _VARIABLES.items():
        if key in pip:
            env = dict.fromkeys(names, os.path.expanduser(pip[key])) | env
    places = [os.path.expanduser(place) for place in pip.get("find-links", "").split()]
    translated = {
        "index-url": pip.get("index-url"),
        "extra-index-url": pip.get("extra-index-url", "").split(),
        "no-index": pip.get("no-index", "").lower() in ("1", "true", "yes", "on"),
        "allow-insecure-host": pip.get("trusted-host", "").split(),
        # pip passes over a folder that is not there, and uv would stop.
        "find-links": [
            p if "://" in p else os.path.abspath(p) for p in places if "://" in p or os.path.exists(p)
        ],
    }
    if table := {key: value for key, value in translated.items() if value}:
        import tomli_w

        (folder / "uv").mkdir()
        (folder / "uv/uv.toml").write_text(tomli_w.dumps(table | _uv_system_settings()))
        env["XDG_CONFIG_DIRS"] = ":".join(map(str, [folder, *_system_folders()]))
    return env


def _settings() -> dict[str, str]:
    """In pip's order: its variables beat `[install]`, which beats `[global]`."""
    parser = configparser.RawConfigParser()
    for path in _files():
        try:
            parser.read(path, encoding="utf-8-sig")
        except (configparser.Error, ValueError):
            # The parser's message quotes the line, which may have a password.
            raise InvalidInput(
                f"pip's settings in {path} cannot be read; `pip config list` says why"
            ) from None
    found = [item for name in ("global", "install") if name in parser for item in parser.items(name)]
    found += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {key.lower().replace("_", "-"): value for key, value in found if value}


def _files() -> list[Path]:
    named, home = os.environ.get("PIP_CONFIG_FILE", ""), Path(os.path.expanduser("~"))
    if named == os.devnull:
        return []
    system = [*(folder / "pip/pip.conf" for folder in _system_folders()), Path("/etc/pip.conf")]
    user = [
        home / ".pip/pip.conf",
        Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "pip/pip.conf"),
    ]
    return [*system, *([Path(named)] if os.path.exists(named) else user)]


def _system_folders() -> list[Path]:
    return [Path(name) for name in (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":") if name]


def _uv_system_settings() -> dict[str, object]:
    """The file that ours stands in front of."""
    for folder in (*_system_folders(), Path("/etc")):
        if os.path.isfile(path := folder / "uv/uv.toml"):
            try:
                return tomllib.loads(path.read_text(encoding="utf-8"))
            except (OSError, ValueError) as error:
                raise InvalidInput(f"uv's settings in {path} cannot be read: {error}") from error
    return {}
