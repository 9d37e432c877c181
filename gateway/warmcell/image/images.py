"""Images, and the names that users know them by."""

import dataclasses
import functools
from pathlib import Path

import msgspec

from warmcell._util import aio, scratch
from warmcell.errors import IntegrityError, NotFound
from warmcell.image import initrd, recipe, rootfs, toolchain
from warmcell.image.recipe import Recipe
from warmcell.storage.artifacts import Artifact, ArtifactStore, Metadata, Progress


@dataclasses.dataclass(frozen=True)
class Image:
    """A root file system, and the Linux kernel and initrd that boot it."""

    tools: Artifact
    root: Artifact
    boot: Artifact

    @property
    def id(self) -> str:
        return self.boot.id  # its manifest names the other two

    @property
    def artifacts(self) -> tuple[Artifact, ...]:
        return self.tools, self.root, self.boot


def _boot_inputs(toolbox: Artifact, root: Artifact) -> object:
    return [toolbox.id, root.id, initrd.DRIVERS, initrd.guest_sources()]


def find_bases(home: Path, source: Recipe) -> tuple[Artifact | None, Artifact | None]:
    """The tools and the root file system: the parts that take a download to build."""
    return toolchain.find(home), ArtifactStore(home, "roots").find(rootfs.inputs(source))


def find(home: Path, source: Recipe) -> Image | None:
    toolbox, root = find_bases(home, source)
    if toolbox and root and (boot := ArtifactStore(home, "images").find(_boot_inputs(toolbox, root))):
        return Image(toolbox, root, boot)
    return None


async def obtain(home: Path, source: Recipe, progress: Progress, *, fresh: bool = False) -> Image:
    """The recipe's image, with whichever parts are missing built. `fresh` fetches every package again."""
    toolbox = await toolchain.obtain(home, progress, fresh=fresh)

    async def build_root(staging: Path) -> Metadata:
        return await rootfs.build(source, toolbox, staging, progress)

    root = await ArtifactStore(home, "roots").obtain(rootfs.inputs(source), build_root, progress, fresh=fresh)

    async def build_boot(staging: Path) -> Metadata:
        archive = await aio.in_thread(initrd.build, toolbox, initrd.guest_sources(), initrd.DRIVERS)
        (staging / "initrd").write_bytes(archive)
        return {"tools": toolbox.id, "root": root.id}

    boot = await ArtifactStore(home, "images").obtain(_boot_inputs(toolbox, root), build_boot, progress)
    return Image(toolbox, root, boot)


def names(home: Path) -> list[str]:
    return sorted({"default", *(path.stem for path in home.glob("recipes/*.json"))})


def recipe_named(home: Path, name: str) -> Recipe:
    if name not in names(home):
        raise NotFound(
            f"there is no image named {name!r} (there is {', '.join(names(home))}); "
            "build one with: warmcell image build --recipe FILE"
        )
    if not (path := _recipe_path(home, name)).exists():
        return _default_recipe()
    try:
        stored = msgspec.json.decode(path.read_bytes(), type=Recipe)
    except msgspec.DecodeError as error:
        raise IntegrityError(f"{path} is damaged ({error}); build the image {name!r} again") from error
    if stored.version != recipe.VERSION:
        raise IntegrityError(f"{path} is in format {stored.version}, from a later warmcell")
    return stored


def remember(home: Path, source: Recipe) -> None:
    scratch.write_whole(home, _recipe_path(home, source.name), msgspec.json.encode(source))


def forget(home: Path, name: str) -> None:
    _recipe_path(home, name).unlink(missing_ok=True)


@functools.cache
def _default_recipe() -> Recipe:
    """The one that came with this process's code, whatever is installed over it later."""
    return recipe.load(recipe.DEFAULT)


def _recipe_path(home: Path, name: str) -> Path:
    return home / "recipes" / f"{name}.json"
