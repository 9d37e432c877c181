"""What makes a clone unique. A template has none of it."""

import os
import time
import uuid
from collections.abc import Mapping
from typing import Any

from warmcell.link.link import Link


async def assign(
    link: Link,
    *,
    session: str,
    env: Mapping[str, str],
    used_disk: bool = False,
    share_with: str | None = None,
) -> None:
    """Give a clone entropy, names, the time and its environment."""
    await _identify(
        link,
        os.urandom(64),
        uuid.uuid4(),
        uuid.uuid4(),
        session=session,
        env=env,
        used_disk=used_disk,
        share_with=share_with,
    )


async def renew(link: Link, *, session: str, keep_random_state: bool) -> None:
    """The same for a copy of a kernel that is in use, whose environment and folder stay as they are."""
    await _identify(
        link, os.urandom(64), uuid.uuid4(), uuid.uuid4(), session=session, keep_random_state=keep_random_state
    )


async def dry_run(link: Link) -> None:
    """Take the same steps in a template, with zeros, so that a clone has nothing to load for them."""
    nobody = uuid.UUID(int=0)
    await _identify(link, bytes(64), nobody, nobody, session="template", env={}, hook="rehearsal")


async def _identify(link: Link, entropy: bytes, machine: uuid.UUID, boot: uuid.UUID, **rest: Any) -> None:
    names = {"hostname": f"warmcell-{machine.hex[:12]}", "machine_id": machine.hex, "boot_id": str(boot)}
    await link.call("identify", entropy, now_ns=time.time_ns(), names=names, **rest)
