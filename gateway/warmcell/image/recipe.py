"""Recipes: the TOML files that say what goes into an image."""

import re
import textwrap
from pathlib import Path

import msgspec

import warmcell_guest
from warmcell.errors import InvalidInput
from warmcell.settings import NAME, place_of, read_toml, suggestion

VERSION = 1
DEFAULT = Path(warmcell_guest.__file__).with_name("recipe") / "default.toml"

_DEBIAN_PACKAGE = re.compile(r"[a-z0-9][a-z0-9+.-]+")
_MODULE = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")
_REQUIREMENT = re.compile(r"[A-Za-z0-9].*")


class Hooks(msgspec.Struct, frozen=True):
    ready: str | list[str] = []  # cells to run before the snapshot


class Recipe(msgspec.Struct, frozen=True):
    name: str = ""
    version: int = VERSION
    debian: list[str] = []
    python: list[str] = []
    requirements: str = ""  # in the file, a path; once loaded, the text found there
    preload: list[str] = []
    hooks: Hooks = Hooks()

    @property
    def ready_cells(self) -> list[str]:
        cells = self.hooks.ready
        return [textwrap.dedent(cell) for cell in ([cells] if isinstance(cells, str) else cells)]


def load(path: Path) -> Recipe:
    table = read_toml(path)
    if (version := table.get("version", VERSION)) != VERSION:
        raise InvalidInput(f"{path} has version {version!r}, and this warmcell reads version {VERSION}")
    for section, shape in ((table, Recipe), (table.get("hooks"), Hooks)):
        for key in section if isinstance(section, dict) else ():
            if key not in (known := shape.__struct_fields__):
                raise InvalidInput(
                    f"{place_of(key, path)} has the unknown key {key!r}; {suggestion(key, known)}"
                )
    try:
        recipe = msgspec.convert({"name": path.stem.lower(), **table}, Recipe)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"{path}: {error}") from None
    for values, pattern, what in (
        ([recipe.name], NAME, "an image's name (lower-case letters, digits, dots, dashes, underscores)"),
        (recipe.debian, _DEBIAN_PACKAGE, "the name of a Debian package"),
        (recipe.python, _REQUIREMENT, "a Python requirement, such as 'polars>=1'"),
        (recipe.preload, _MODULE, "the name of a module"),
    ):
        for value in values:
            if not pattern.fullmatch(value):
                raise InvalidInput(f"{path}: {value!r} is not {what}")
    if not recipe.requirements:
        return recipe
    listed = path.parent / recipe.requirements
    try:
        return msgspec.structs.replace(recipe, requirements=listed.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InvalidInput(f"{path}: cannot read the requirements file {listed}: {error}") from error
