"""The host's secret. It authenticates artifacts and wraps kernels' data keys; no jail sees it.

It is the file `key` in `home`, unless the `host_key` setting gives others. Then the first of those is used
for all that is written, and the rest, with the file, only for reading.
"""

import contextlib
import hmac
import os
import stat
from collections.abc import Sequence
from pathlib import Path

from warmcell._util import scratch
from warmcell.errors import IntegrityError

SIZE = 32

_FORMAT = b"warmcell key 1\n"

_given: dict[Path, list[bytes]] = {}


def use(home: Path, keys: Sequence[str]) -> None:
    """Put the `host_key` setting in force for this process."""
    if keys:
        _given[home] = [*map(bytes.fromhex, keys), *([_read(home)] if (home / "key").exists() else [])]


def derive(home: Path, purpose: bytes) -> bytes:
    """A key for one purpose."""
    return derive_all(home, purpose)[0]


def derive_all(home: Path, purpose: bytes) -> list[bytes]:
    """That key, and then what each of the other host keys gives."""
    return [hmac.digest(secret, purpose, "sha256") for secret in _given.get(home) or [_read(home)]]


def derive_own(home: Path, purpose: bytes) -> bytes:
    """A key from the host key in `home`, for what release e38898d stored with no data key."""
    return derive_all(home, purpose)[-1]


def ids(home: Path) -> list[str]:
    """Public names for the keys, in the same order."""
    return [key[:8].hex() for key in derive_all(home, b"id")]


def _read(home: Path) -> bytes:
    path = home / "key"
    if not path.exists():
        with scratch.folder(home) as folder, contextlib.suppress(FileExistsError):
            with open(os.open(folder / "key", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(_FORMAT + os.urandom(SIZE))
                file.flush()
                os.fsync(file.fileno())
            os.link(folder / "key", path)  # of two processes that get here at once, one wins
    if stat.S_IMODE(path.stat().st_mode) & 0o077:
        raise IntegrityError(f"other users can reach the host key; run: chmod 600 {path}")
    content = path.read_bytes()
    if not content.startswith(_FORMAT) or len(content) != len(_FORMAT) + SIZE:
        raise IntegrityError(f"{path} is not a host key; put it back from a backup, or remove {home}")
    return content.removeprefix(_FORMAT)
