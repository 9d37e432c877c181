"""The tools root: Debian's QEMU, gVisor, Linux kernel and file system tools, unpacked under `home`.

So every host runs the same VMM, and upgrading the host cannot strand a suspended kernel.
"""

import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

from warmcell.errors import BuildError
from warmcell.image import fetch, fetch_errors
from warmcell.machine import jail
from warmcell.storage.artifacts import Artifact, ArtifactStore, Metadata, Progress

PACKAGES = (
    "base-files",
    "busybox-static",
    "coreutils",
    "e2fsprogs",
    "erofs-utils",
    "libjs-codemirror",  # these four are for the console
    "libjs-katex",
    "libjs-marked",
    "libjs-xterm",
    "linux-image-cloud-amd64",
    "qemu-system-x86",
    "runsc",
    "util-linux",
)
_INPUTS = [fetch.SUITE, PACKAGES, "vmlinuz", "vmlinux"]


def find(home: Path) -> Artifact | None:
    return ArtifactStore(home, "tools").find(_INPUTS)


async def obtain(home: Path, progress: Progress, *, fresh: bool = False) -> Artifact:
    async def build(staging: Path) -> Metadata:
        await jail.probe()  # before the download, so that a host that cannot work says so at once
        progress("Fetching QEMU, gVisor and Linux")
        try:
            versions = await fetch.debian_usr(PACKAGES, staging, "boot/vmlinuz-*")
        except BuildError as error:
            raise fetch_errors.from_apt(error) from None
        next(staging.glob("vmlinuz-*")).rename(staging / "vmlinuz")
        (staging / "vmlinux").write_bytes(_unpack_linux((staging / "vmlinuz").read_bytes()))
        return {"debian": versions}

    return await ArtifactStore(home, "tools").obtain(_INPUTS, build, progress, fresh=fresh)


def _unpack_linux(bzimage: bytes) -> bytes:
    """The ELF file inside a bzImage, which is what Firecracker boots. See Linux's x86 boot protocol."""
    import zstandard

    offset, length = struct.unpack_from("<II", bzimage, 0x248)
    start = (bzimage[0x1F1] + 1) * 512 + offset
    return zstandard.ZstdDecompressor().decompressobj().decompress(bzimage[start : start + length])


async def run(
    tools: Artifact, argv: Sequence[str], *, writable: Mapping[str, Path], read_only: Mapping[str, Path] = {}
) -> None:
    await jail.run(argv, jail.Confinement(tools / "usr", read_only, writable))
