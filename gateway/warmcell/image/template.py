"""Templates: an image booted, warmed and snapshotted, for one backend and one size."""

import asyncio
import contextlib
import dataclasses
import platform
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from warmcell._util import aio, scratch, sparse
from warmcell._util.units import MIB
from warmcell.errors import BuildError, GuestError, IntegrityError, LinkError, Unavailable
from warmcell.image import backends, checks, toolchain, warmup
from warmcell.image.backends import Choice
from warmcell.image.images import Image
from warmcell.image.recipe import Recipe
from warmcell.link.link import Link
from warmcell.machine.base import Backend, Hardware, Machine, MachineState, Size
from warmcell.storage.artifacts import Artifact, ArtifactStore, Metadata, Progress, digest

_MAKE_DISK = [
    *("/usr/sbin/mke2fs", "-q", "-F", "-b", "4096", "-I", "256", "-i", "16384", "-m", "0", "-J", "size=4"),
    *("-O", "has_journal,extent,huge_file,flex_bg,uninit_bg,dir_index,sparse_super2,^resize_inode"),
    *("-E", "root_owner=1000:1000,lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0,nodiscard"),
]


@dataclasses.dataclass(frozen=True)
class Template:
    """A warm snapshot that kernels are cloned from."""

    name: str  # the image's
    image: Image
    backend: Backend
    size: Size
    artifact: Artifact

    @property
    def id(self) -> str:
        return self.artifact.id

    @property
    def home(self) -> Path:
        return self.artifact.home

    @property
    def paths(self) -> list[Path]:
        """The folders in `home` of all that it needs."""
        own = self.backend.own_artifacts(self.home, self.artifact.metadata)
        return [*(artifact.path for artifact in (self.artifact, *self.image.artifacts)), *own]

    @property
    def hooks(self) -> list[str]:
        """The names of the recipe's hooks that run in clones."""
        return list(self.artifact.metadata["hooks"])

    @property
    def kernel_info(self) -> Mapping[str, Any]:
        info: dict[str, Any] = self.artifact.metadata["kernel_info"]
        return info

    def make_disk(self, path: Path) -> None:
        """A copy of the empty disk that the template has mounted."""
        path.unlink(missing_ok=True)
        sparse.copy(self.artifact / "disk", path)

    async def verify(self) -> None:
        """Refuse a template whose files have changed."""
        await self.artifact.verify()
        await self.image.root.verify()

    async def restore(self, disks: tuple[Path, Path], state: MachineState | None = None) -> Machine:
        """A clone with no identity yet; or, given its `state`, a suspended VM again. Either is stopped."""
        await self.verify()
        hardware = Hardware(self.size, self.artifact / "memory", self.image.root / "rootfs", disks)
        return await self.backend.restore(
            hardware, state or MachineState((self.artifact / "devices").read_bytes())
        )


def recall(home: Path, name: str, id: str) -> Template:
    """A template that was built earlier, with the very image and VMM that it was built with."""
    artifact = ArtifactStore(home, "templates").get(id)
    initrd = ArtifactStore(home, "images").get(artifact.metadata["image"])
    image = Image(
        ArtifactStore(home, "tools").get(initrd.metadata["tools"]),
        ArtifactStore(home, "roots").get(initrd.metadata["root"]),
        initrd,
    )
    backend = backends.recall(image.tools, artifact.metadata)
    if differences := [
        key for key, ours in backend.compatibility.items() if artifact.metadata.get(key) != ours
    ]:
        raise IntegrityError(f"template {id} was made for another {' and '.join(differences)}")
    return Template(name, image, backend, msgspec.convert(artifact.metadata, Size), artifact)


def inputs(recipe: Recipe, image: Image, backend: Backend, size: Size) -> object:
    # Under KVM, a new host kernel gets a new template, though a suspended kernel may try its old one.
    host = platform.release() if backend.accelerator == "kvm" else None
    return [image.id, backend.compatibility, host, size, warmup.inputs(recipe), _MAKE_DISK]


async def obtain(recipe: Recipe, image: Image, choice: Choice, size: Size, progress: Progress) -> Template:
    home, backend = image.boot.home, choice.backend

    async def build(staging: Path) -> Metadata:
        for reason in choice.reasons:
            progress(f"{reason}. Going on with {backend.name} and {backend.accelerator}")
        if choice.advice:
            progress(choice.advice)
        for part in image.artifacts:
            await part.verify()
        with scratch.folder(home) as work:
            hardware = Hardware.blank(size, image.root / "rootfs", work)
            kernel_info = await _snapshot(recipe, image, backend, hardware, staging, progress)
        progress("Comparing two clones")
        async with clone(image, backend, size, staging) as link:
            generators = await checks.first_clone(link)
        async with clone(image, backend, size, staging) as link:
            await checks.second_clone(link, recipe, generators)
        metadata = {"image": image.id, "warm_up": digest(warmup.inputs(recipe)), "kernel_info": kernel_info}
        return {
            **metadata,
            "hooks": list(recipe.hooks.in_clones),
            **backend.compatibility,
            **dataclasses.asdict(size),
        }

    artifact = await ArtifactStore(home, "templates").obtain(
        inputs(recipe, image, backend, size), build, progress
    )
    template = Template(recipe.name, image, backend, size, artifact)
    await template.verify()
    return template


async def _snapshot(
    recipe: Recipe, image: Image, backend: Backend, hardware: Hardware, staging: Path, progress: Progress
) -> dict[str, Any]:
    progress("Booting the image")
    memory_bytes, disk_bytes = hardware.size.memory_mib * MIB, hardware.size.disk_mib * MIB
    async with boot(image, backend, hardware) as (machine, link):
        kernel_info = await warmup.greet(link)
        progress("Warming up the kernel")
        await warmup.warm(link, recipe, progress)
        progress("Taking the snapshot")
        await link.quiesce()
        state = await machine.snapshot()
        (staging / "devices").write_bytes(state.devices)
        await aio.in_thread(
            sparse.create, staging / "memory", memory_bytes, sparse.nonzero_pages(state.pages)
        )
    (staging / "memory").chmod(0o444)
    sparse.create(staging / "disk", disk_bytes, sparse.nonzero_pages(sparse.read(hardware.disks[0])))
    return kernel_info


@contextlib.asynccontextmanager
async def boot(image: Image, backend: Backend, hardware: Hardware) -> AsyncIterator[tuple[Machine, Link]]:
    """A guest on blank `hardware`, whose kernel process is still starting."""
    await toolchain.run(image.tools, [*_MAKE_DISK, "/disk"], writable={"/disk": hardware.disks[0]})
    machine = await backend.boot(hardware, image.boot / "initrd")
    async with _linked(machine) as link:
        yield machine, link


@contextlib.asynccontextmanager
async def clone(image: Image, backend: Backend, size: Size, folder: Path) -> AsyncIterator[Link]:
    """A throwaway guest, with no identity yet, from the template's files in `folder`."""
    with scratch.folder(image.boot.home) as work:
        hardware = Hardware(size, folder / "memory", image.root / "rootfs", (work / "1", work / "2"))
        for disk in hardware.disks:
            sparse.copy(folder / "disk", disk)
        machine = await backend.restore(hardware, MachineState((folder / "devices").read_bytes()))
        async with _linked(machine, stopped=True) as link:
            yield link


@contextlib.asynccontextmanager
async def _linked(machine: Machine, *, stopped: bool = False) -> AsyncIterator[Link]:
    """Talk to a machine, then kill it. If the guest fails, the error shows its console."""
    link = Link(lambda: machine.usage().cpu_seconds)

    async def watch() -> None:
        await link.changes.until(lambda: link.exit)
        assert link.exit is not None
        link.close(link.exit.explanation)

    machine.on_disk_error = lambda: link.close(f"the host cannot write its disk ({machine.disk_error})")
    watcher = asyncio.create_task(watch())
    try:
        if stopped:
            await machine.proceed()
        await link.dial(await machine.open_link(warmup.TIMEOUT), warmup.TIMEOUT)
        yield link
    except (GuestError, LinkError, TimeoutError, Unavailable) as error:
        await machine.kill()
        cause = str(error) or f"a step took over {warmup.TIMEOUT} s"
        raise BuildError(f"the guest failed: {cause}\n{machine.jail.last_words(25)}") from error
    finally:
        watcher.cancel()
        link.close()
        await machine.kill()
