"""Files and folders, as the host is told of them."""

import bisect
import contextlib
import os
import stat
from typing import Literal

from warmcell_guest.shared.calls import PAGE_OF_ENTRIES, FileInfo
from warmcell_guest.shared.paths import is_utf8, spelled

_KINDS: dict[int, Literal["file", "folder", "link", "other"]] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "folder",
    stat.S_IFLNK: "link",
}


def describe(name: str, found: os.stat_result) -> FileInfo:
    kind = _KINDS.get(stat.S_IFMT(found.st_mode), "other")
    return {
        "name": name,
        "type": kind,
        "size": found.st_size,
        "modified": found.st_mtime,
        "mode": stat.S_IMODE(found.st_mode),
        "uid": found.st_uid,
        "gid": found.st_gid,
    }


def names_in(folder: int) -> list[str]:
    return sorted(os.listdir(folder), key=spelled)


def page(folder: int, names: list[str], after: str) -> list[FileInfo]:
    """Those of a folder's `names` that follow `after` and are still there, until the page is full."""
    found: list[FileInfo] = []
    for at in range(bisect.bisect_right(names, after, key=spelled), len(names)):
        with contextlib.suppress(FileNotFoundError):
            info = describe(spelled(names[at]), os.lstat(names[at], dir_fd=folder))
            found.append(info if is_utf8(names[at]) else {**info, "type": "other"})
        if len(found) == PAGE_OF_ENTRIES:
            break
    return found
