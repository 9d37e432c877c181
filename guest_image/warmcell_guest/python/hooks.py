"""The agent's line into the kernel process: for a clone's identity, project and doors, and a recipe's hooks.

A thread of its own costs far less than a Jupyter request, and works while a cell is running.
"""

import json
import os
import socket
import threading
from types import CodeType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from jupyter_client.session import Session

from warmcell_guest.python import doors, environment, explain, identity, packages, project_scripts

_hooks: dict[str, list[CodeType]] = {}
_namespace: dict[str, Any] = {}


def install(hooks: dict[str, list[str]], namespace: dict[str, Any]) -> None:
    """They keep the variables that the `ready` hook has made, which the user will not see."""
    _hooks.update(
        {name: [compile(cell, f"<{name}>", "exec") for cell in cells] for name, cells in hooks.items()}
    )
    if any(hooks.values()):
        _namespace.update(namespace)


def serve(line: socket.socket, session: Session) -> None:
    def run() -> None:
        for request in map(json.loads, line.makefile("rb")):
            try:
                result = packages.look(request["packages"]) if "packages" in request else b""
                if request["hook"] == "find_hazards":
                    result = _find_hazards()
                if request.get("identity"):
                    identity.renew(session, **request["identity"])
                if request.get("project"):
                    _enter_project(**request["project"])
                if request.get("variables"):
                    doors.set_variables(request["variables"])
                for code in _hooks.get(request["hook"], []):
                    exec(code, _namespace)
                environment.save()
            except BaseException as error:  # whatever it is, the agent must hear of it
                line.sendall(repr(error).encode()[:1000])
            else:
                line.sendall(b"ok" + result)

    line.set_inheritable(False)
    threading.Thread(target=run, name="Hooks", daemon=True).start()


def _find_hazards() -> bytes:
    from warmcell_guest.python import inspection  # few kernels are saved

    return json.dumps(inspection.hazards(InteractiveShell.instance().user_ns)).encode()


def _enter_project(*, root: str, notebook_folder: str, can_map: bool) -> None:
    os.chdir(notebook_folder)
    explain.project = explain.Project(root, can_map)
    if not can_map:
        project_scripts.enable(root)
