"""Editable installs. An image has a copy of the project, since not every kernel is given its folder."""

import csv
import urllib.parse
from pathlib import Path

from warmcell.image import distributions, fetch
from warmcell.image.distributions import Distribution

# The folder is not there when a template starts. Given no finder for it, Python would never look again.
_PTH = (
    "import sys, importlib.machinery as m; folder = {folder!a}; "
    "sys.path.insert(sys.path.index({site!a}), folder); "
    "sys.path_importer_cache[folder] = m.FileFinder(folder, (m.SourceFileLoader, ['.py']))\n"
)


def prefer_source(distribution: Distribution, site: Path) -> None:
    """Put the project's own code before the copy in `site`, for a kernel that shares that folder."""
    project = Path(urllib.parse.unquote(urllib.parse.urlsplit(distribution.url).path))
    record = distributions.folder_of(distribution, site) / "RECORD"
    files = [row[0] for row in csv.reader(record.read_text(encoding="utf-8").splitlines()) if row]
    modules = [name for name in files if name.endswith(".py")]
    if any(name.endswith(".so") for name in files):  # which only the copy has
        return
    for folder in (project / "src", project):
        if any((folder / name).exists() for name in modules):
            name = f"__editable__.{distribution.name}.pth"
            (site / name).write_text(_PTH.format(folder=str(folder), site=f"/{fetch.SITE}"))
            with record.open("a") as file:
                file.write(f"{name},,\n")
            return
