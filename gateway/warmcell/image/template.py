"""Templates: an image booted, warmed and snapshotted, for one backend and one size."""

import dataclasses
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from warmcell._util import scratch, sparse
from warmcell.errors import IntegrityError
from warmcell.image import backends, checks, guests, warmup
from warmcell.image.backends import Choice
from warmcell.image.images import Image
from warmcell.image.recipe import Recipe
from warmcell.machine.base import Backend, Hardware, Machine, MachineState, Size
from warmcell.storage.artifacts import Artifact, ArtifactStore, Metadata, Progress, digest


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

    async def restore(
        self,
        disks: tuple[Path, Path],
        state: MachineState | None = None,
        datasets: Sequence[Path] = (),
        sealed_memory: int | None = None,
    ) -> Machine:
        """A clone with no identity yet; or, given its `state`, a suspended VM again. Either is stopped.

        `sealed_memory` is a descriptor of a file to map in the place of the template's.
        """
        await self.verify()
        memory = self.artifact / "memory" if sealed_memory is None else Path(f"/proc/self/fd/{sealed_memory}")
        hardware = Hardware(self.size, memory, self.image.root / "rootfs", disks, datasets, sealed_memory)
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
    return [image.id, backend.compatibility, host, size, warmup.inputs(recipe), guests.MAKE_DISK]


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
        async with guests.clone(image, backend, size, staging) as link:
            generators = await checks.first_clone(link)
        async with guests.clone(image, backend, size, staging) as link:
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
    async with guests.booted(image, backend, hardware) as (machine, link):
        kernel_info = await warmup.greet(link)
        progress("Warming up the kernel")
        await warmup.warm(link, recipe, progress)
        progress("Taking the snapshot")
        await link.quiesce()
        await guests.save(machine, staging)
    return kernel_info
