"""The initrd: BusyBox, the drivers that the guest needs, and the agent.

The agent is here, not in the root file system, so that a new warmcell downloads nothing to use its own.
"""

import functools
import lzma
import re
import stat
from collections.abc import Iterable
from pathlib import Path

import warmcell_guest
from warmcell.storage.artifacts import Artifact

DRIVERS = ("virtio_mmio", "virtio_blk", "erofs", "overlay", "vmw_vsock_virtio_transport")


@functools.cache
def guest_sources() -> dict[str, bytes]:
    """The agent's files, read once: an upgrade on disk must not give a running host another agent."""
    package = Path(warmcell_guest.__file__).parent
    sources = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for path in sorted(package.rglob("*.py"))
    }
    return {"init": (package / "init").read_bytes(), **sources}


def build(tools: Artifact, files: dict[str, bytes], drivers: Iterable[str] = ()) -> bytes:
    """`files` has `init`, a script for BusyBox, which finds the drivers in /modules, in order."""
    files = {"bin/busybox": (tools / "usr/bin/busybox").read_bytes(), **files}
    for position, (name, code) in enumerate(_modules(tools, drivers).items()):
        files[f"modules/{position:02}-{name}.ko"] = code
    return _cpio(files)


def _cpio(files: dict[str, bytes]) -> bytes:
    """An archive in the "newc" format, with the mount points that an initrd needs."""
    folders = {"dev", "sys", "root", *(str(folder) for name in files for folder in Path(name).parents)} - {
        "."
    }
    entries = [(name, stat.S_IFDIR | 0o755, b"") for name in sorted(folders)]
    entries += [(name, stat.S_IFREG | 0o755, data) for name, data in files.items()]
    archive = bytearray()
    for inode, (name, mode, data) in enumerate([*entries, ("TRAILER!!!", 0, b"")], start=1):
        fields = (inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
        for piece in (b"070701" + b"%08x" * len(fields) % fields + name.encode() + b"\0", data):
            archive += piece + bytes(-len(piece) % 4)
    return bytes(archive)


def _modules(tools: Artifact, wanted: Iterable[str]) -> dict[str, bytes]:
    """The modules in an order that they load in, each after those that it depends on."""
    paths = (tools / "usr/lib/modules").rglob("*.ko.xz")
    available = {path.name.removesuffix(".ko.xz").replace("-", "_"): path for path in paths}
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in ordered:
            return
        code = lzma.decompress(available[name].read_bytes())
        hard = re.findall(rb"\0depends=([^\0]*)", code)
        soft = re.findall(rb"\0softdep=pre: ([^\0]*)", code)
        for dependency in re.findall(r"\w+", b",".join(hard + soft).decode().replace("-", "_")):
            if dependency in available:
                add(dependency)
        ordered[name] = code

    for name in wanted:
        add(name)
    return ordered
