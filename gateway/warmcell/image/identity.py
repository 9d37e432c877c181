"""What makes a clone unique. A template has none of it."""

import os
import time
import uuid
from collections.abc import Mapping

from warmcell.machine.link import Link


async def confer(link: Link, *, session: str, env: Mapping[str, str]) -> None:
    """Give a clone entropy, names, the time and its environment, and have it mount its disk."""
    machine = uuid.uuid4().hex
    names = {"hostname": f"warmcell-{machine[:12]}", "machine_id": machine, "boot_id": str(uuid.uuid4())}
    await link.call("identify", os.urandom(64), now_ns=time.time_ns(), names=names, session=session, env=env)
