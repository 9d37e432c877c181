"""What makes a clone unique. A template has none of it."""

import os
import time
import uuid
from collections.abc import Mapping

from warmcell.link.link import Link
from warmcell_guest.shared.calls import Identify, Names
from warmcell_guest.shared.wire import Capability


async def assign(
    link: Link,
    *,
    session: str,
    env: Mapping[str, str],
    used_disk: bool = False,
    share_with: str | None = None,
    is_from_state: bool = False,
    keep_home: bool = False,
) -> None:
    """Give a clone entropy, names, the time and its environment."""
    request = _new_identity(session)
    request.env, request.used_disk, request.share_with = dict(env), used_disk, share_with
    request.is_from_state, request.keep_home = is_from_state, keep_home
    link.require(Capability.E2B if keep_home else None)
    await link.call(request)


async def renew(link: Link, *, session: str, keep_random_state: bool) -> None:
    """Give a new identity to a copy of a kernel that is in use. Its environment and folder stay."""
    request = _new_identity(session)
    request.keep_random_state = keep_random_state
    await link.call(request)


async def dry_run(link: Link) -> None:
    """Take the same steps in a template, with zeros, so that a clone has nothing to load for them."""
    names = _names(uuid.UUID(int=0), uuid.UUID(int=0))
    await link.call(
        Identify(
            entropy=bytes(64), now_ns=time.time_ns(), names=names, session="template", env={}, hook="dry_run"
        )
    )


def _new_identity(session: str) -> Identify:
    names = _names(uuid.uuid4(), uuid.uuid4())
    return Identify(entropy=os.urandom(64), now_ns=time.time_ns(), names=names, session=session)


def _names(machine: uuid.UUID, boot: uuid.UUID) -> Names:
    return Names(hostname=f"warmcell-{machine.hex[:12]}", machine_id=machine.hex, boot_id=str(boot))
