"""Images, and the names that users know them by."""

import dataclasses
import functools
from pathlib import Path

import msgspec

from warmcell._util import aio, scratch
from warmcell.errors import IntegrityError, NotFound
from warmcell.image import initrd, recipe, rootfs, toolchain
from warmcell.image.recipe import Recipe
from warmcell.protocol import kernelspec
from warmcell.settings import Settings
from warmcell.storage.artifacts import Artifact, ArtifactStore, Metadata, Progress
from warmcell_guest.shared.paths import STOCK_KERNEL_FLAG

_WITH_LAYERS = 2  # the version of a stored recipe that a reader of version 1 would get wrong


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


def _boot_files(source: Recipe) -> dict[str, bytes]:
    return initrd.guest_sources() | ({STOCK_KERNEL_FLAG: b""} if source.stock_kernel else {})


def _boot_inputs(source: Recipe, tools: Artifact, root: Artifact) -> object:
    return [tools.id, root.id, initrd.DRIVERS, _boot_files(source)]


def find_bases(home: Path, source: Recipe) -> tuple[Artifact | None, Artifact | None]:
    """The tools and the root file system: the parts that take a download to build."""
    return toolchain.find(home), ArtifactStore(home, "roots").find(rootfs.inputs(source))


def find(home: Path, source: Recipe) -> Image | None:
    tools, root = find_bases(home, source)
    if tools and root and (boot := ArtifactStore(home, "images").find(_boot_inputs(source, tools, root))):
        return Image(tools, root, boot)
    return None


async def obtain(home: Path, source: Recipe, progress: Progress, *, fresh: bool = False) -> Image:
    """The recipe's image, with whichever parts are missing built. `fresh` fetches every package again."""
    tools = await toolchain.obtain(home, progress, fresh=fresh)

    async def build_root(staging: Path) -> Metadata:
        return await rootfs.build(source, tools, staging, progress, fresh=fresh)

    root = await ArtifactStore(home, "roots").obtain(rootfs.inputs(source), build_root, progress, fresh=fresh)

    async def build_boot(staging: Path) -> Metadata:
        archive = await aio.in_thread(initrd.build, tools, _boot_files(source), initrd.DRIVERS)
        (staging / "initrd").write_bytes(archive)
        return {"tools": tools.id, "root": root.id}

    boot = await ArtifactStore(home, "images").obtain(_boot_inputs(source, tools, root), build_boot, progress)
    return Image(tools, root, boot)


def kernelspecs(settings: Settings) -> dict[str, str]:
    """The image behind each kernelspec. The host's own kernelspecs are never looked at.

    `python3` is one more name for the default image, unless an image is called that.
    """
    known = names(settings.home)
    found = {kernelspec.name_for(image): image for image in known}
    stock = kernelspec.STOCK_NAME if kernelspec.STOCK_NAME in known else settings.image
    return found | ({kernelspec.STOCK_NAME: stock} if stock in known else {})


def for_kernelspec(settings: Settings, name: str | None) -> str:
    """The image of that kernelspec, or of the default one."""
    name, known = name or kernelspec.name_for(settings.image), kernelspecs(settings)
    if name not in known:
        raise NotFound(f"there is no kernelspec {name[:100]!r}; this gateway has {', '.join(known)}")
    return known[name]


def names(home: Path) -> list[str]:
    return sorted({"default", *(path.stem for path in home.glob("recipes/*.json"))})


def recipe_named(home: Path, name: str) -> Recipe:
    if name not in names(home):
        raise NotFound(
            f"there is no image named {name!r} (there is {', '.join(names(home))}); "
            "build one with: warmcell image build --recipe FILE"
        )
    path = recipe_path(home, name)
    if not path.exists():
        return built_in()
    try:
        stored = msgspec.json.decode(path.read_bytes(), type=Recipe)
    except msgspec.DecodeError as error:
        raise IntegrityError(f"{path} is damaged ({error}); build the image {name!r} again") from error
    if stored.version not in (recipe.VERSION, _WITH_LAYERS):
        raise IntegrityError(f"{path} is in format {stored.version}, from a later warmcell")
    if stored.is_built_in and name == "default":
        return msgspec.structs.replace(built_in(), layers=stored.layers)
    return msgspec.structs.replace(stored, version=recipe.VERSION)


def remember(home: Path, source: Recipe, *, replacing: Recipe | None = None) -> bool:
    """Store a recipe under its name, unless that no longer has `replacing`. Returns whether it did."""
    version = _WITH_LAYERS if source.layers or source.sources_digest else recipe.VERSION
    stored = msgspec.json.encode(msgspec.structs.replace(source, version=version))
    path = recipe_path(home, source.name)
    with scratch.locked(scratch.private_folder(path.parent)):
        if replacing and recipe_named(home, source.name) != replacing:
            return False
        scratch.write_whole(home, path, stored)
    return True


def forget(home: Path, name: str) -> None:
    recipe_path(home, name).unlink(missing_ok=True)


@functools.cache
def built_in() -> Recipe:
    """The default recipe that came with this process's code, whatever is installed over it later."""
    # With no file, a project that warmcell is installed in does not configure uv.
    return msgspec.structs.replace(recipe.load(recipe.DEFAULT), requirements_file="", is_built_in=True)


def recipe_path(home: Path, name: str) -> Path:
    return home / "recipes" / f"{name}.json"
