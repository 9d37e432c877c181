"""Recipes that are made from others: by `extends`, and by adding packages to an image."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from warmcell.errors import InvalidInput
from warmcell.image import images, recipe
from warmcell.image.prepare import prepare
from warmcell.image.recipe import Hooks, Layer, Recipe
from warmcell.image.template import Template
from warmcell.settings import Settings
from warmcell.storage.artifacts import Progress
from warmcell_guest.shared.requirements import normalise

MAX_DEPTH = 8


def resolve(home: Path, child: Recipe) -> Recipe:
    """A recipe that has all of the one that it extends, as that is now, and so needs it no longer."""
    if not child.extends:
        return child
    if child.name == child.extends == "default":
        parent = images.built_in()
    else:
        parent = images.recipe_named(home, child.extends)
    is_as_shipped = parent == images.built_in()
    ancestors = [] if is_as_shipped else [parent.name, *parent.ancestors]
    if child.name in ancestors:
        cycle = " extends ".join([child.name, *ancestors[: ancestors.index(child.name) + 1]])
        raise InvalidInput(
            f"an image cannot extend itself ({cycle}); give it another name, or use: warmcell image add"
        )
    if len(ancestors) > MAX_DEPTH:
        raise InvalidInput(
            f"the image {child.name!r} would extend a chain of more than {MAX_DEPTH} others; "
            f"extend one further down, such as {ancestors[-1]!r}"
        )
    own = Layer(**{name: getattr(child, name) for name in Layer.__struct_fields__})
    hooks = {hook: parent.hooks.cells(hook) + child.hooks.cells(hook) for hook in Hooks.__struct_fields__}
    return replace(
        parent,
        name=child.name,
        ancestors=ancestors,
        is_built_in=False,
        layers=[*(replace(layer, is_added=False) for layer in parent.layers), *([own] * (own != Layer()))],
        preload=list(dict.fromkeys(parent.preload + child.preload)),
        shared_generators=parent.shared_generators + child.shared_generators,
        size=parent.size | child.size,
        hooks=msgspec.convert(hooks, Hooks),
        stock_kernel=parent.stock_kernel or child.stock_kernel,
    )


async def add(settings: Settings, packages: Sequence[str], progress: Progress, *, debian: bool) -> Template:
    """Add packages to the image that the settings name. If that fails, the image is as it was."""
    layer = Layer(debian=list(packages)) if debian else Layer(python=list(packages))
    layer = replace(recipe.checked_layer(layer, Path.cwd(), "cannot add that"), is_added=True)
    while True:
        before = images.recipe_named(settings.home, settings.image)
        is_new = before.layers[-1:] != [layer] and not _has(settings.home, before, layer)
        after = replace(before, layers=[*before.layers, layer]) if is_new else before
        template = await prepare(settings, progress, recipe=after)
        if images.remember(settings.home, after, replacing=before):  # or else another add has been quicker
            return template


def additions(source: Recipe) -> list[Layer]:
    return [layer for layer in source.layers if layer.is_added]


def command_for(layer: Layer, image: str) -> str:
    """The command that adds a layer."""
    words = ["--debian", *layer.debian] if layer.debian else ["--", *layer.python]
    return shlex.join(["warmcell", "image", "add", "--image", image, *words])


def _has(home: Path, source: Recipe, layer: Layer) -> bool:
    """Whether the layer has only bare names, of packages that are in the image."""
    root = images.find_bases(home, source)[1]
    return bool(
        root
        and set(layer.debian) <= set(root.metadata["debian"])
        and set(map(normalise, layer.python)) <= set(map(normalise, root.metadata["python"]))
    )
