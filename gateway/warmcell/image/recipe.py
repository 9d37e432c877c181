"""Recipes: the TOML files that say what goes into an image."""

import hashlib
import posixpath
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

import warmcell_guest
from warmcell import settings
from warmcell.errors import InvalidInput
from warmcell.settings import NAME, place_of, read_toml, suggestion

VERSION = 1
DEFAULT = Path(warmcell_guest.__file__).with_name("recipe") / "default.toml"
SIZES = ("memory_mib", "cpus", "disk_mib")

_DEBIAN_PACKAGE = re.compile(r"[a-z0-9][a-z0-9+.-]+(=[0-9][A-Za-z0-9.+:~-]*)?")
_MODULE = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")
_REQUIREMENT = re.compile(r"[A-Za-z0-9].*")
_IN_THE_IMAGE = re.compile(r"(?!/(dev|home|proc|run|sys|tmp|var/tmp|workspace)(/|$))/[^/\0][^\0]*")

_Cells = str | list[str]


class Hooks(msgspec.Struct, frozen=True, omit_defaults=True):
    ready: _Cells = []
    validate: _Cells = []
    on_spare: _Cells = []
    on_clone: _Cells = []
    on_suspend: _Cells = []
    on_resume: _Cells = []

    def cells(self, hook: str) -> list[str]:
        cells = getattr(self, hook)
        return [textwrap.dedent(cell) for cell in ([cells] if isinstance(cells, str) else cells)]

    @property
    def in_clones(self) -> dict[str, list[str]]:
        return {
            hook: self.cells(hook)
            for hook in ("on_spare", "on_clone", "on_suspend", "on_resume")
            if self.cells(hook)
        }


class Recipe(msgspec.Struct, frozen=True):
    """What goes into an image. The fields' names are a stored format."""

    name: str = ""
    version: int = VERSION
    debian: list[str] = []
    python: list[str] = []
    requirements: str = ""  # in the file, a path; once loaded, the text found there
    preload: list[str] = []
    files: dict[str, str] = {}  # from a path in the image to one on the host
    files_digest: str = ""  # of what they hold; a recipe that gives it insists on it
    shared_generators: list[str] = []
    size: dict[str, int] = {}
    hooks: Hooks = Hooks()
    stock_kernel: bool = False  # leave ipykernel's output and Python's heap as they are


def load(path: Path) -> Recipe:
    table = read_toml(path)
    version = table.get("version", VERSION)
    if version != VERSION:
        raise InvalidInput(f"{path} has version {version!r}, and this warmcell reads version {VERSION}")
    _check_keys(table, path)
    try:
        recipe = msgspec.convert({"name": path.stem.lower(), **table}, Recipe)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"{path}: {error}") from None
    folder = path.absolute().parent
    files = {
        posixpath.normpath(to): str(folder / Path(source).expanduser()) for to, source in recipe.files.items()
    }
    for values, pattern, what in (
        ([recipe.name], NAME, "an image's name (lower-case letters, digits, dots, dashes, underscores)"),
        (recipe.debian, _DEBIAN_PACKAGE, "the name of a Debian package"),
        (recipe.python, _REQUIREMENT, "a Python requirement, such as 'polars>=1'"),
        (recipe.preload, _MODULE, "the name of a module"),
        (list(files), _IN_THE_IMAGE, "a place on the image's read-only root, such as /opt/data"),
    ):
        for value in values:
            if not pattern.fullmatch(value):
                raise InvalidInput(f"{path}: {value!r} is not {what}")
    for name, number in recipe.size.items():
        settings.parse(name, number, f"{name} in {place_of(name, path)}")
    _check_syntax(recipe.hooks, path)
    try:
        requirements = recipe.requirements and (folder / recipe.requirements).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InvalidInput(f"{path}: cannot read the requirements file: {error}") from error
    recipe = msgspec.structs.replace(recipe, requirements=requirements, files=files)
    return msgspec.structs.replace(recipe, files_digest=check_files(recipe))


def files_of(recipe: Recipe) -> Iterator[tuple[str, Path]]:
    """Each file's place in the image, and on the host. Of a folder, what is hidden or a link is left out."""
    for place, name in sorted(recipe.files.items()):
        source = Path(name)
        if not source.is_dir():
            yield place, source
        for file in sorted(source.rglob("*")):
            parts = file.relative_to(source).parts
            if file.is_file() and not file.is_symlink() and not any(part.startswith(".") for part in parts):
                yield posixpath.join(place, *parts), file


def check_files(recipe: Recipe) -> str:
    """Returns their digest."""
    digest = hashlib.sha256()
    try:
        for place, source in files_of(recipe):
            with source.open("rb") as file:
                digest.update(f"{place!r} {hashlib.file_digest(file, 'sha256').hexdigest()}".encode())
    except (OSError, ValueError) as error:
        raise InvalidInput(f"cannot read a file for the image {recipe.name!r}: {error}") from error
    found = digest.hexdigest() if recipe.files else ""
    if recipe.files_digest not in ("", found):
        raise InvalidInput(
            f"the files of the image {recipe.name!r} have changed; build it from its recipe again"
        )
    return found


def pinned(recipe: Recipe, debian: dict[str, str], python: dict[str, str]) -> str:
    """A recipe, in TOML, that builds the same image again."""
    import tomli_w

    exact = {
        "debian": [f"{name}={version}" for name, version in debian.items()],
        "python": [f"{name}=={version}" for name, version in python.items()],
        "requirements": "",
    }
    table = {key: value for key, value in (msgspec.to_builtins(recipe) | exact).items() if value}
    return tomli_w.dumps(table, multiline_strings=True)


def _check_keys(table: dict[str, Any], path: Path) -> None:
    sections = (
        (table, Recipe.__struct_fields__),
        (table.get("hooks"), Hooks.__struct_fields__),
        (table.get("size"), SIZES),
    )
    for section, known in sections:
        for key in section if isinstance(section, dict) else ():
            if key not in known:
                raise InvalidInput(
                    f"{place_of(key, path)} has the unknown key {key!r}; {suggestion(key, known)}"
                )


def _check_syntax(hooks: Hooks, path: Path) -> None:
    """These are plain Python. `ready` and `validate` are cells, which may have magics."""
    for hook, cells in hooks.in_clones.items():
        for cell in cells:
            try:
                compile(cell, hook, "exec")
            except (SyntaxError, ValueError) as error:
                raise InvalidInput(f"{place_of(hook, path)} has a hook that is not Python: {error}") from None
