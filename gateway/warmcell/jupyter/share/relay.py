"""Between the bridge and a kernel: shares the notebook's folder, and brings back what the kernel writes."""

import asyncio
import contextlib
import logging
from collections import deque
from pathlib import Path

from warmcell._util import aio
from warmcell.errors import InvalidInput, WarmcellError
from warmcell.jupyter.share.folder import Folder, Question, is_too_much
from warmcell.jupyter.share.writeback import Writeback
from warmcell.models import Refresh
from warmcell.protocol.activity import Status
from warmcell.protocol.factory import MessageFactory
from warmcell.protocol.message import Message
from warmcell.service import Channels, KernelHandle
from warmcell.settings import Settings, config_path
from warmcell_guest.shared.extensions import FILE_REPLY, FILE_REQUEST, FILES_WRITTEN
from warmcell_guest.shared.wire import Lane

log = logging.getLogger(__name__)

WITHHELD = (
    "warmcell does not share a home or root folder with a kernel. "
    'Move the notebook into a folder of its own, or set `workspace` to "read".\n'
)

_QUESTIONS_AT_ONCE = 32
_MAX_NEWS = 100


def is_readable(settings: Settings, folder: Path) -> bool:
    return settings.workspace != "none" and not (settings.workspace == "auto" and is_too_much(folder))


class Sharing:
    """Passes messages on, and holds a cell's reply and its `idle` back until its files are on the host."""

    def __init__(
        self, handle: KernelHandle, channels: Channels, settings: Settings, root: Path, disk_bytes: int
    ) -> None:
        self._handle = handle
        self._channels = channels
        self._folder = Folder(root, never=[settings.home, settings.state_folder, config_path()])
        self._writeback = Writeback(handle, self._folder, disk_bytes, in_place=settings.workspace == "write")
        self._reads, self._writes = is_readable(settings, root), settings.workspace != "none"
        self._cells: set[str] = set()
        self._ready: deque[Message] = deque()
        self._questions = asyncio.Semaphore(_QUESTIONS_AT_ONCE)
        self._has_asked = False
        self._collecting: asyncio.Task[None] | None = None
        self._messages = MessageFactory({})

    async def send(self, message: Message) -> None:
        if message.type == "execute_request" and self._writes:
            self._cells.add(message.id)
            if self._has_asked:  # otherwise there is nothing for it to have remembered
                with contextlib.suppress(WarmcellError):  # the cell meets the same error, and shows it
                    await self._refresh()
        elif message.type == "comm_msg":  # a widget's button may save a file
            self._collect_soon()
        await self._channels.send(message)

    async def receive(self) -> Message | None:
        while not self._ready and (message := await self._channels.receive()):
            if message.type == FILE_REQUEST:
                await self._questions.acquire()
                aio.spawn(self._answer(message)).add_done_callback(lambda _: self._questions.release())
            elif message.type == FILES_WRITTEN:
                self._collect_soon()
            else:
                for notice in await self._before(message):
                    self._ready.append(
                        self._messages.publish("stream", {"name": "stderr", "text": notice}, message.parent)
                    )
                self._ready.append(message)
        return self._ready.popleft() if self._ready else None

    async def flush(self) -> None:
        """Bring back what was written between cells. A suspended kernel has already reported its files."""
        if self._collecting:
            await asyncio.wait([self._collecting])
        with contextlib.suppress(WarmcellError):
            if self._writes and (await self._handle.describe()).warmcell.state == "running":
                await self._collect()

    async def _before(self, message: Message) -> list[str]:
        """Do what must come before `message`, and return any notices for its cell."""
        with contextlib.suppress(InvalidInput):
            if message.parent_id in self._cells and _ends_a_cell(message):
                self._cells.discard(message.parent_id)
                return await self._writeback.collect()
        is_puzzling = message.type == "error" and b"NotFoundError" in message.content
        return [WITHHELD] if is_puzzling and self._writes and not self._reads else []

    async def _collect(self, delay: float = 0) -> None:
        await asyncio.sleep(delay)
        for notice in await self._writeback.collect():
            log.warning("%s", notice.strip())

    def _collect_soon(self) -> None:
        if self._writes and (not self._collecting or self._collecting.done()):
            self._collecting = aio.spawn(self._collect(delay=1))

    async def _answer(self, request: Message) -> None:
        if self._reads:
            self._has_asked = True
            with contextlib.suppress(InvalidInput):
                content, buffers = await asyncio.to_thread(self._folder.answer, request.read(Question))
                reply = Message.new(Lane.STDIN, FILE_REPLY, content, session=self._messages.session)
                reply.buffers = buffers
                await self._channels.send(reply)

    async def _refresh(self) -> None:
        """Tell the kernel of the user's changes. Where both have written a file, the user's now wins."""
        news = await asyncio.to_thread(
            lambda: Refresh(self._writeback.superseded()[:_MAX_NEWS], self._folder.touched(_MAX_NEWS))
        )
        if news.superseded:
            await self._collect()
        await self._handle.refresh_share(news)
        self._writeback.forget(news.superseded)


def _ends_a_cell(message: Message) -> bool:
    if message.type == "status":
        return message.read(Status).execution_state == "idle"
    return message.type == "execute_reply"
