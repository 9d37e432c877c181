"""/workspace: the kernel's own files, on its own disk; and if a client shares a folder, that beneath them.

If that folder is a project's root, the two are shown at its path on the client's host, and /workspace is
the notebook's folder within them.
"""

import contextlib
import itertools
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from warmcell_guest.agent import home, linux
from warmcell_guest.agent.fs import mount_points
from warmcell_guest.agent.fs.changes import Changes
from warmcell_guest.agent.fs.name_changes import NameChanges
from warmcell_guest.agent.linux import MS_BIND
from warmcell_guest.agent.platforms import MOUNTS, Platform
from warmcell_guest.agent.system import USER
from warmcell_guest.shared.calls import MAX_PROCESSES, ChangedFile
from warmcell_guest.shared.paths import HOME, WORKSPACE

_PERMANENT_ASKERS = ("cell", "share")
_SPARE_PLACE = Path("/mnt/project")  # for a project whose own path is taken, or is not one of Linux
_ALIAS = Path("/mnt/data")  # of /workspace. Models look for their files there, by habit


class Workspace:
    own: str  # the kernel's own files, with nothing beneath them. The agent looks only here
    incoming: str  # on the same disk, for uploads that are not yet whole
    changes: dict[str, Changes]  # by who is asking
    name_changes: NameChanges | None = None  # for the client of a project

    def __init__(self, platform: Platform) -> None:
        MOUNTS.chmod(0o700)
        self._platform = platform
        self.share = platform.share
        self._mount_disk(used=False)
        mount_points.link(_ALIAS, WORKSPACE)
        self.merged = platform.merge(self.own)
        self._has_second_disk = False
        self._views = {f"{WORKSPACE}/": ""}  # where `own` can be seen, and which part of it

    def attach(self, *, used_disk: bool, client: str | None) -> None:
        if used_disk:
            self._mount_disk(used=True)
            self._has_second_disk = True
        if client:
            self.merged = self._platform.merge(self.own) if self._has_second_disk else self.merged
            self.share.client = client.encode()
            linux.mount(self.merged, WORKSPACE, flags=MS_BIND)

    def keep_home(self) -> None:
        home.keep(self.own)
        self._views[f"{HOME}/"] = ""

    @contextlib.contextmanager
    def opening_project(self, root: str, notebook_folder: str) -> Iterator[Path]:
        """Show the project, and give its path. Within the block, the way to the notebook needs no client."""
        if Path(root).is_relative_to(_ALIAS) or Path(root) == _ALIAS.parent:
            with contextlib.suppress(OSError):  # the image has its own
                _ALIAS.unlink()  # the project's absolute paths matter more
        place = Path(root) if mount_points.is_free(Path(root)) else _SPARE_PLACE
        way = list(itertools.accumulate(Path(notebook_folder).parts, os.path.join))
        for folder in way:  # once mounted, it could not be given an upper half behind the overlay's back
            _make_own_folder(Path(self.own, folder))
        self.invalidate()
        mount_points.make(place)
        with self.share.knowing(way):
            linux.mount(self.merged, str(place), flags=MS_BIND)
            linux.mount(str(place / notebook_folder), WORKSPACE, flags=MS_BIND)
            self.share.mounted_at = str(place)
            self._views = {f"{place}/": "", f"{WORKSPACE}/": os.path.join(notebook_folder, "")}
            self._platform.tree.refresh()
            self.name_changes = NameChanges(self._platform.tree, self.own)
            yield place
        self.invalidate()

    def take_changes(self, asker: str) -> list[ChangedFile]:
        """All removals come before any file, so that a folder that is made again keeps its new ones."""
        names = self.name_changes if asker == "share" else None
        taken = names.take() if names else []
        return taken if names and names.are_waiting() else taken + self.changes[asker].take()

    def has_news_for_client(self) -> bool:
        return self.changes["share"].are_waiting() or bool(
            self.name_changes and self.name_changes.are_waiting()
        )

    def scan(self) -> None:
        """Learn what a used disk holds. No cell made those files, but a client may not have them yet."""
        self._platform.tree.refresh()
        self.changes["cell"].clear()

    def find_changes(self) -> None:
        """Bring `changes` up to date."""
        tree = self._platform.tree
        if tree.root.children:  # or there is nothing to map, and asking takes milliseconds under emulation
            for path, (view, part) in itertools.product(self._platform.mapped_paths(), self._views.items()):
                if path.startswith(view) and (node := tree.find(part + path.removeprefix(view))):
                    tree.suspect(node)
        tree.refresh()

    def track(self, asker: str) -> None:
        """Begin a list of changes for another asker. Past the limit, the oldest such list is dropped."""
        self.find_changes()
        self.changes[asker] = Changes(self._platform.tree)
        if len(self.changes) > len(_PERMANENT_ASKERS) + 2 * MAX_PROCESSES:
            self.untrack(list(self.changes)[len(_PERMANENT_ASKERS)])

    def untrack(self, asker: str) -> None:
        self._platform.tree.listeners.remove(self.changes.pop(asker))

    def invalidate(self) -> None:
        """Drop cached names, after either layer has changed by another way than /workspace."""
        if self.share.client:
            self._platform.invalidate(self.merged)

    def _mount_disk(self, *, used: bool) -> None:
        disk = self._platform.mount_disk(used=used)
        self.own, self.incoming = str(disk / "files"), str(disk / "incoming")
        shutil.rmtree(self.incoming, ignore_errors=True)
        for folder in (self.own, self.incoming):
            os.makedirs(folder, exist_ok=True)
            os.chown(folder, USER, USER)
        linux.mount(self.own, WORKSPACE, flags=MS_BIND)
        self.changes = {asker: Changes(self._platform.tree) for asker in _PERMANENT_ASKERS}
        self.changes["share"].add_all(self._platform.tree.root)


def _make_own_folder(path: Path) -> None:
    """Before a restart, a cell may have removed it, or put a link in its place."""
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISDIR(path.lstat().st_mode):
            return
        path.unlink()
    path.mkdir()
    os.chown(path, USER, USER)
