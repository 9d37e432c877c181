"""The kernel process's part in its doors: their variables, and telling a cell why one has refused it."""

import contextlib
import os
import sys
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell

from warmcell_guest.shared.paths import LAST_REFUSAL

variables: dict[str, str] = {}  # none, in a kernel that has never had a door

_told = ""
_is_watching = False


def set_variables(env: dict[str, str]) -> None:
    global _is_watching
    if not _is_watching:  # other kernels' cells pay nothing
        _is_watching = True
        events = InteractiveShell.instance().events
        events.register("pre_run_cell", lambda _: take_refusal())
        events.register("post_run_cell", _tell_refusal)
    variables.update(env)
    os.environ.update(env)


def forget() -> None:
    """For a kernel that begins from a saved state, whose doors were another's."""
    for name in variables:
        os.environ.pop(name, None)
    variables.clear()


def take_refusal() -> str | None:
    """The cause of the latest refusal, if there has been one since the last call."""
    global _told
    with contextlib.suppress(OSError):
        if variables and (latest := Path(LAST_REFUSAL).read_text(encoding="utf-8")) != _told:
            _told = latest
            return latest.partition(" ")[2]
    return None


def _tell_refusal(_: object) -> None:
    """For a refusal that has raised nothing, such as curl's."""
    if cause := take_refusal():
        print(f"warmcell: {cause}.", file=sys.stderr)
