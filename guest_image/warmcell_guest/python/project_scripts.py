"""Lets bash run a project's scripts under gVisor, which refuses to execute any file on a FUSE mount.

Just before bash would run one, a trap defines a function of the same name, which gives it to its interpreter.
"""

import os
import shlex
from pathlib import Path

from warmcell_guest.shared.paths import WORKSPACE

_STARTUP_FILE = Path("/tmp/.warmcell-bash-env")
_STARTUP = r"""
_warmcell_stand_in() {
    local name=${BASH_COMMAND%%[[:space:]]*} first interpreter argument
    [[ $name == */* && $name != *[![:alnum:]_./+-]* ]] || return 0
    unset -f -- "$name"
    [[ -f $name && -x $name && $(realpath -- "$name") == @(PLACES)/* ]] || return 0
    IFS= read -rn 256 first <"$name" || :
    [[ $first != ?ELF* ]] || { echo "warmcell: under gVisor, copy $name to /tmp to run it" >&2; return; }
    [[ $first == '#!'* ]] || first='#!/bin/bash'
    read -r interpreter argument <<<"${first:2}"
    eval "$name() { command ${interpreter@Q} ${argument:+${argument@Q}} $name \"\$@\"; }"
}
trap '[[ $BASH_COMMAND != */* ]] || _warmcell_stand_in "$_"' DEBUG
"""


def enable(root: str) -> None:
    _STARTUP_FILE.write_text(_STARTUP.replace("PLACES", f"{shlex.quote(root)}|{WORKSPACE}"))
    os.environ.setdefault("BASH_ENV", str(_STARTUP_FILE))
