"""Reports what happens in a folder. `shared.helpers` has the protocol.

A request with `take` is answered with the changes since the last; one with `follow`, with each as it comes.

Run as: python -m warmcell_guest.python.e2b.watch FOLDER [recursive]
"""

import contextlib
import os
import select
import sys
from collections.abc import Iterator

from warmcell_guest.common import inotify_abi as abi
from warmcell_guest.shared.helpers import CANCEL, END, Host
from warmcell_guest.shared.paths import DRAFT, spelled

_KINDS = {
    abi.CREATE: "create",
    abi.MOVED_TO: "create",
    abi.MODIFY: "write",
    abi.ATTRIB: "chmod",
    abi.DELETE: "remove",
    abi.MOVED_FROM: "rename",
}
_WANTED = sum(_KINDS) | abi.ONLY_FOLDER
_MAX_WAITING = 100_000


class Watcher:
    def __init__(self, root: str, *, recursive: bool) -> None:
        self.descriptor = abi.init()
        self.changes: list[tuple[str, str]] = []  # each one's kind, and its path from the root
        self._root, self._is_recursive = root, recursive
        self._folders: dict[int, str] = {}
        self._replacing: set[str] = set()  # the drafts that are to take the place of a file
        self._published: dict[int, bool] = {}  # by a move's cookie: whether its draft was one of those
        self._watch("", is_new=False)

    def collect(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while len(self.changes) < _MAX_WAITING:
                for watch, mask, cookie, name in abi.events(os.read(self.descriptor, abi.READ_SIZE)):
                    self._note(watch, mask, cookie, os.fsdecode(name))

    def _note(self, watch: int, mask: int, cookie: int, name: str) -> None:
        if mask & abi.OVERFLOW:
            sys.exit("the folder changed faster than its events were read; watch it again")
        if mask & abi.IGNORED:
            self._folders.pop(watch, None)
        if watch not in self._folders or not name:
            return
        path = os.path.join(self._folders[watch], name)
        if name.startswith(DRAFT) and not mask & abi.IS_FOLDER:
            self._note_draft(path, mask, cookie)
        elif mask & abi.MOVED_TO and cookie in self._published:
            kinds = ["write"] if self._published.pop(cookie) else ["create", "chmod", "write"]
            self.changes += [(kind, path) for kind in kinds]
        else:
            self.changes += [(kind, path) for bit, kind in _KINDS.items() if mask & bit]
        if self._is_recursive and mask & abi.IS_FOLDER:
            if mask & abi.MOVED_FROM:
                self._unwatch(path)
            elif mask & (abi.CREATE | abi.MOVED_TO):
                self._watch(path, is_new=bool(mask & abi.CREATE))

    def _note_draft(self, path: str, mask: int, cookie: int) -> None:
        """An upload is written out of sight. We report it as E2B does one, which is written in place."""
        if mask & abi.ATTRIB:  # it is given the mode of the file that it replaces
            self._replacing.add(path)
        elif mask & abi.MOVED_FROM:
            self._published[cookie] = path in self._replacing
        if mask & (abi.MOVED_FROM | abi.DELETE):
            self._replacing.discard(path)

    def _watch(self, top: str, *, is_new: bool) -> None:
        """What is already in a new folder came too soon to have an event, and is given one."""
        waiting = [top]
        while waiting:
            folder = waiting.pop()
            with contextlib.suppress(
                *[FileNotFoundError, NotADirectoryError, PermissionError] * bool(folder)
            ):
                self._folders[abi.add_watch(self.descriptor, f"{self._root}/{folder}", _WANTED)] = folder
                for path, is_folder in self._entries(folder) if self._is_recursive else ():
                    waiting += [path] * is_folder
                    if is_new:
                        self.changes += [("create", path), *[("write", path)] * (not is_folder)]

    def _entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        for entry in list(os.scandir(f"{self._root}/{folder}")):
            if not entry.name.startswith(DRAFT):
                yield os.path.join(folder, entry.name), entry.is_dir(follow_symlinks=False)

    def _unwatch(self, top: str) -> None:
        for watch, folder in list(self._folders.items()):
            if f"{folder}/".startswith(f"{top}/"):
                del self._folders[watch]
                with contextlib.suppress(OSError):  # it has gone since
                    abi.remove_watch(self.descriptor, watch)


def main(root: str, *options: str) -> None:
    host, watcher, follower = Host(), Watcher(root, recursive="recursive" in options), None

    def report(call: str) -> None:
        watcher.collect()
        for kind, path in watcher.changes:
            host.send(call, {"type": kind, "name": spelled(path)})
        watcher.changes.clear()

    while True:
        has_room = len(watcher.changes) < _MAX_WAITING
        ready, _, _ = select.select([host.requests_descriptor, *[watcher.descriptor] * has_room], [], [])
        for request in host.read() if host.requests_descriptor in ready else ():
            if request.get("follow"):
                follower = request["call"]
            elif request.get("type") != CANCEL:
                if request.get("take"):
                    report(request["call"])
                host.send(request["call"], {"type": END})
        watcher.collect()
        if follower:
            report(follower)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(f"cannot watch {error.filename}: {error.strerror}")
