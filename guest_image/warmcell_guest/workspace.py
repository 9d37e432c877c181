"""/workspace: the kernel's own files, on its own disk; and if a client shares a folder, that beneath them."""

import os
import shutil

from warmcell_guest import linux
from warmcell_guest.linux import MS_BIND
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
        self._merged = platform.merge(self.own)

    def take_up(self, *, used_disk: bool, client: str | None) -> None:
        if used_disk:
            self._mount_disk(used=True)
        if client:
            self._merged = self._platform.merge(self.own) if used_disk else self._merged
            self.share.client = client.encode()
            linux.mount(self._merged, PATH, flags=MS_BIND)

    def look_again(self) -> None:
        """Names have changed in either layer, by another way than /workspace."""
        if self.share.client:
            self._platform.look_again(self._merged)

    def _mount_disk(self, *, used: bool) -> None:
        disk = self._platform.mount_disk(used=used)
        self.own, self.incoming = str(disk / "files"), str(disk / "incoming")
        shutil.rmtree(self.incoming, ignore_errors=True)
        for folder in (self.own, self.incoming):
            os.makedirs(folder, exist_ok=True)
            os.chown(folder, USER, USER)
        linux.mount(self.own, PATH, flags=MS_BIND)
