"""The kernel process's half of an install: it notices the new packages, and says which old ones it has."""

import contextlib
import importlib
import json
import os
import site
import sys

from warmcell_guest.shared.calls import InUse

_preloaded: set[str] = set()
_read: set[str] = set()  # the names of the .pth files that have been run


def note_preloaded() -> None:
    """Called in the template. What is imported now is imported in every clone, and after every restart."""
    _preloaded.update(sys.modules)


def look(replaced: dict[str, list[str]]) -> bytes:
    """`replaced` has the modules of each package that is about to be. The result is an InUse."""
    importlib.invalidate_caches()
    folder = site.getusersitepackages()
    with contextlib.suppress(OSError):
        for name in sorted({name for name in os.listdir(folder) if name.endswith(".pth")} - _read):
            _read.add(name)
            site.addpackage(folder, name, None)
    in_use = InUse(
        preloaded=[name for name, modules in replaced.items() if not _preloaded.isdisjoint(modules)],
        imported=[name for name, modules in replaced.items() if any(one in sys.modules for one in modules)],
    )
    return json.dumps(in_use).encode()
