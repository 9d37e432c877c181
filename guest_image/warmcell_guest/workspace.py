"""/workspace: the kernel's own files, on its own disk; and if a client shares a folder, that beneath them."""

import os
from pathlib import Path

from warmcell_guest import linux
from warmcell_guest.linux import MS_BIND, MS_NOATIME, MS_NODEV, MS_NOSUID, MS_REMOUNT
from warmcell_guest.share import Share
from warmcell_guest.system import USER

PATH = "/workspace"

_MOUNTS = Path("/run/mounts")
_INERT = MS_NOSUID | MS_NODEV | MS_NOATIME


class Workspace:
    """A VM has two writable disks, of which a kernel uses one.

    Mounting takes a fifth of a start under emulation. So the template has the first disk mounted
    already, empty, and a new kernel goes on with its own copy of that. A restarted kernel's disk no
    longer matches the template's memory: it comes second, and is mounted on top.
    """

    own: str  # the kernel's own files, with nothing beneath them. The agent looks only here

    def __init__(self, disks: list[str]) -> None:
        _MOUNTS.mkdir(mode=0o700)
        self.share = Share(_MOUNTS / "share")
        empty, self._used = sorted(disks, key=_is_unformatted)
        self._mount_disk(empty, "first")
        self._merged = self._merge()

    def take_up(self, *, used_disk: bool, client: str | None) -> None:
        if used_disk:
            self._mount_disk(self._used, "second")
        if client:
            self._merged = self._merge() if used_disk else self._merged
            self.share.client = client.encode()
            linux.mount(self._merged, PATH, flags=MS_BIND)

    def look_again(self) -> None:
        """Make Linux forget which names it has found, and not found. A remount does that."""
        if self.share.client:
            for path in (self._merged, str(self.share.path)):
                linux.mount("", path, flags=MS_REMOUNT | _INERT)

    def _mount_disk(self, device: str, name: str) -> None:
        (disk := _MOUNTS / name).mkdir()
        # The disk is sparse, so its inode tables already read as zeros.
        linux.mount(device, str(disk), "ext4", _INERT, "noinit_itable,discard,no_prefetch_block_bitmaps")
        for folder in ("files", "overlay"):
            (disk / folder).mkdir(exist_ok=True)
        self.own = str(disk / "files")
        os.chown(self.own, USER, USER)
        linux.mount(self.own, PATH, flags=MS_BIND)

    def _merge(self) -> str:
        disk = Path(self.own).parent
        (merged := disk.with_suffix(".merged")).mkdir()
        layers = f"lowerdir={self.share.path},upperdir={self.own},workdir={disk}/overlay,index=off,xino=off"
        self.share.meanwhile(lambda: linux.mount("workspace", str(merged), "overlay", _INERT, layers))
        return str(merged)


def _is_unformatted(device: str) -> bool:
    with open(device, "rb", buffering=0) as disk:
        return not any(disk.read(4096))
