"""The host's secret. It authenticates artifacts and wraps kernels' data keys; no jail sees it."""

import contextlib
import hmac
import os
import stat
from pathlib import Path

from warmcell._util import scratch
from warmcell.errors import IntegrityError

_FORMAT = b"warmcell key 1\n"
_SIZE = 32


def derive(home: Path, purpose: bytes) -> bytes:
    """A key for one purpose."""
    return hmac.digest(_secret(home), purpose, "sha256")


def _secret(home: Path) -> bytes:
    path = home / "key"
    if not path.exists():
        with scratch.folder(home) as folder, contextlib.suppress(FileExistsError):
            with open(os.open(folder / "key", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(_FORMAT + os.urandom(_SIZE))
                file.flush()
                os.fsync(file.fileno())
            os.link(folder / "key", path)  # of two processes that get here at once, one wins
    if stat.S_IMODE(path.stat().st_mode) & 0o077:
        raise IntegrityError(f"other users can reach the host key; run: chmod 600 {path}")
    content = path.read_bytes()
    if not content.startswith(_FORMAT) or len(content) != len(_FORMAT) + _SIZE:
        raise IntegrityError(f"{path} is not a host key; put it back from a backup, or remove {home}")
    return content.removeprefix(_FORMAT)
