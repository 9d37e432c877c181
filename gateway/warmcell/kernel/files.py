"""Files in a kernel's /workspace, through its agent. The disk itself is never mounted on the host."""

from collections.abc import AsyncIterator
from typing import BinaryIO

from warmcell.kernel.kernel import Kernel
from warmcell_guest.wire import FILE_CHUNK


async def changed(kernel: Kernel) -> list[str]:
    """The files that were created or changed since the last call."""
    async with kernel.awake() as link:
        return await link.ask("changed_files", list[str])


async def write(kernel: Kernel, path: str, source: BinaryIO) -> None:
    offset = 0
    while (data := source.read(FILE_CHUNK)) or not offset:
        async with kernel.awake() as link:
            await link.call("write_file", data, path=path, offset=offset)
        if not data:
            return
        offset += len(data)


async def read(kernel: Kernel, path: str) -> AsyncIterator[bytes]:
    """The caller bounds how much it takes: a sparse file can be of any size."""
    offset = 0
    while True:
        async with kernel.awake() as link:
            data = await link.fetch("read_file", path=path, offset=offset)
        if not data:
            return
        offset += len(data)
        yield data
