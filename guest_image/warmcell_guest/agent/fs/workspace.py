"""/workspace: the kernel's own files, on its own disk; and if a client shares a folder, that beneath them."""

import os
import shutil

from warmcell_guest.agent import linux
from warmcell_guest.agent.fs.changes import Changes
from warmcell_guest.agent.linux import MS_BIND
from warmcell_guest.agent.platforms import MOUNTS, Platform
from warmcell_guest.agent.system import USER
from warmcell_guest.shared.calls import MAX_PROCESSES
from warmcell_guest.shared.paths import WORKSPACE

_PERMANENT_ASKERS = ("cell", "share")


class Workspace:
    own: str  # the kernel's own files, with nothing beneath them. The agent looks only here
    incoming: str  # on the same disk, for uploads that are not yet whole
    changes: dict[str, Changes]  # by who is asking

    def __init__(self, platform: Platform) -> None:
        MOUNTS.chmod(0o700)
        self._platform = platform
        self.share = platform.share
        self._mount_disk(used=False)
        self._merged = platform.merge(self.own)

    def attach(self, *, used_disk: bool, client: str | None) -> None:
        if used_disk:
            self._mount_disk(used=True)
        if client:
            self._merged = self._platform.merge(self.own) if used_disk else self._merged
            self.share.client = client.encode()
            linux.mount(self._merged, WORKSPACE, flags=MS_BIND)

    def scan(self) -> None:
        """Learn what a used disk holds. No cell made those files, but a client may not have them yet."""
        self._platform.tree.refresh()
        self.changes["cell"].clear()

    def find_changes(self) -> None:
        """Bring `changes` up to date."""
        tree = self._platform.tree
        if tree.root.children:  # or there is nothing to map, and asking takes milliseconds under emulation
            for path in self._platform.mapped_paths():
                if path.startswith(f"{WORKSPACE}/") and (
                    node := tree.find(path.removeprefix(f"{WORKSPACE}/"))
                ):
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
            self._platform.invalidate(self._merged)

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
