"""A kernel's files, streamed both ways at the pace of the slower side."""

import asyncio

from tornado.iostream import StreamClosedError

from warmcell import models
from warmcell._util import aio
from warmcell._util.units import MIB
from warmcell.errors import WarmcellError
from warmcell.kernel import files
from warmcell.server.base import Handler
from warmcell.server.operations import Access, operation
from warmcell.workspace import Change, Entry

BYTES = "application/octet-stream"
UPLOAD_TIMEOUT = 60.0  # seconds that an upload may send nothing


class Refresh(Handler):
    @operation(
        "Tell a kernel what has changed in the folder that is shared with it",
        Access.KERNEL,
        status=204,
        takes=models.Refresh,
    )
    async def post(self, id: str) -> None:
        await files.refresh(self.managed.kernel, self.body(models.Refresh))
        self.reply()


class Changes(Handler):
    @operation("Take the next of the files that a kernel has written", Access.KERNEL, list[Change])
    async def post(self, id: str) -> None:
        self.reply(await files.changed(self.managed.kernel, "share"))


class Files(Handler):
    body_timeout = None
    _upload: files.Upload | None = None
    _failure: WarmcellError | None = None
    _silence: asyncio.TimerHandle | None = None

    @property
    def max_body(self) -> int:
        return self.managed.kernel.template.size.disk_mib * MIB

    @operation("Read a file, or list a folder", Access.KERNEL, BYTES, list[Entry], action="read file")
    async def get(self, id: str, path: str) -> None:
        download = files.Download(self.managed.kernel, path)
        try:
            if (size := await download.open()) is None:
                self.reply(await files.entries(self.managed.kernel, path))
                return
            # Whatever the guest has named it, a browser must not show it as our page.
            self.set_header("Content-Type", BYTES)
            self.set_header("Content-Disposition", "attachment")
            self.set_header("Content-Length", size)
            await self._send_file(download)
        finally:
            await download.close()

    @operation(
        "Write a file, whole or not at all", Access.KERNEL, status=204, action="write file", takes=BYTES
    )
    async def put(self, id: str, path: str) -> None:
        if self._failure:
            raise self._failure
        if self._upload:
            await self._upload.publish()
            self.reply()

    @operation("Remove a file, or a folder and all in it", Access.KERNEL, status=204, action="remove file")
    async def delete(self, id: str, path: str) -> None:
        await files.remove(self.managed.kernel, path)
        self.reply()

    async def begin(self) -> None:
        if self.request.method == "PUT":
            self._upload = upload = files.Upload(self.managed.kernel, self.path_kwargs["path"])
            await upload.open()
        self._expect_more(True)

    async def take(self, chunk: bytes) -> None:
        """After a failure the rest is read and dropped, since few clients listen while they send."""
        self._expect_more(False)  # time that the guest takes is not the client's
        try:
            if self._upload:
                await self._upload.write(chunk)
        except WarmcellError as error:
            self._failure = error
            self._close_upload()
        self._expect_more(True)

    def depart(self) -> None:
        super().depart()
        self._expect_more(False)
        self._close_upload()

    def _expect_more(self, expecting: bool) -> None:
        if self._silence:
            self._silence.cancel()
        if expecting:
            self._silence = asyncio.get_running_loop().call_later(UPLOAD_TIMEOUT, self._on_silence)

    def _on_silence(self) -> None:
        if not self.has_whole_body:
            self.cut_off()

    async def _send_file(self, download: files.Download) -> None:
        try:
            async for data in download.chunks():
                self.write(data)
                await self.flush()
        except (WarmcellError, StreamClosedError):
            self.cut_off()  # too late for a status; the client finds the body short
            self.depart()
            self.detach()

    def _close_upload(self) -> None:
        if upload := self._upload:
            self._upload = None
            aio.spawn(upload.close())
