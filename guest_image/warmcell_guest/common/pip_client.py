"""The user's end of `agent.packages.relay`, through which pip asks the host for packages."""

import importlib.metadata
import json
import socket
import sys
from collections.abc import Sequence

from packaging.requirements import InvalidRequirement, Requirement

from warmcell_guest.shared import requirements
from warmcell_guest.shared.paths import PIP_SOCKET
from warmcell_guest.shared.wire import CHUNK


def install(arguments: Sequence[str]) -> int | None:
    """Ask for those that are missing, and return an exit status; or None unless all are by name.

    An interrupt calls the install off.
    """
    try:
        wanted = [one for one in map(Requirement, arguments) if not one.marker or one.marker.evaluate()]
    except InvalidRequirement:
        return None
    for one in wanted:
        one.marker = None
    if not all(requirements.parse(str(one)) for one in wanted):
        return None
    missing = [one for one in wanted if not _is_installed(one)]
    if satisfied := [one for one in wanted if one not in missing]:
        print("Requirement already satisfied:", ", ".join(map(str, satisfied)))
    if missing and not _ask(list(map(str, missing))):
        return 1
    if broken := [str(one) for one in satisfied if not _is_installed(one)]:
        print(f"These conflict with the rest, and no longer hold: {', '.join(broken)}", file=sys.stderr)
    return int(bool(broken))


def keep_user_site() -> None:
    """Call before pip itself installs anything, so that it outlasts a restart."""
    _ask([])


def _ask(packages: list[str]) -> bool:
    """Print the answer, and say whether it is a success."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as agent:
        agent.connect(PIP_SOCKET)
        agent.send(json.dumps(packages).encode())
        answer = json.loads(agent.recv(CHUNK))
    if answer["text"]:
        print(answer["text"], file=sys.stdout if answer["ok"] else sys.stderr)
    return bool(answer["ok"])


def _is_installed(wanted: Requirement, *, with_extras: bool = True) -> bool:
    try:
        found = importlib.metadata.distribution(wanted.name)
    except importlib.metadata.PackageNotFoundError:
        return False
    needs = map(Requirement, found.requires or []) if wanted.extras and with_extras else ()
    return wanted.specifier.contains(found.version, prereleases=True) and all(
        _is_installed(need, with_extras=False)
        for need in needs
        if need.marker and any(need.marker.evaluate({"extra": extra}) for extra in wanted.extras)
    )
