"""Threads for what waits on another machine.

They are not the loop's own. Or else an outage could use those up, just as kernels need them to be suspended.
"""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from warmcell._util import aio

T = TypeVar("T")

for_database = ThreadPoolExecutor(16, "database")
_for_bucket = ThreadPoolExecutor(16, "bucket")


async def send(work: Callable[..., T], *arguments: object) -> T:
    """For work that changes nothing on this host, and so can be left to itself by a cancelled caller."""
    return await asyncio.wrap_future(_for_bucket.submit(functools.partial(work, *arguments)))


async def fetch(work: Callable[..., T], *arguments: object) -> T:
    return await aio.uninterrupted(send(work, *arguments))
