"""A base snapshot, unpacked once for all of this process's VMs to map copy-on-write.

It is in a sealed file with no name, which reaches no disk and which no VMM can change. It lasts until the
last reference to it has gone.
"""

import asyncio
import contextlib
import fcntl
import itertools
import os
import weakref
from pathlib import Path

from warmcell._util import aio, sparse, this_process
from warmcell._util.units import MIB
from warmcell.bundle.bases import Base
from warmcell.image.template import Template
from warmcell.machine.memory import SEALED_NAME

_SEALS = fcntl.F_SEAL_SEAL | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE


class SharedMemory:
    def __init__(self) -> None:
        self.descriptor = -1
        self.devices = b""  # the state that goes with it
        self.unpacking = asyncio.Lock()

    @property
    def size(self) -> int:
        """What it takes of the host's memory."""
        return os.fstat(self.descriptor).st_blocks * 512

    def unpack(self, base: Base, folder: Path, template: Template) -> None:
        with (
            open(os.memfd_create(SEALED_NAME, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "wb") as file,
            contextlib.closing(base.file(folder, template.id).read()) as contents,
            contextlib.closing(sparse.read(template.artifact / "memory")) as of_template,
        ):
            file.truncate(template.size.memory_mib * MIB)
            sparse.write(file, itertools.chain(of_template, contents.pages))
            fcntl.fcntl(file, fcntl.F_ADD_SEALS, _SEALS)
            self.descriptor, self.devices = os.dup(file.fileno()), contents.devices
        weakref.finalize(self, os.close, self.descriptor)


@this_process.cache
def _unpacked() -> weakref.WeakValueDictionary[Base, SharedMemory]:
    return weakref.WeakValueDictionary()


async def of(base: Base, folder: Path, template: Template) -> SharedMemory:
    """`folder` has the base's file, which is read unless another kernel has the memory already."""
    memory = _unpacked().setdefault(base, SharedMemory())
    async with memory.unpacking:
        if memory.descriptor < 0:
            await template.verify()
            await aio.in_thread(memory.unpack, base, folder, template)
    return memory
