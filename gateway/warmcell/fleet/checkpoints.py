"""Named states of a kernel, memory and files, that it can be rolled back to."""

import contextlib
import re
import shutil
import time
import uuid
from collections.abc import AsyncIterator
from pathlib import Path

from warmcell import waiting
from warmcell.errors import HostError, InvalidInput, LimitExceeded, NotFound, on_host
from warmcell.fleet.member import Member
from warmcell.fleet.records import Checkpoint
from warmcell.kernel import memento as mementos
from warmcell.machine import sparse

MAX_CHECKPOINTS = 64

_NAME = re.compile(r"\w[\w .-]{0,63}")


async def create(member: Member, name: str) -> Checkpoint:
    """Replaces one of the same name."""
    if not _NAME.fullmatch(name):
        raise InvalidInput(
            "a checkpoint's name is 1 to 64 letters, digits, spaces, dots, dashes or underscores"
        )
    kernel, checkpoints = member.kernel, member.record.checkpoints
    async with _changing(member) as folder, member.room.copying(member):
        if name not in checkpoints and len(checkpoints) >= MAX_CHECKPOINTS:
            raise LimitExceeded(
                f"a kernel may have {MAX_CHECKPOINTS} checkpoints; delete one first", "checkpoints"
            )
        folder.mkdir()
        # Going back twice must not repeat a nonce, but should repeat a simulation.
        memento = await kernel.copy_to(folder, kernel.id, "all but random state")
        await waiting.in_thread(mementos.sync_files, folder)
        checkpoints[name] = checkpoint = Checkpoint(
            folder.name, time.time(), sparse.stored_bytes(folder), memento
        )
        await member.save()
    return checkpoint


async def roll_back(member: Member, name: str) -> None:
    """The checkpoint stays, to be used again. The kernel is left suspended; or if this fails, as it was."""
    async with _changing(member) as folder, member.room.copying(member):
        checkpoint = find(member, name)
        source = member.kernel.folder / checkpoint.folder
        await member.kernel.life.check(checkpoint.memento, source)
        folder.mkdir()
        await waiting.in_thread(mementos.copy_disks, source, folder)
        checkpoint.memento.path(folder).hardlink_to(checkpoint.memento.path(source))
        await waiting.in_thread(mementos.sync_files, folder)
        await member.kernel.replace_with(checkpoint.memento, folder)


async def delete(member: Member, name: str) -> None:
    async with _changing(member):
        find(member, name)
        del member.record.checkpoints[name]
        await member.save()


def find(member: Member, name: str) -> Checkpoint:
    if name not in member.record.checkpoints:
        names = ", ".join(member.record.checkpoints) or "none"
        raise NotFound(f"the kernel has no checkpoint {name!r}; it has {names}")
    return member.record.checkpoints[name]


@contextlib.asynccontextmanager
async def _changing(member: Member) -> AsyncIterator[Path]:
    """One change at a time, with the name of a new folder. Afterwards, one that nothing names is removed."""
    record, folder = member.record, member.kernel.folder / uuid.uuid4().hex
    async with member.checkpointing:
        before = dict(record.checkpoints)
        try:
            with on_host("copy the kernel"):
                yield folder
        except HostError:
            member.kernel.require_present()
            if record.checkpoints != before:
                record.checkpoints.clear()
                record.checkpoints.update(before)
                await member.take_back()
            raise
        finally:
            named = {checkpoint.folder for checkpoint in record.checkpoints.values()}
            if record.memento:
                named.add(record.memento.staged_in)
            for unused in {folder.name, *(checkpoint.folder for checkpoint in before.values())} - named:
                await waiting.in_thread(shutil.rmtree, folder.with_name(unused), True)
