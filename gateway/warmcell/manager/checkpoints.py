"""Named states of a kernel, memory and files, that it can be rolled back to."""

import contextlib
import re
import shutil
import time
import uuid
from collections.abc import AsyncIterator
from pathlib import Path

from warmcell._util import aio
from warmcell.bundle import bases, layout
from warmcell.bundle.records import Checkpoint
from warmcell.errors import (
    HostError,
    IntegrityError,
    InvalidInput,
    LimitExceeded,
    NotFound,
    Unavailable,
    on_host,
)
from warmcell.image import template as templates
from warmcell.manager.managed import ManagedKernel

MAX_CHECKPOINTS = 64

_NAME = re.compile(r"\w[\w .-]{0,63}")


async def create(managed: ManagedKernel, name: str) -> Checkpoint:
    """Save a checkpoint, in the place of any that has the name."""
    if not _NAME.fullmatch(name):
        raise InvalidInput(
            "a checkpoint's name is 1 to 64 letters, digits, spaces, dots, dashes or underscores"
        )
    kernel, checkpoints = managed.kernel, managed.record.checkpoints
    async with _changing(managed) as folder, managed.admission.copying(managed):
        if name not in checkpoints and len(checkpoints) >= MAX_CHECKPOINTS:
            raise LimitExceeded(
                f"a kernel may have {MAX_CHECKPOINTS} checkpoints; delete one first", "checkpoints"
            )
        folder.mkdir()
        # Going back twice must not repeat a nonce, but should repeat a simulation.
        snapshot = await kernel.copy_to(folder, kernel.key, "all but random state")
        await aio.in_thread(layout.sync_files, folder)
        checkpoints[name] = checkpoint = Checkpoint(
            folder.name, time.time(), layout.own_bytes(folder), snapshot
        )
        await managed.save()
    return checkpoint


async def roll_back(managed: ManagedKernel, name: str) -> None:
    """Go back to a checkpoint, which stays. The kernel is left suspended; or if this fails, as it was."""
    async with _changing(managed) as folder, managed.admission.copying(managed):
        checkpoint = find(managed, name)
        source = managed.kernel.folder / checkpoint.folder
        template = managed.kernel.template
        if checkpoint.snapshot.template != template.id:  # it is from before a restart
            with contextlib.suppress(IntegrityError):  # then the check refuses it, with advice
                template = templates.recall(template.home, template.name, checkpoint.snapshot.template)
        await managed.kernel.check_copy(checkpoint.snapshot, source, template)
        folder.mkdir()
        await aio.in_thread(layout.copy_disks, source, folder)
        checkpoint.snapshot.path(folder).hardlink_to(checkpoint.snapshot.path(source))
        if base := checkpoint.snapshot.base:
            await aio.in_thread(bases.link, base.id, source, folder)
        await aio.in_thread(layout.sync_files, folder)
        await managed.kernel.replace_with(checkpoint.snapshot, folder, template)


async def delete(managed: ManagedKernel, name: str) -> None:
    async with _changing(managed):
        find(managed, name)
        del managed.record.checkpoints[name]
        await managed.save()


def find(managed: ManagedKernel, name: str) -> Checkpoint:
    if name not in managed.record.checkpoints:
        names = ", ".join(managed.record.checkpoints) or "none"
        raise NotFound(f"the kernel has no checkpoint {name!r}; it has {names}")
    return managed.record.checkpoints[name]


@contextlib.asynccontextmanager
async def _changing(managed: ManagedKernel) -> AsyncIterator[Path]:
    """One change at a time, with the name of a new folder. Afterwards, one that nothing names is removed."""
    record, folder = managed.record, managed.kernel.folder / uuid.uuid4().hex
    async with managed.checkpointing:
        before = dict(record.checkpoints)
        try:
            with on_host("copy the kernel"):
                yield folder
        except (HostError, Unavailable):
            managed.kernel.require_present()
            if record.checkpoints != before:
                record.checkpoints.clear()
                record.checkpoints.update(before)
                await managed.undo_failed_save()
            raise
        finally:
            named = {checkpoint.folder for checkpoint in record.checkpoints.values()}
            if record.snapshot:
                named.add(record.snapshot.staged_in)
            for unused in {folder.name, *(checkpoint.folder for checkpoint in before.values())} - named:
                await aio.in_thread(shutil.rmtree, folder.with_name(unused), True)
