"""Stands in front of pip. With no network, pip would take a long time to say something unhelpful."""

import functools
import json
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from warmcell_guest.common import pip_client

ADVICE = """This kernel has no network, so pip cannot fetch {}.
To add a package, list it in a recipe, as in python = ["{}"], and on the host run:
    warmcell image build --recipe FILE
Or put its wheel in the kernel's folder, and run: %pip install ./NAME.whl"""

_HARMLESS = {
    "-q",
    "-qq",
    "-qqq",
    "--quiet",
    "-U",
    "--upgrade",
    "--user",
    "--no-cache-dir",
    "--no-deps",
    "--pre",
}


def main() -> int:
    status = _answer(sys.argv[1:])
    if status is not None:
        return status
    from pip._internal.cli.main import main as pip

    if "install" in sys.argv:
        pip_client.keep_user_site()
    status = int(pip())
    if status and sys.argv[1:2] == ["install"]:
        print(ADVICE.format("what is not in the image", "NAME"), file=sys.stderr)
    return status


def install_magic(shell: Any) -> None:
    """`%pip` answers without starting another Python, which takes seconds under emulation."""
    stock = shell.find_line_magic("pip")

    @functools.wraps(stock)
    def pip(line: str) -> None:
        if _answer(shlex.split(line, comments=True)) is None:
            stock(line)

    shell.register_magic_function(pip, "line", "pip")


def _answer(arguments: list[str]) -> int | None:
    """The exit status, or None if this is a job for pip itself."""
    if arguments[:1] != ["install"] or not (wanted := _by_name(arguments[1:])):
        return None
    return pip_client.install(wanted)


def _by_name(arguments: list[str]) -> list[str] | None:
    """What is asked for, unless there is anything in the arguments for pip itself to do."""
    if arguments[-2:-1] in (["-r"], ["--requirement"]) and os.path.isfile(arguments[-1]):
        content = Path(arguments[-1]).read_bytes()
        listed = content.decode(json.detect_encoding(content), "replace")  # by its BOM, as pip reads it
        lines = (line.partition("#")[0].strip() for line in listed.splitlines())
        arguments = [*arguments[:-2], *filter(None, lines)]
    names = [argument for argument in arguments if argument not in _HARMLESS]
    return (
        None
        if any(name.startswith("-") or name.endswith(".whl") or "/" in name or name == "." for name in names)
        else names
    )
