"""Copies a running kernel's disk as a crash would leave it. Unlike a snapshot, this cuts no connection."""

import contextlib
from pathlib import Path

from warmcell._util import aio, sparse
from warmcell.bundle import layout
from warmcell.bundle.layout import DISK, Stamp
from warmcell.errors import Unavailable, on_host
from warmcell.kernel.kernel import Kernel
from warmcell.kernel.lifecycle import State


async def flush(kernel: Kernel) -> None:
    """Have the guest write out what it has, if it is running. That does not count as a use."""
    async with kernel.held():
        if kernel.state is State.RUNNING:
            await kernel.process.flush()


async def copy_disk(kernel: Kernel, folder: Path, unless: Stamp | None) -> Stamp | None:
    """Put a copy in `folder`, `unless` the disks still have that stamp, and give the one that they have.

    Only a guest that writes during the copy is stopped, for a second one. None means that it was not running.
    """

    def copy(stamp: Stamp) -> bool:
        (folder / DISK).unlink(missing_ok=True)
        sparse.copy(kernel.folder / DISK, folder / DISK)
        return layout.read_stamp(kernel.folder) == stamp

    with on_host("copy the kernel's files"):
        async with kernel.held():
            if kernel.state is not State.RUNNING:
                return None
            stamp = await aio.in_thread(layout.stamp_disks, kernel.folder)
        with contextlib.suppress(FileNotFoundError):  # a restart or a rollback is replacing a disk
            if stamp == unless or await aio.in_thread(copy, stamp):
                return stamp
        async with kernel.held():
            if kernel.state is not State.RUNNING or not (machine := kernel.process.machine):
                return None
            with machine.frozen():
                for _ in range(3):  # a write that had begun may still land
                    stamp = await aio.in_thread(layout.stamp_disks, kernel.folder)
                    if await aio.in_thread(copy, stamp):
                        return stamp
    raise Unavailable("the kernel's disk kept changing while its VM was stopped")
