"""An image with the packages that a project lists for itself."""

import os
import re
from pathlib import Path

from msgspec.structs import replace

from warmcell.errors import InvalidInput, NotFound
from warmcell.image import images, layers, recipe
from warmcell.image.prepare import prepare
from warmcell.image.recipe import Recipe
from warmcell.settings import Settings, read_toml
from warmcell.storage.artifacts import Progress, digest

_LISTS = ("pyproject.toml", "requirements.txt", "requirements.in", "pylock.toml", "setup.py")


async def build_image(settings: Settings, source: Path, progress: Progress) -> str:
    """Make or update a project's image, which extends the one in the settings, and return its name.

    `source` is a requirements file of any kind, or a folder that has one. The same file always gives the
    same name. What `warmcell image add` has added to that image stays.
    """
    file = _find_list(source.resolve()) if source.is_dir() else source.parent.resolve() / source.name
    if not file.is_file():
        raise NotFound(f"there is no {source}; name a project's folder, or its requirements file")
    name = _name_for(file)
    previous = images.recipe_named(settings.home, name) if name in images.names(settings.home) else None
    base = settings.image
    if previous and base == name:
        base = next(iter(previous.ancestors), "default")
    own = Recipe(name=name, extends=base, requirements=str(file), python=["-e ."] * _is_package(file))
    wanted = layers.resolve(settings.home, recipe.checked_layer(own, file.parent, str(file)))
    if previous:
        wanted = replace(wanted, layers=[*wanted.layers, *layers.additions(previous)])
    await prepare(settings, progress, recipe=wanted)
    images.remember(settings.home, wanted)
    return name


def _find_list(folder: Path) -> Path:
    for file in (folder / name for name in _LISTS):
        if file.is_file() and (file.name != "pyproject.toml" or _lists_packages(file)):
            return file
    raise NotFound(f"{folder} lists no packages in any of {', '.join(_LISTS)}; name the file that does")


def _lists_packages(pyproject: Path) -> bool:
    """Many have only the settings of a linter."""
    table = read_toml(pyproject)
    try:
        project = table.get("project", {})
        is_listed = "dependencies" in project or "dependencies" in project.get("dynamic", ())
        return is_listed or "poetry" in table.get("tool", {})
    except (AttributeError, TypeError):
        raise InvalidInput(f"{pyproject}: [project] and [tool] must be tables") from None


def _is_package(file: Path) -> bool:
    """Whether the project is installed itself, beside what it needs. This is the rule of `uv sync`."""
    table = read_toml(file) if file.name == "pyproject.toml" else {}
    match table:
        case {"tool": {"uv": {"package": bool(is_package)}}} | {
            "tool": {"poetry": {"package-mode": bool(is_package)}}
        }:
            return is_package
    return {"project", "build-system"} <= table.keys()


def _name_for(file: Path) -> str:
    folder = re.sub(r"[^a-z0-9]+", "-", file.parent.name.lower())[:24].strip("-")
    return f"{folder or 'project'}-{digest(os.fsencode(file))[:6]}"
