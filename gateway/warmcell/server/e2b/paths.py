"""Paths as E2B's clients give them, and entries as they expect them."""

import contextlib
import posixpath
import stat

from warmcell.errors import InvalidInput, NotFound
from warmcell.protocol.message import guest_timestamp
from warmcell.server.e2b.base import USER
from warmcell.service import KernelHandle
from warmcell.workspace import Entry
from warmcell_guest.shared.paths import HOME, WORKSPACE

_TYPES = {"file": "FILE_TYPE_FILE", "folder": "FILE_TYPE_DIRECTORY", "link": "FILE_TYPE_SYMLINK"}
_FORMATS = {"file": stat.S_IFREG, "folder": stat.S_IFDIR, "link": stat.S_IFLNK}
_NAMES = {0: "root", 1000: USER}


def absolute(path: str) -> str:
    """`path` in its shortest form. One that is relative, or begins with ~, is from the user's home."""
    if path.partition("/")[0] == "~":
        path = HOME + path[1:]
    return posixpath.normpath("/" + posixpath.join(HOME, path).lstrip("/"))


def in_guest(path: str) -> str:
    """The name by which we ask for it. The home has the files of /workspace, and lets links lead out."""
    path = absolute(path)
    return HOME + path.removeprefix(WORKSPACE) if f"{path}/".startswith(f"{WORKSPACE}/") else path


async def describe(kernel: KernelHandle, path: str, found: Entry | None = None) -> dict[str, object]:
    """An EntryInfo. That of a link has the type of what it leads to. `found` may save us asking."""
    path = absolute(path)
    if not found or found.type == "link":
        found = await kernel.stat(in_guest(path), follow_links=False)
    kind, mode = found.type, (found.mode or 0) & 0o7777
    if kind == "link":
        with contextlib.suppress(NotFound, InvalidInput):  # it dangles, or loops
            kind = (await kernel.stat(in_guest(path))).type
    return {
        "name": posixpath.basename(path) or "/",
        "path": path,
        "type": _TYPES.get(kind, "FILE_TYPE_UNSPECIFIED"),
        "size": found.size,
        "mode": mode & 0o777,
        "permissions": stat.filemode(_FORMATS.get(found.type, 0) | mode),
        "owner": _NAMES.get(found.uid or 0, str(found.uid)),
        "group": _NAMES.get(found.gid or 0, str(found.gid)),
        "modifiedTime": guest_timestamp(found.modified),
        **({"symlinkTarget": found.target} if found.target else {}),
    }


async def require_folder(kernel: KernelHandle, path: str) -> None:
    if (await kernel.stat(in_guest(path))).type != "folder":
        raise InvalidInput(f"{absolute(path)!r} is not a directory")
