"""Remembers how slow trials came out, such as whether KVM boots, until the host next starts.

`warmcell doctor` and `warmcell image build` try again.
"""

import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path

from warmcell._util import scratch
from warmcell.errors import HostError, MachineError
from warmcell.storage.artifacts import digest


async def once(
    home: Path, subject: object, trial: Callable[[], Awaitable[None]], *, remember_success: bool = True
) -> None:
    """Raise HostError if `trial` fails now, or failed when it was last run for this `subject`."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    path = home / "verdicts" / digest([subject, boot_id])
    try:
        earlier = path.read_text()
        failure = (earlier) and f"{earlier} (found earlier; `warmcell doctor` tries again)"
    except FileNotFoundError:
        try:
            await trial()
            if not remember_success:
                return
            failure = ""
        except (HostError, MachineError) as error:
            failure = str(error)
        scratch.write_whole(home, path, failure.encode())
    if failure:
        raise HostError(failure)


def forget(home: Path) -> None:
    shutil.rmtree(home / "verdicts", ignore_errors=True)
