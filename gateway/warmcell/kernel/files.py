"""A kernel's files, through its agent. The disk itself is never mounted on the host.

Data moves a chunk at a time, and works while a cell is running.
"""

import asyncio
import contextlib
import errno
import re
import secrets
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from posixpath import isabs
from typing import TypeVar

from warmcell import workspace
from warmcell._util import aio
from warmcell._util.units import MIB
from warmcell.errors import GuestError, InvalidInput, LimitExceeded, NotFound, Unavailable, WarmcellError
from warmcell.kernel.kernel import Kernel
from warmcell.models import Refresh
from warmcell.workspace import ByteRange, Change, Download, Entry
from warmcell_guest.shared import calls
from warmcell_guest.shared.gvisor_abi import HOST_DISK_FULL
from warmcell_guest.shared.requests import Call
from warmcell_guest.shared.wire import FILE_CHUNK, Capability

T = TypeVar("T")

MAX_ENTRIES = 100_000

_PIPELINE_DEPTH = 3
_SPELLED_BYTE = re.compile(r"\\x[89a-f][0-9a-f]")  # as the agent reports one that is not UTF-8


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
    path = workspace.normal(path, root=True)
    request, least_full = (calls.ListPath, calls.PAGE_OF_ENTRIES) if isabs(path) else (calls.ListFiles, 1)
    while len(found) <= MAX_ENTRIES:
        page = await _call(kernel, path, request(path=path, after=found[-1].name if found else ""))
        found += [Entry(**info) for info in page]
        if len(page) < least_full:
            return found
    raise LimitExceeded(f"{path!r} has more than {MAX_ENTRIES} entries; list it from a cell")


async def glance(kernel: Kernel, path: str) -> list[Entry] | None:
    """One page of `entries`, if it is running. Asking neither wakes it nor keeps it awake."""
    path = workspace.normal(path, root=True)
    if isabs(path):
        raise InvalidInput(f"{path!r} is not in /workspace")
    with _about(path):
        page = await kernel.call_if_running(calls.ListFiles(path=path, after=""))
    return None if page is None else [Entry(**info) for info in page]


async def stat(kernel: Kernel, path: str, *, follow_links: bool) -> Entry:
    path = workspace.normal(path, root=True)
    return Entry(**await _call(kernel, path, calls.StatPath(path=path, follow_links=follow_links)))


async def make_folder(kernel: Kernel, path: str) -> None:
    path = workspace.normal(path, root=True)
    with _about(path):
        await _change(kernel, calls.MakeFolder(path=path))


async def move(kernel: Kernel, source: str, target: str) -> None:
    source, target = workspace.normal(source), workspace.normal(target)
    with _about(source, target):
        await _change(kernel, calls.MovePath(source=source, target=target))


async def remove(kernel: Kernel, path: str) -> None:
    path = workspace.normal(path)
    with _about(path):
        if isabs(path):
            await _change(kernel, calls.RemovePath(path=path))
        else:
            await _call_durably(kernel, calls.RemoveFile(path=path))


async def write(kernel: Kernel, path: str, chunks: AsyncIterable[bytes]) -> None:
    """Write a file, which appears whole and on the disk, or not at all."""
    path = workspace.normal(path)
    with _about(path):
        if isabs(path):
            async with upload(kernel, chunks, to=path) as handle:
                await _change(kernel, calls.PublishPath(handle=handle))
        else:
            async with upload(kernel, chunks) as handle:
                await _call_durably(kernel, calls.PublishFile(handle=handle, path=path))


@contextlib.asynccontextmanager
async def upload(kernel: Kernel, chunks: AsyncIterable[bytes], *, to: str = "") -> AsyncIterator[int]:
    """The agent's handle for a file that has these bytes and no name. It goes when the block ends.

    One that is meant for an absolute path must say so now, with `to`.
    """
    kernel.process.require_disk()
    async with _file_handle(kernel) as handle:
        await kernel.call(calls.CreatePath(handle=handle, path=to) if to else calls.CreateFile(handle=handle))
        writes = (calls.WriteFile(data=data, handle=handle) async for data in _even(chunks))
        async for _ in _pipeline(kernel, writes):
            pass
        yield handle


@contextlib.asynccontextmanager
async def open_path(
    kernel: Kernel, path: str, span: ByteRange | None = None
) -> AsyncIterator[Download | list[Entry]]:
    """A file or a part of it, to be read within the block; or a folder's entries."""
    path, (offset, length) = workspace.normal(path, root=True), span or ByteRange()
    limits = kernel.template.size
    most_mib = max(limits.disk_mib, limits.memory_mib) if isabs(path) else limits.disk_mib  # /tmp is memory

    async def chunks(left: int) -> AsyncIterator[bytes]:
        while left:  # again, if some reads were short
            with _about(path):
                before = left
                async for data in _pipeline(kernel, _reads(handle, left)):
                    if data := data[:left]:
                        left -= len(data)
                        yield data
            if left == before:
                raise GuestError(f"{path!r} was cut short while it was being read")

    async with _file_handle(kernel) as handle:
        if offset or isabs(path):
            size = await _call(kernel, path, calls.OpenPath(handle=handle, path=path, offset=offset))
        else:  # which every agent has
            size = await _call(kernel, path, calls.OpenFile(handle=handle, path=path))
        if size is None:
            yield await entries(kernel, path)
            return
        start = calls.start_of(offset, size)
        count = size - start if length is None else min(size - start, length)
        if size < 0 or count > most_mib * MIB:  # a sparse file can be of any size
            raise LimitExceeded(f"{path!r} is larger than `disk_mib`")
        yield Download(count, chunks(count), start, size)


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
            yield bytes(memoryview(buffer)[:FILE_CHUNK])
            del buffer[:FILE_CHUNK]
    if buffer:
        yield bytes(buffer)


async def _reads(handle: int, size: int) -> AsyncIterator[calls.ReadFile]:
    for _ in range(0, size, FILE_CHUNK):
        yield calls.ReadFile(handle=handle)


async def _pipeline(kernel: Kernel, requests: AsyncIterable[Call[T]]) -> AsyncIterator[T]:
    """Send each call while the agent works on those before. They arrive, and are answered, in order."""
    under_way: deque[asyncio.Task[T]] = deque()
    try:
        async for request in requests:
            if len(under_way) == _PIPELINE_DEPTH:
                yield await under_way.popleft()
            under_way.append(aio.spawn(kernel.call(request), logged=False))
        while under_way:
            yield await under_way.popleft()
    finally:
        for call in under_way:
            call.cancel()


async def _call(kernel: Kernel, path: str, request: Call[T]) -> T:
    with _about(path):
        return await kernel.call(request)


async def _call_durably(kernel: Kernel, request: Call[None]) -> None:
    async with kernel.awake() as link:
        is_durable = link.supports(Capability.DURABLE_FILES)
        await link.call(request)
    if not is_durable:
        await kernel.call(calls.Flush())


async def _change(kernel: Kernel, request: Call[bool]) -> None:
    if await kernel.call(request):
        await kernel.call(calls.Flush())


@contextlib.contextmanager
def _about(path: str, target: str | None = None) -> Iterator[None]:
    """Turn the agent's refusals into our errors. A move has a `target` too."""
    subject = repr(path) if target is None else f"the move of {path!r} to {target!r}"
    try:
        yield
    except GuestError as error:
        match error.errno:
            case errno.ENOENT if _SPELLED_BYTE.search(path):
                refusal = InvalidInput(f"{subject} has a name that is not UTF-8; rename it in the kernel")
            case errno.ENOENT:
                place = "the kernel" if isabs(path) else "/workspace"
                raise NotFound(f"there is no {path!r} in {place}") from None
            case errno.ENOSPC if str(error) == HOST_DISK_FULL:
                raise Unavailable(
                    f"the host's disk has no room for {subject}; free some space, and try again", "disk"
                ) from None
            case errno.ENOSPC if isabs(target or path):
                raise LimitExceeded(
                    f"{subject} does not fit; remove files, or raise `disk_mib` (for /tmp, `memory_mib`)",
                    "disk_mib",
                ) from None
            case errno.ENOSPC:
                raise LimitExceeded(
                    f"{subject} does not fit in /workspace; remove files, or raise `disk_mib`", "disk_mib"
                ) from None
            case errno.EMFILE:
                raise LimitExceeded(f"{error}; wait for one") from None
            case errno.EXDEV:
                refusal = InvalidInput(f"{subject} goes through a link that leads out of /workspace")
            case errno.EROFS:
                refusal = InvalidInput(f"{subject}: {error}; write in /workspace, /tmp or /home/user")
            case _:
                refusal = InvalidInput(f"{subject}: {error}")
        refusal.errno = error.errno
        raise refusal from None
