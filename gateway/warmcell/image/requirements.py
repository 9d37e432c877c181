"""Requirements that are in files, or that name them.

uv reads these where they are. We look only far enough to tell whether an image is out of date.
"""

import codecs
import contextlib
import dataclasses
import os
import re
import tomllib
import urllib.parse
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from warmcell.errors import InvalidInput
from warmcell.settings import read_toml
from warmcell.storage.artifacts import digest
from warmcell_guest.shared.requirements import ARCHIVE, NAME

MAX_SOURCE_FILE = 64 << 20  # in a project's folder, a larger one is taken for data

_NOT_SOURCE = ("__pycache__", "node_modules", "warmcell-out")
_EXPORTS = {  # files that uv cannot install from, and what writes a list that it can
    "uv.lock": "uv export --output-file requirements.txt",
    "poetry.lock": "poetry export --output requirements.txt",
    "pdm.lock": "pdm export --output requirements.txt",
    **dict.fromkeys(("Pipfile", "Pipfile.lock"), "pipenv requirements > requirements.txt"),
    **dict.fromkeys(("environment.yml", "environment.yaml"), "pip list --format=freeze > requirements.txt"),
}
_BY_NAME = re.compile(
    rf"(?P<name>{NAME}) *(\[[\w ,.-]*\] *)?"
    r"([(<>=!~][\w *.,+()<>=!~-]*)?"  # versions
    r"""(;[\w .'"()<>=!~-]+)?""",  # markers
    re.ASCII,
)
_NOT_A_PATH = re.compile(r"[A-Za-z][\w+.-]*://|\$\{")  # a URL, or a variable that uv expands
_INCLUDE = re.compile(r"(?:-r|-c|--requirement|--constraint)[ =]*(.+)")
_LOCAL = re.compile(
    rf"(?P<editable>-e *|--editable[ =]+)?(?P<name>{NAME} *(\[.*?\])? *@ *)?"
    r"(?P<place>[^-].*?)(?P<extras>\[[\w ,.-]*\])?(?P<markers> +;.*)?"
)


@dataclasses.dataclass(frozen=True)
class File:
    path: Path

    @property
    def folder(self) -> Path:
        """What `-e .` and uv's own settings are relative to."""
        return self.path.parent.parent if self.path.parent.name == "requirements" else self.path.parent

    def is_lock(self) -> bool:
        """uv takes no other requirement beside one of these."""
        is_pylock = re.fullmatch(r"pylock\.([^.]+\.)?toml", self.path.name)
        return bool(is_pylock) or "--require-hashes" in _lines(self.text())

    def check(self) -> None:
        """Refuse a kind of file that uv would misread, or take for a package to build."""
        if command := _EXPORTS.get(self.path.name):
            raise InvalidInput(
                f"packages cannot be installed from {self.path}; use the list that this writes: {command}"
            )
        if self.path.name == "pyproject.toml":
            is_project = {"project", "build-system"} & read_toml(self.path).keys()
            if not is_project and not self.path.with_name("setup.py").exists():
                raise InvalidInput(
                    f"{self.path} lists no packages; give it a [project] with `dependencies`, "
                    "or name a requirements file"
                )

    def text(self) -> str:
        """Windows PowerShell saves `pip freeze` in UTF-16."""
        with self.path.open("rb") as file:
            is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        return self.path.read_text("utf-16" if is_wide else "utf-8-sig", "replace")

    def portable_text(self) -> str:
        """Its text if that means the same anywhere, or else nothing."""
        text = self.text()
        is_list = self.path.suffix not in (".toml", ".py", ".cfg")
        return text if is_list and all(map(is_by_name, _lines(text))) else ""


def is_by_name(requirement: str) -> bool:
    """Whether it can lead only to an index: it has no URL, path or option."""
    match = _BY_NAME.fullmatch(requirement.strip())
    return bool(match and not ARCHIVE.fullmatch(match["name"]))


def anchored(requirement: str, folder: Path) -> str:
    """The same, with any path from `folder` made a URL."""
    match = _LOCAL.fullmatch(requirement)
    if not match or not (path := _local_path(requirement, folder)) or match["place"].startswith("file:"):
        return requirement
    if not os.path.exists(path):
        raise InvalidInput(f"{requirement!r} is not a Python requirement, and there is no {path}")
    editable = "-e " if match["editable"] else ""
    return (
        editable + (match["name"] or "") + path.as_uri() + (match["extras"] or "") + (match["markers"] or "")
    )


def fingerprint(file: File | None, requirements: Iterable[str]) -> str:
    """Changes with the files and folders that these lead to. It is empty if they lead to none."""
    paths = [path for line in requirements if (path := _local_path(line, Path("/")))]
    texts: dict[str, str] = {}
    if file:
        paths += _follow(file.path, file.folder, texts)
    stamps = [(str(path), _stamp(path)) for path in paths]
    return digest([texts, stamps]) if texts or stamps else ""


def project_files(folder: Path) -> Iterator[Path]:
    """Those that a build of the user's own folder sees: no environment or data, and nothing hidden."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") and path.name not in (".gitignore", ".gitattributes"):
            continue
        if path.is_symlink() or (path.is_file() and path.stat().st_size <= MAX_SOURCE_FILE):
            yield path
        elif path.is_dir() and path.name not in _NOT_SOURCE and not _is_environment(path):
            yield from project_files(path)


def _is_environment(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in ("pyvenv.cfg", "conda-meta"))


def _lines(text: str) -> list[str]:
    joined = re.sub(r"(?m)(^|\s)#.*", "", text).replace("\\\n", " ")
    return [line.strip() for line in re.sub(r"--hash[= ]+\S+", "", joined).split("\n") if line.strip()]


def _local_path(requirement: str, folder: Path) -> Path | None:
    match = _LOCAL.fullmatch(requirement)
    if not match or is_by_name(requirement):
        return None
    place = match["place"]
    is_like_a_path = match["editable"] or re.search(r"^\.|/", place) or ARCHIVE.fullmatch(place)
    if place.startswith("file:"):
        place = urllib.parse.unquote(urllib.parse.urlsplit(place).path)
    elif _NOT_A_PATH.match(place) or not is_like_a_path:
        return None
    return Path(os.path.normpath(folder / os.path.expanduser(place)))


def _follow(path: Path, folder: Path, texts: dict[str, str]) -> Iterator[Path]:
    """Note the text of a file and of those that it includes, and yield the local packages in them."""
    path = Path(os.path.normpath(path))
    if str(path) in texts or not os.path.isfile(path):  # uv will say what is wrong
        return
    text = texts[str(path)] = File(path).text()
    if path.suffix in (".py", ".cfg"):
        yield path.parent
    elif path.suffix == ".toml":
        with contextlib.suppress(ValueError, AttributeError, TypeError):
            yield from _local_to_pyproject(tomllib.loads(text), path.parent)
    else:
        for line in _lines(text):
            if included := _INCLUDE.fullmatch(line):
                yield from _follow(path.parent / included[1].strip("'\""), folder, texts)
            elif local := _local_path(line, folder):
                yield local


def _local_to_pyproject(table: dict[str, Any], folder: Path) -> Iterator[Path]:
    if "dependencies" in table.get("project", {}).get("dynamic", ()):
        yield folder
    for source in table.get("tool", {}).get("uv", {}).get("sources", {}).values():
        for one in source if isinstance(source, list) else [source]:
            if "path" in one or one.get("workspace"):
                yield folder / one.get("path", "")


def _stamp(path: Path) -> list[tuple[str, int, int]]:
    files = project_files(path) if os.path.isdir(path) else [path] * os.path.exists(path)
    found = ((file, file.lstat()) for file in files if file.suffix != ".ipynb")
    return [(ascii(str(file)), status.st_size, status.st_mtime_ns) for file, status in found]
