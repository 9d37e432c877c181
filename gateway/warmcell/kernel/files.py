"""Files in a kernel's /workspace, through its agent. The disk itself is never mounted on the host.

Data moves a chunk at a time, and works while a cell is running.
"""

import contextlib
import errno
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from typing import Any, Literal

import msgspec

from warmcell import workspace
from warmcell._util import aio
from warmcell._util.units import MIB
from warmcell.errors import GuestError, InvalidInput, LimitExceeded, NotFound, Unavailable, WarmcellError
from warmcell.kernel.kernel import Kernel
from warmcell.models import Refresh
from warmcell.workspace import Change, Entry, Sink
from warmcell_guest.shared.gvisor_abi import HOST_DISK_FULL
from warmcell_guest.shared.wire import FILE_CHUNK

MAX_ENTRIES = 100_000


async def changed(kernel: Kernel, since: Literal["cell", "share"] = "cell") -> list[Change]:
    """The files that were created or changed since the last call with this `since`."""
    async with kernel.awake() as link:
        return await link.ask("changed_files", list[Change], since=since)


async def refresh(kernel: Kernel, news: Refresh) -> None:
    async with kernel.awake() as link:
        await link.call("refresh", **msgspec.structs.asdict(news))


async def entries(kernel: Kernel, path: str) -> list[Entry]:
    found: list[Entry] = []
    with _about(path := workspace.relative(path, root=True)):
        while len(found) <= MAX_ENTRIES:
            async with kernel.awake() as link:
                page = await link.ask(
                    "list_files", list[Entry], path=path, after=found[-1].name if found else ""
                )
            if not page:
                return found
            found += page
    raise LimitExceeded(f"{path!r} has more than {MAX_ENTRIES} entries; list it from a cell")


async def remove(kernel: Kernel, path: str) -> None:
    with _about(path := workspace.relative(path)):
        async with kernel.awake() as link:
            is_durable = await link.ask("remove_file", bool | None, path=path)
    await _make_durable(kernel, is_durable)


async def _make_durable(kernel: Kernel, is_durable: bool | None) -> None:
    """The agent of release e38898d answers before its change is on the disk."""
    if not is_durable:
        async with kernel.awake() as link:
            await link.call("flush")


class _Transfer:
    def __init__(self, kernel: Kernel, path: str) -> None:
        self._kernel = kernel
        self._path = path
        self._handle = secrets.randbits(53)

    async def close(self) -> None:
        async def close() -> None:
            with contextlib.suppress(WarmcellError):
                async with self._kernel.awake() as link:
                    await link.call("close_file", handle=self._handle)

        await aio.uninterrupted(close())

    async def _call(self, name: str, *data: bytes, **arguments: Any) -> None:
        with _about(self._path):
            async with self._kernel.awake() as link:
                await link.call(name, *data, handle=self._handle, **arguments)


class Download(_Transfer):
    """Always `close` it."""

    def __init__(self, kernel: Kernel, path: str) -> None:
        super().__init__(kernel, workspace.relative(path, root=True))
        self._left = 0

    async def open(self) -> int | None:
        """The file's size, or None if it is a folder."""
        with _about(self._path):
            async with self._kernel.awake() as link:
                size: int | None = await link.ask(
                    "open_file", int | None, handle=self._handle, path=self._path
                )
        if (
            not 0 <= (size or 0) <= self._kernel.template.size.disk_mib * MIB
        ):  # a sparse file can be of any size
            raise LimitExceeded(f"{self._path!r} is larger than `disk_mib`")
        self._left = size or 0
        return size

    async def chunks(self) -> AsyncIterator[bytes]:
        """Exactly as many bytes as `open` said."""
        while self._left:
            with _about(self._path):
                async with self._kernel.awake() as link:
                    data = (await link.fetch("read_file", handle=self._handle))[: self._left]
            if not data:
                raise GuestError(f"{self._path!r} was cut short while it was being read")
            self._left -= len(data)
            yield data


class Upload(_Transfer):
    """The file appears at `publish`, whole and on the disk. Always `close` it."""

    def __init__(self, kernel: Kernel, path: str) -> None:
        super().__init__(kernel, workspace.relative(path))
        self._buffer = bytearray()

    async def open(self) -> None:
        self._kernel.process.require_disk()
        await self._call("create_file")

    async def write(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) >= FILE_CHUNK:
            await self._send()

    async def publish(self) -> None:
        await self._send()
        with _about(self._path):
            async with self._kernel.awake() as link:
                is_durable = await link.ask("publish_file", bool | None, handle=self._handle, path=self._path)
        await _make_durable(self._kernel, is_durable)

    async def _send(self) -> None:
        chunk = bytes(self._buffer[:FILE_CHUNK])
        del self._buffer[:FILE_CHUNK]
        await self._call("write_file", chunk)


async def write(kernel: Kernel, path: str, chunks: AsyncIterable[bytes]) -> None:
    upload = Upload(kernel, path)
    try:
        await upload.open()
        async for data in chunks:
            await upload.write(data)
        await upload.publish()
    finally:
        await upload.close()


async def read(kernel: Kernel, path: str, sink: Sink | None) -> int | None:
    """Returns the file's size, or None if it is a folder."""
    download = Download(kernel, path)
    try:
        size = await download.open()
        if sink:
            async for data in download.chunks():
                await aio.resolved(sink(data))
        return size
    finally:
        await download.close()


@contextlib.contextmanager
def _about(path: str) -> Iterator[None]:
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
