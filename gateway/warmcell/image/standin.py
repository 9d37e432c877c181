"""The only Python that uv is given. It is run as a script, and never runs a package's code.

uv starts an interpreter for two reasons. To its question about the version, this answers as the guest's
Python would. A call of a build backend is passed on, unread, to `uv_install.py`, to be built in a jail.
"""

import contextlib
import io
import json
import os
import re
import sys

CHANNEL = "WARMCELL_BUILD_CHANNEL"  # the variable with the descriptor of a socket to warmcell

_QUERY = re.compile(
    r"import sys; sys\.path = \[.*\] \+ sys\.path; from python\.get_interpreter_info import main; main\(\)"
)


def _describe(executable: str, version: str, query: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(query, {})
    answer = json.loads(printed.getvalue())
    answer.update(sys_executable=executable, sys_base_executable=executable, gil_disabled=False)
    answer["markers"].update(
        python_version=version, python_full_version=f"{version}.0", implementation_version=f"{version}.0"
    )
    print(json.dumps(answer))


def _pass_on(script: str) -> bool:
    channel = int(os.environ[CHANNEL])
    with open(channel, "wb", closefd=False) as requests:
        requests.write(json.dumps([os.getcwd(), script]).encode() + b"\n")
    return os.read(channel, 1) == b"y"


def main(executable: str, version: str, *arguments: str) -> int:
    if arguments[0] == "-I" and _QUERY.fullmatch(arguments[-1]):
        _describe(executable, version, arguments[-1])
        return 0
    return 0 if _pass_on(arguments[-1]) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
