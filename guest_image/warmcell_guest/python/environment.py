"""Saves the kernel process's environment, so that a process which the agent starts can have it too."""

import contextlib
import json
import os
import threading

from warmcell_guest.shared.paths import KERNEL_ENVIRONMENT

_lock = threading.Lock()
_saved: dict[bytes, bytes] = {}


def save() -> None:
    """Called after each cell and each hook. It writes only if a variable has changed."""
    global _saved
    with _lock, contextlib.suppress(OSError, KeyError):  # another thread may be changing them
        variables = dict(os.environb)
        if variables != _saved:
            with open(f"{KERNEL_ENVIRONMENT}.new", "w", encoding="ascii") as file:
                json.dump({os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}, file)
            os.replace(file.name, KERNEL_ENVIRONMENT)
            _saved = variables
