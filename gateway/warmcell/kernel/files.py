"""Files in a kernel's /workspace, through its agent. The disk itself is never mounted on the host.

Data moves a chunk at a time, and works while a cell is running.
"""

import asyncio
import contextlib
import errno
import secrets
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from typing import TypeVar

from warmcell import workspace
from warmcell._util import aio
from warmcell._util.units import MIB
from warmcell.errors import GuestError, InvalidInput, LimitExceeded, NotFound, Unavailable, WarmcellError
from warmcell.kernel.kernel import Kernel
from warmcell.models import Refresh
from warmcell.workspace import Change, Download, Entry
from warmcell_guest.shared import calls
from warmcell_guest.shared.gvisor_abi import HOST_DISK_FULL
from warmcell_guest.shared.wire import FILE_CHUNK, Capability

T = TypeVar("T")

MAX_ENTRIES = 100_000

_PIPELINE_DEPTH = 2


async def changed(kernel: Kernel, since: str = "cell") -> list[Change]:
    """The next of the files that were created or changed since the last call with this `since`."""
    return [Change(*change) for change in await kernel.call(calls.ChangedFiles(since=since))]


def not_saved_yet(error: GuestError) -> str:
    """What to tell a user when `changed` has found the host's disk full. Any other error is raised."""
    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
        raise error
    return (
        f"The host's disk cannot take this kernel's files yet ({error}). "
        "They are kept in the kernel, and saved once there is room.\n"
    )


async def refresh(kernel: Kernel, news: Refresh) -> None:
    if news.project:
        folder = workspace.relative(news.project.notebook_folder, root=True)
        project = calls.Project(root=news.project.root, notebook_folder=folder)
        await kernel.call(calls.OpenProject(project=project))
    await kernel.call(calls.Refresh(superseded=news.superseded, touched=news.touched))


async def entries(kernel: Kernel, path: str) -> list[Entry]:
    found: list[Entry] = []
    path = workspace.relative(path, root=True)
    while len(found) <= MAX_ENTRIES:
        page = await _call(kernel, path, calls.ListFiles(path=path, after=found[-1].name if found else ""))
        if not page:
            return found
        found += [Entry(**info) for info in page]
    raise LimitExceeded(f"{path!r} has more than {MAX_ENTRIES} entries; list it from a cell")


async def remove(kernel: Kernel, path: str) -> None:
    path = workspace.relative(path)
    await _call_durably(kernel, path, calls.RemoveFile(path=path))


async def write(kernel: Kernel, path: str, chunks: AsyncIterable[bytes]) -> None:
    """Write a file, which appears whole and on the disk, or not at all."""
    path = workspace.relative(path)
    with _about(path):
        async with upload(kernel, chunks) as handle:
            await _call_durably(kernel, path, calls.PublishFile(handle=handle, path=path))


@contextlib.asynccontextmanager
async def upload(kernel: Kernel, chunks: AsyncIterable[bytes]) -> AsyncIterator[int]:
    """The agent's handle for a file that has these bytes and no name. It goes when the block ends."""
    kernel.process.require_disk()
    async with _file_handle(kernel) as handle:
        await kernel.call(calls.CreateFile(handle=handle))
        await _pipeline(kernel, (calls.WriteFile(data=data, handle=handle) async for data in _even(chunks)))
        yield handle


@contextlib.asynccontextmanager
async def open_path(kernel: Kernel, path: str) -> AsyncIterator[Download | list[Entry]]:
    """A file, to be read within the block; or a folder's entries."""
    path = workspace.relative(path, root=True)

    async def chunks(left: int) -> AsyncIterator[bytes]:
        while left:
            data = (await _call(kernel, path, calls.ReadFile(handle=handle)))[:left]
            if not data:
                raise GuestError(f"{path!r} was cut short while it was being read")
            left -= len(data)
            yield data

    async with _file_handle(kernel) as handle:
        size = await _call(kernel, path, calls.OpenFile(handle=handle, path=path))
        if size is None:
            yield await entries(kernel, path)
        elif 0 <= size <= kernel.template.size.disk_mib * MIB:
            yield Download(size, chunks(size))
        else:  # a sparse file can be of any size
            raise LimitExceeded(f"{path!r} is larger than `disk_mib`")


@contextlib.asynccontextmanager
async def _file_handle(kernel: Kernel) -> AsyncIterator[int]:
    """A number for the agent to know an open file by. The file is closed after the block."""
    handle = secrets.randbits(53)
    try:
        yield handle
    finally:
        with contextlib.suppress(WarmcellError):
            await aio.uninterrupted(kernel.call(calls.CloseFile(handle=handle)))


async def _even(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """The same bytes, FILE_CHUNK at a time."""
    buffer = bytearray()
    async for data in chunks:
        buffer += data
        while len(buffer) >= FILE_CHUNK:
            yield bytes(buffer[:FILE_CHUNK])
            del buffer[:FILE_CHUNK]
    if buffer:
        yield bytes(buffer)


async def _pipeline(kernel: Kernel, requests: AsyncIterable[calls.Call[None]]) -> None:
    """Send each call while the agent works on the one before. They arrive, and are served, in order."""
    under_way: deque[asyncio.Task[None]] = deque()
    try:
        async for request in requests:
            if len(under_way) == _PIPELINE_DEPTH:
                await under_way.popleft()
            under_way.append(aio.spawn(kernel.call(request), logged=False))
        while under_way:
            await under_way.popleft()
    finally:
        for call in under_way:
            call.cancel()


async def _call(kernel: Kernel, path: str, request: calls.Call[T]) -> T:
    with _about(path):
        return await kernel.call(request)


async def _call_durably(kernel: Kernel, path: str, request: calls.Call[None]) -> None:
    with _about(path):
        async with kernel.awake() as link:
            is_durable = link.supports(Capability.DURABLE_FILES)
            await link.call(request)
    if not is_durable:
        await kernel.call(calls.Flush())


@contextlib.contextmanager
def _about(path: str) -> Iterator[None]:
    """Turn the agent's refusals into our errors."""
    try:
        yield
    except GuestError as error:
        match error.errno:
            case errno.ENOENT:
                raise NotFound(f"there is no {path!r} in /workspace") from None
            case errno.EXDEV:
                raise InvalidInput(f"{path!r} goes through a link that leads out of /workspace") from None
            case errno.ENOSPC if str(error) == HOST_DISK_FULL:
                raise Unavailable(
                    f"the host's disk has no room for {path!r}; free some space, and try again", "disk"
                ) from None
            case errno.ENOSPC:
                raise LimitExceeded(
                    f"{path!r} does not fit in /workspace; remove files, or raise `disk_mib`"
                ) from None
            case errno.EMFILE:
                raise LimitExceeded(f"{error}; wait for one") from None
        raise InvalidInput(f"{path!r}: {error}") from None
