"""Adds Python packages to a running kernel. The host fetches them, and the agent unpacks them."""

import asyncio
import errno
import shlex
import tarfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

from warmcell import workspace
from warmcell._util import aio, scratch
from warmcell._util.units import MIB
from warmcell.errors import (
    GuestError,
    InvalidInput,
    KernelDead,
    LimitExceeded,
    TimedOut,
    Unavailable,
    on_host,
)
from warmcell.image import wheels
from warmcell.kernel import files
from warmcell.kernel.kernel import Kernel
from warmcell.kernel.kernel_process import KernelProcess
from warmcell.models import Installation
from warmcell_guest.shared import calls, requirements
from warmcell_guest.shared.gvisor_abi import HOST_DISK_FULL

MAX_FETCHING = 4  # installs that resolve, download or build at once, of all kernels. The rest wait
FETCH_TIMEOUT = 900.0
MAX_PRESENT = 5000  # packages that a guest may say it has

_fetching: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = (
    weakref.WeakKeyDictionary()
)


def checked(wanted: Sequence[str]) -> list[tuple[str, str]]:
    """The name of each requirement, and the only spelling of it that the resolver is given."""
    if not 0 < len(wanted) <= requirements.MAX_PACKAGES:
        raise InvalidInput(f"name from 1 to {requirements.MAX_PACKAGES} packages to install")
    found = []
    for one in wanted:
        if not (parsed := requirements.parse(one)):
            raise InvalidInput(
                f"{one[:100]!r} is not a package's name with any extras and versions, like 'rich>=13'. "
                "For a wheel of your own, put it in the kernel, and there run: pip install ./NAME.whl"
            )
        found.append(parsed)
    return found


def image_command(kernel: Kernel, wanted: Sequence[str]) -> str:
    """The command that adds these to the kernel's image."""
    image = kernel.template.name
    return shlex.join(
        ["warmcell", "image", "add", *wanted, *([] if image == "default" else ["--image", image])]
    )


async def install(kernel: Kernel, packages: Sequence[str]) -> Installation:
    """Install what the kernel lacks of these and of what they need: all of that, or none."""
    wanted = [requirement for _, requirement in checked(packages)]
    async with kernel.install_turn:
        await kernel.recovered()
        present = _sane(await kernel.call(calls.ListPackages()))
        process = kernel.process
        with on_host("install packages"), scratch.folder(kernel.template.home) as folder:
            installed = await _fetch(kernel, wanted, present, folder / "packages")
            if not installed:
                return Installation()
            await aio.in_thread(_pack, folder / "packages", folder / "packages.tar")
            in_use = await _send(kernel, process, folder / "packages.tar")
    replaced = {name: present[name] for name, new in installed.items() if present.get(name, new) != new}
    if preloaded := [name for name in replaced if name in in_use["preloaded"]]:
        changes = ", ".join(f"{name} {replaced[name]} with {installed[name]}" for name in preloaded)
        raise InvalidInput(
            f"nothing was installed: this would replace {changes}, and every kernel of this image starts "
            f"with the old one imported. Change the image instead: {image_command(kernel, wanted)}"
        )
    return Installation(installed, replaced, [name for name in replaced if name in in_use["imported"]])


def _sane(present: Mapping[str, str]) -> dict[str, str]:
    """What a guest says that it has, less all that is not a name and a version."""
    if len(present) > MAX_PRESENT:
        raise LimitExceeded(f"the kernel has more than {MAX_PRESENT} packages; uninstall some", "packages")
    return {
        requirements.normalise(name): version
        for name, version in present.items()
        if requirements.is_pin(name, version)
    }


async def _fetch(
    kernel: Kernel, wanted: list[str], present: Mapping[str, str], target: Path
) -> dict[str, str]:
    async with _fetching.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(MAX_FETCHING)):
        try:
            async with asyncio.timeout(FETCH_TIMEOUT):
                return await wheels.install(wanted, target, image=kernel.template.image, present=present)
        except TimeoutError:
            raise TimedOut(
                f"the packages were not ready in {FETCH_TIMEOUT:g} s; try again, which keeps what was fetched"
            ) from None


def _pack(folder: Path, archive: Path) -> None:
    def plain(member: tarfile.TarInfo) -> tarfile.TarInfo:
        """It says nothing of the host's users."""
        member.mode = 0o755 if member.isdir() or member.mode & 0o100 else 0o644
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    with tarfile.open(archive, "w", format=tarfile.GNU_FORMAT) as tar:
        for path in sorted(folder.iterdir()):
            tar.add(path, path.name, filter=plain)


async def _send(kernel: Kernel, process: KernelProcess, archive: Path) -> calls.InUse:
    """`process` is the one whose packages the archive was made to go with."""
    size = archive.stat().st_size
    overtaken = KernelDead("the kernel was restarted or rolled back meanwhile; install again")
    too_large = LimitExceeded(
        f"nothing was installed: these packages need {2 * size // MIB + 1} MiB of the kernel's disk while "
        "they are unpacked; remove files, or raise `disk_mib`",
        "disk_mib",
    )
    if 2 * size > kernel.template.size.disk_mib * MIB:
        raise too_large
    try:
        with archive.open("rb") as file:
            async with files.upload(kernel, workspace.chunks(file)) as handle:
                if kernel.process is not process:
                    raise overtaken
                return await kernel.call(calls.InstallPackages(handle=handle))
    except GuestError as error:
        match error.errno:
            case errno.ESTALE:
                raise overtaken from None
            case errno.ENOSPC if str(error) == HOST_DISK_FULL:
                raise Unavailable(
                    "nothing was installed: the host's disk is full; free some space, and try again", "disk"
                ) from None
            case errno.ENOSPC:
                raise too_large from None
        raise GuestError(f"nothing was installed in ~/.local: {error}", error.errno) from None
