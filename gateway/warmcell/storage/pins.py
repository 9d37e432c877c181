"""What each state folder's kernels need of the artifacts, so that `prune` spares it with no gateway up."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from warmcell._util import scratch
from warmcell.errors import IntegrityError
from warmcell.storage.artifacts import digest


class _Pins(msgspec.Struct):
    state_dir: str  # for a person who wonders whose they are
    paths: list[str]
    version: int = 1


def pinned(home: Path, state_dir: Path | None = None) -> set[Path]:
    """For one state folder, or for all."""
    found: set[Path] = set()
    for path in home.glob(f"pins/{digest(str(state_dir)) if state_dir else '*'}.json"):
        try:
            found |= {home / name for name in msgspec.json.decode(path.read_bytes(), type=_Pins).paths}
        except msgspec.DecodeError as error:
            raise IntegrityError(f"{path} is damaged; remove it, and start its gateway once") from error
    return found


def pin(home: Path, state_dir: Path, paths: Iterable[Path]) -> None:
    """In the place of what this state folder had pinned."""
    file = home / "pins" / f"{digest(str(state_dir))}.json"
    if names := sorted(str(path.relative_to(home)) for path in paths):
        scratch.write_whole(home, file, msgspec.json.encode(_Pins(str(state_dir), names)))
    else:
        file.unlink(missing_ok=True)
