"""What is known of installed Python packages, and stubs that tell uv of those which are in a guest."""

import contextlib
import email.parser
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from warmcell.storage.artifacts import Artifact
from warmcell_guest.shared.requirements import normalise

RECORD = "distributions-1.json"  # in a root's artifact: a list of Distribution

_STUB = "warmcell-stub"  # a file in a stub's folder


class Distribution(msgspec.Struct, frozen=True, omit_defaults=True):
    """The fields' names are a stored format."""

    name: str  # normalized
    version: str
    requires: list[str] = []
    url: str = ""  # if it is not from an index
    is_editable: bool = False


def installed_in(folder: Path) -> dict[str, Distribution]:
    found = (_read(path) for path in sorted(folder.glob("*.dist-info")))
    return {one.name: one for one in found}


def of_root(root: Artifact) -> dict[str, Distribution]:
    """Nothing, for a root that is from before this record."""
    record = (root / RECORD).read_bytes() if (root / RECORD).exists() else b"[]"
    return {one.name: one for one in msgspec.json.decode(record, type=list[Distribution])}


def folder_of(distribution: Distribution, site: Path) -> Path:
    return next(path for path in site.glob("*.dist-info") if _name_of(path) == distribution.name)


@contextlib.contextmanager
def stubs(present: Iterable[Distribution], target: Path) -> Iterator[None]:
    """Make uv take these for installed in `target`, so that it keeps them unless it needs another version."""
    made, real = [], {_name_of(path) for path in target.glob("*.dist-info")}
    for one in (one for one in present if one.name not in real):
        made.append(folder := target / f"{one.name.replace('-', '_')}-{one.version}.dist-info")
        folder.mkdir()
        lines = ["Metadata-Version: 2.1", f"Name: {one.name}", f"Version: {one.version}"]
        lines += [f"Requires-Dist: {requirement}" for requirement in one.requires]
        (folder / "METADATA").write_text("\n".join([*lines, ""]), encoding="utf-8")
        (folder / "RECORD").write_text(
            "".join(f"{folder.name}/{n},,\n" for n in ("METADATA", "RECORD", _STUB))
        )
        (folder / _STUB).touch()
    try:
        yield
    finally:
        for folder in made:
            if (folder / _STUB).exists():
                shutil.rmtree(folder)


def _name_of(folder: Path) -> str:
    return normalise(folder.stem.rpartition("-")[0])


def _read(folder: Path) -> Distribution:
    metadata = (folder / "METADATA").read_text(encoding="utf-8", errors="replace")
    headers = email.parser.HeaderParser().parsestr(metadata)
    # A stub must not send uv to a URL: what it names is installed already.
    requires = [
        re.sub(r"@\s*\S+", "", " ".join(line.split())) for line in headers.get_all("Requires-Dist", [])
    ]
    path = folder / "direct_url.json"
    origin = msgspec.json.decode(path.read_bytes()) if path.exists() else {}
    is_editable = bool(origin.get("dir_info", {}).get("editable"))
    return Distribution(_name_of(folder), folder.stem.rpartition("-")[2], requires, _url(origin), is_editable)


def _url(origin: dict[str, Any]) -> str:
    url: str = origin.get("url", "")
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f"{url}#subdirectory={origin['subdirectory']}" if origin.get("subdirectory") else url
