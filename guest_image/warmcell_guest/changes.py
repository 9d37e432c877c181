"""Which files in /workspace have been created or changed."""

import contextlib
import os
from collections.abc import Iterator

from warmcell_guest.wire import KIB

_MAX_SCANNED = 200_000  # the agent answers nothing else while it scans
_MAX_LISTING = 256 * KIB  # the answer has to fit in one message

Version = tuple[int, int, int, int]


class Changes:
    def __init__(self) -> None:
        self._seen: dict[str, Version] = {}

    def are_waiting(self, root: str) -> bool:
        return any(self._seen.get(name) != version for name, version in self._scan(root))

    def since_last(self, root: str) -> list[tuple[str, int, int]]:
        """The name, size and time of each. What there is no room for comes at the next call."""
        changed, seen, room = [], {}, _MAX_LISTING
        for name, version in sorted(self._scan(root)):
            if self._seen.get(name) != version:
                if (room := room - len(name) - 40) < 0:
                    continue
                changed.append((name, *version[:2]))
            seen[name] = version
        self._seen = seen
        return changed

    def _scan(self, root: str) -> Iterator[tuple[str, Version]]:
        folders, scanned = [root], 0
        for folder in folders:
            # The user's code may be removing what we look at.
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    if (scanned := scanned + 1) > _MAX_SCANNED:
                        return
                    if entry.is_dir(follow_symlinks=False):
                        if entry.name != "__pycache__":
                            folders.append(entry.path)
                    elif entry.is_file(follow_symlinks=False) and is_utf8(entry.path):
                        info = entry.stat(follow_symlinks=False)
                        yield (
                            entry.path[len(root) + 1 :],
                            (info.st_size, info.st_mtime_ns, info.st_ino, info.st_ctime_ns),
                        )


def is_utf8(name: str) -> bool:
    """JSON can name no other file."""
    return name.encode(errors="replace").decode() == name
