"""Reads what installers leave in a site-packages folder."""

import contextlib
import csv
import importlib.util
import os
import re
from typing import NamedTuple

from warmcell_guest.shared.requirements import normalise

_METADATA = re.compile(r"([^-]+)-([^-]+)(-.*)?\.(dist|egg)-info")
_MODULE = re.compile(r"(.*?)(\.py|(\.[\w-]+)?\.so)")


class Distribution(NamedTuple):
    version: str
    site: str
    metadata: str  # its folder's name

    @property
    def record(self) -> str:
        return f"{self.site}/{self.metadata}/RECORD"

    def files(self) -> list[str]:
        """Their paths from `site`."""
        if not os.path.isfile(self.record):
            return []
        with open(self.record, newline="", encoding="utf-8", errors="replace") as record:
            return [row[0] for row in csv.reader(record) if row]

    def paths(self) -> list[str]:
        """All that removing it takes away, with the bytecode that Python may have cached."""
        metadata = f"{self.site}/{self.metadata}"
        paths = [os.path.normpath(os.path.join(self.site, name)) for name in self.files()]
        paths += [importlib.util.cache_from_source(path) for path in paths if path.endswith(".py")]
        return [metadata, *(path for path in paths if not path.startswith(f"{metadata}/"))]

    def modules(self) -> list[str]:
        """Its outermost packages and modules. A namespace that it shares with others is not one."""
        files, modules = set(self.files()), set()
        for match in filter(None, map(_MODULE.fullmatch, files)):
            steps = match[1].split("/")
            folders = ("/".join(steps[:depth]) for depth in range(1, len(steps)))
            modules.add(next((one for one in folders if f"{one}/__init__.py" in files), match[1]))
        return sorted(module.replace("/", ".") for module in modules)


def find(site: str) -> dict[str, Distribution]:
    """By name. The folders' names say enough, so no file is read."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        matches = filter(None, map(_METADATA.fullmatch, os.listdir(site)))
        return {normalise(match[1]): Distribution(match[2], site, match[0]) for match in matches}
    return {}
