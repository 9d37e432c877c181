"""A dataset's files, in the format that a backend reads: an EROFS image for a VM, a folder for gVisor.

It is stored in the format of the backend that was set when it was added. If another backend asks for it,
that one's format is made beside it.
"""

import asyncio
import logging
import os
import weakref
from pathlib import Path

from warmcell._util import aio
from warmcell.bundle import folders
from warmcell.catalog.catalog import Catalog
from warmcell.errors import IntegrityError
from warmcell.image import toolchain
from warmcell.machine import registry
from warmcell.machine.base import DatasetFormat
from warmcell.settings import Settings

log = logging.getLogger(__name__)

IMAGE: DatasetFormat = "image"
TREE: DatasetFormat = "tree"

_converting: weakref.WeakValueDictionary[Path, asyncio.Lock] = weakref.WeakValueDictionary()


def format_for(settings: Settings) -> DatasetFormat:
    return registry.allowed(settings)[0].load().dataset_format


async def finish(folder: Path, settings: Settings) -> None:
    """Turn the tree in a new entry's folder into what is stored."""
    if format_for(settings) == IMAGE:
        await _convert(settings.home, folder / TREE, folder / IMAGE)
        await aio.in_thread(folders.remove_entry, folder / TREE)
    else:
        await aio.in_thread(os.sync)


async def path(catalog: Catalog, home: Path, id: str, name: str, format: DatasetFormat) -> Path:
    wanted, other = (catalog.folder / id / one for one in (format, TREE if format == IMAGE else IMAGE))
    if wanted.exists():
        return wanted
    if not other.exists():
        raise IntegrityError(f"the dataset {name!r} is missing from {wanted.parent}; put that folder back")
    async with _converting.setdefault(wanted, asyncio.Lock()):
        if not wanted.exists():
            log.warning("the dataset %s was added for another backend, so a second copy is being made", name)
            async with catalog.staging() as staging:
                await _convert(home, other, staging / format)
                await aio.in_thread(os.sync)
                try:
                    (staging / format).rename(wanted)
                except OSError:  # unless another process has made it meanwhile
                    if not wanted.exists():
                        raise
    return wanted


async def _convert(home: Path, source: Path, target: Path) -> None:
    if target.name == IMAGE:
        target.touch()
        command = ["/usr/bin/mkfs.erofs", "--quiet", "--all-root", "-b4096", "/target", "/source"]
    else:
        target.mkdir()
        command = ["/usr/bin/fsck.erofs", "--extract=/target", "--preserve-perms", "/source"]
    tools = await toolchain.obtain(home, log.info)
    await toolchain.run(tools, command, writable={"/target": target}, read_only={"/source": source})
    target.chmod(0o444 if target.name == IMAGE else 0o755)
