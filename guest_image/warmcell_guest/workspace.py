"""/workspace: the kernel's own files, on its own disk; and if a client shares a folder, that beneath them."""

import os
import shutil
from pathlib import Path

from warmcell_guest import linux
from warmcell_guest.linux import INERT, MS_BIND
from warmcell_guest.platforms import MOUNTS, Platform
from warmcell_guest.system import USER

PATH = "/workspace"


class Workspace:
    own: str  # the kernel's own files, with nothing beneath them. The agent looks only here
    incoming: str  # on the same disk, for uploads that are not yet whole

    def __init__(self, platform: Platform) -> None:
        MOUNTS.chmod(0o700)
        self._platform = platform
        self.share = platform.share
        self._mount_disk(used=False)
        self._merged = self._merge("first")

    def take_up(self, *, used_disk: bool, client: str | None) -> None:
        if used_disk:
            self._mount_disk(used=True)
        if client:
            self._merged = self._merge("second") if used_disk else self._merged
            self.share.client = client.encode()
            linux.mount(self._merged, PATH, flags=MS_BIND)

    def look_again(self, pid: int) -> None:
        """Make the kernel process forget which names it has found, and not found."""
        if self.share.client:
            self._platform.look_again(self._merged, pid)

    def _mount_disk(self, *, used: bool) -> None:
        disk = self._platform.mount_disk(used=used)
        self.own, self.incoming = str(disk / "files"), str(disk / "incoming")
        shutil.rmtree(self.incoming, ignore_errors=True)
        for folder in (self.own, self.incoming, disk / "overlay"):
            os.makedirs(folder, exist_ok=True)
        for folder in (self.own, self.incoming):
            os.chown(folder, USER, USER)
        linux.mount(self.own, PATH, flags=MS_BIND)

    def _merge(self, name: str) -> str:
        (merged := MOUNTS / f"{name}.merged").mkdir()
        layers = f"lowerdir={self.share.path},upperdir={self.own},workdir={Path(self.own).parent}/overlay"
        layers += self._platform.overlay_options
        self.share.meanwhile(lambda: linux.mount("workspace", str(merged), "overlay", INERT, layers))
        return str(merged)
