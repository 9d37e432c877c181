"""Gives up the kernel's own version of a shared file, for a newer one that the client has."""

import contextlib
import os
import shutil
import stat
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial

from warmcell_guest.agent.fs.name_changes import OPAQUE
from warmcell_guest.agent.fs.safe_open import open_beneath
from warmcell_guest.agent.fs.workspace import Workspace
from warmcell_guest.agent.platforms import Platform
from warmcell_guest.agent.system import closing
from warmcell_guest.shared.wire import MIB

_PLAINLY = os.O_NOFOLLOW | os.O_NONBLOCK


def drop(platform: Platform, workspace: Workspace, path: str) -> bool:
    """Let the share show through at `path`, and say whether it now does.

    A file that is held open stays, since all that a writer went on to add would be lost.
    """
    with contextlib.suppress(OSError), _place_of(workspace.own, path) as (folder, name):
        kind = stat.S_IFMT(os.lstat(name, dir_fd=folder).st_mode)
        if kind in (stat.S_IFDIR, stat.S_IFREG):
            with closing(os.open(name, os.O_RDONLY | _PLAINLY, dir_fd=folder)) as file:
                if kind == stat.S_IFDIR:
                    os.removexattr(file, OPAQUE)
                    return True
                if platform.is_held(file):
                    return False
        os.unlink(name, dir_fd=folder)
    return True


def rewrite_in_background(workspace: Workspace, paths: list[str]) -> Future[None]:
    """It waits for the client, which the Worker must never do."""

    def rewrite_all() -> None:
        try:
            for path in paths:
                _rewrite(workspace, path)
        finally:
            done.set_result(None)

    done: Future[None] = Future()
    threading.Thread(target=rewrite_all, daemon=True).start()
    return done


def _rewrite(workspace: Workspace, path: str) -> None:
    """Put the share's content and time into the file at `path`, or else remove that."""
    with contextlib.suppress(OSError), _place_of(workspace.own, path) as (folder, name):
        try:
            with (
                open(workspace.share.path / path, "rb", opener=_opener) as theirs,
                tempfile.TemporaryDirectory(dir=workspace.incoming) as scratch,
                open(f"{scratch}/whole", "w+b") as whole,
                open(name, "r+b", opener=partial(_opener, dir_fd=folder)) as ours,
            ):
                modified_ns = os.fstat(theirs.fileno()).st_mtime_ns
                shutil.copyfileobj(theirs, whole, MIB)  # a client that stalls must not leave half of each
                whole.seek(0)
                shutil.copyfileobj(whole, ours, MIB)
                ours.truncate()
                os.utime(ours.fileno(), ns=(modified_ns, modified_ns))
        except FileNotFoundError:
            with _place_of(workspace.merged, path) as (shown_in, _):
                os.unlink(name, dir_fd=shown_in)  # only the overlay can part a name from a file that is open
        except OSError:
            os.unlink(name, dir_fd=folder)


def _opener(path: str, flags: int, *, dir_fd: int | None = None) -> int:
    return os.open(path, flags | _PLAINLY, dir_fd=dir_fd)


@contextlib.contextmanager
def _place_of(layer: str, path: str) -> Iterator[tuple[int, str]]:
    folder, _, name = path.rpartition("/")
    with (
        closing(os.open(layer, os.O_PATH)) as root,
        closing(open_beneath(root, folder, os.O_PATH)) as parent,
    ):
        yield parent, name
