"""The kernel process's variables: those that are one cell's alone, and a copy of the rest for the agent.

The agent gives that copy to each process that it starts.
"""

import contextlib
import functools
import json
import os
import tempfile
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from warmcell_guest.shared.extensions import CELL_ENV
from warmcell_guest.shared.paths import KERNEL_ENVIRONMENT

TEMPORARY_FOLDER = ("TMPDIR", "TEMP", "TMP")

_lock = threading.RLock()
_saved: dict[bytes, bytes] = {}
_hidden: dict[str, str | None] = {}  # what each of the running cell's own variables was before


def install(kernel: Any) -> None:
    """IPython's events would not do for a cell's own variables: `%%capture` fires them again inside one."""
    execute = kernel.do_execute

    @functools.wraps(execute)
    async def do_execute(*arguments: Any, **options: Any) -> Any:
        if threading.current_thread() is not threading.main_thread():  # a subshell, beside the cell
            return await execute(*arguments, **options)
        with for_cell((options.get("cell_meta") or {}).pop(CELL_ENV, {})):
            return await execute(*arguments, **options)

    kernel.do_execute = do_execute
    kernel.shell.events.register("post_execute", save)


@contextlib.contextmanager
def for_cell(env: Mapping[str, str]) -> Iterator[None]:
    try:
        _put_back()  # if an interrupt cut that short
        _set_for_cell(env)
        yield
    finally:
        _put_back()


def save() -> None:
    """Called after each cell and each hook. It writes only if a variable has changed."""
    global _saved
    with _lock, contextlib.suppress(OSError, KeyError):  # another thread may be changing them
        variables = dict(os.environb)
        for name, value in _hidden.items():
            variables.pop(os.fsencode(name), None)
            if value is not None:
                variables[os.fsencode(name)] = os.fsencode(value)
        if variables != _saved:
            with open(f"{KERNEL_ENVIRONMENT}.new", "w", encoding="ascii") as file:
                json.dump({os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}, file)
            os.replace(file.name, KERNEL_ENVIRONMENT)
            _saved = variables


def read_again(names: Collection[str]) -> None:
    """Have Python forget what it has cached of the time zone and the temporary folder, if they are named."""
    if "TZ" in names:
        time.tzset()
    if any(name in names for name in TEMPORARY_FOLDER):
        tempfile.tempdir = None


def restore(earlier: dict[str, str | None]) -> None:
    """Give variables their earlier values, where None is none, and empty `earlier`."""
    for name, value in earlier.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    read_again(earlier)
    earlier.clear()


def _set_for_cell(env: Mapping[str, str]) -> None:
    if env:
        with _lock:
            _hidden.update({name: os.environ.get(name) for name in env})
            os.environ.update(env)
            read_again(env)


def _put_back() -> None:
    if _hidden:
        with _lock:
            restore(_hidden)
