"""Between the bridge and a kernel: shares the notebook's folder, and brings back what the kernel writes."""

import asyncio
import contextlib
from collections import deque
from pathlib import Path

from warmcell import outbox, text, waiting
from warmcell.errors import InvalidInput, LimitExceeded, NotFound, WarmcellError
from warmcell.jupyter.folder import Folder, Question, is_too_much
from warmcell.jupyter.upstream import Upstream
from warmcell.kernel.activity import Status
from warmcell.kernel.voice import Voice
from warmcell.message import Message
from warmcell.models import Refresh
from warmcell.settings import Settings, config_path
from warmcell.workspace import Change
from warmcell_guest.media import FILE_REPLY, FILE_REQUEST
from warmcell_guest.wire import MIB, Lane

OUT = "warmcell-out"
WITHHELD = (
    "warmcell does not share a home or root folder with a kernel. "
    'Move the notebook into a folder of its own, or set `workspace` to "read".\n'
)

_QUESTIONS_AT_ONCE = 32
_MAX_NEWS = 100
_MAX_FILES = 200_000
_MAX_NOTICES = 5
_BLOCK = 4096  # the least that a file or a folder takes


def is_readable(settings: Settings, folder: Path) -> bool:
    return settings.workspace != "none" and not (settings.workspace == "auto" and is_too_much(folder))


class Sharing:
    """A cell's reply and its `idle` are held back until its files are on the host."""

    def __init__(self, upstream: Upstream, settings: Settings, root: Path) -> None:
        self._upstream = upstream
        self._folder = Folder(root, never=[settings.home, settings.state_folder, config_path()])
        self._readable = is_readable(settings, root)
        self._outbox = outbox.Outbox(
            root if settings.workspace == "write" else root / OUT, in_place=settings.workspace == "write"
        )
        self._returns = settings.workspace != "none"
        self._cells: set[str] = set()
        self._returned: dict[str, Change] = {}
        self._shadowed: dict[str, outbox.Stamp | None] = {}  # the host's file, when the kernel wrote its own
        self._room = upstream.disk_mib * MIB
        self._ready: deque[Message] = deque()
        self._questions = asyncio.Semaphore(_QUESTIONS_AT_ONCE)
        self._returning = asyncio.Lock()
        self._has_asked = False
        self._voice = Voice({})

    async def send(self, message: Message) -> None:
        if message.type == "shutdown_request":
            await self.flush()
        elif message.type == "execute_request" and self._returns:
            self._cells.add(message.id)
            if self._has_asked:  # otherwise there is nothing for it to have remembered
                with contextlib.suppress(WarmcellError):  # the cell meets the same error, and shows it
                    await self._refresh()
        await self._upstream.send(message)

    async def receive(self) -> Message | None:
        while not self._ready and (message := await self._upstream.receive()):
            if message.type == FILE_REQUEST:
                await self._questions.acquire()
                waiting.spawn(self._answer(message)).add_done_callback(lambda _: self._questions.release())
                continue
            notices = []
            if message.parent_id in self._cells and _ends_a_cell(message):
                self._cells.discard(message.parent_id)
                notices = await self._bring_back()
            elif message.type == "error" and self._returns and not self._readable:
                notices = [WITHHELD] if b"NotFoundError" in message.content else []
            for notice in notices:
                self._ready.append(
                    self._voice.publish("stream", {"name": "stderr", "text": notice}, message.parent)
                )
            self._ready.append(message)
        return self._ready.popleft() if self._ready else None

    async def flush(self) -> None:
        """Bring back what was written between cells, if the kernel is awake."""
        with contextlib.suppress(WarmcellError):
            if self._returns and self._upstream.exit_code is None and await self._upstream.is_awake():
                await self._bring_back()

    async def _answer(self, request: Message) -> None:
        if self._readable:
            self._has_asked = True
            with contextlib.suppress(InvalidInput):
                content, buffers = await asyncio.to_thread(self._folder.answer, request.read(Question))
                reply = Message.new(Lane.STDIN, FILE_REPLY, content, session=self._voice.session)
                reply.buffers = buffers
                await self._upstream.send(reply)

    async def _refresh(self) -> None:
        """Where the user has changed a file that the kernel wrote too, the user's is now the one to see."""

        def look() -> Refresh:
            root = self._folder.root
            newer = [
                name
                for name, was in list(self._shadowed.items())
                if outbox.stamp(root / name) not in (was, None)
            ]
            return Refresh(newer[:_MAX_NEWS], self._folder.touched(_MAX_NEWS))

        if (news := await asyncio.to_thread(look)).superseded:
            await self.flush()
        await self._upstream.refresh(news)
        for name in news.superseded:
            self._shadowed.pop(name, None)

    async def _bring_back(self) -> list[str]:
        """Returns a line for each file that could not come."""
        notices: list[str] = []
        async with self._returning:
            with contextlib.suppress(WarmcellError):
                seen: set[str] = set()
                # A file that is being written all the time is fetched once.
                while len(seen) < _MAX_FILES and (
                    batch := [c for c in await self._upstream.written() if c.path not in seen]
                ):
                    for change in batch:
                        seen.add(change.path)
                        try:
                            await self._save(change)
                        except WarmcellError as error:
                            if not isinstance(error, NotFound):
                                notices.append(
                                    text.one_line(f"warmcell did not save {change.path}: {error}") + "\n"
                                )
                    if len(batch) < 50:  # a full answer is far longer than this
                        break
        return notices[:_MAX_NOTICES] + [f"... nor {len(notices) - _MAX_NOTICES} more\n"] * (
            len(notices) > _MAX_NOTICES
        )

    async def _save(self, change: Change) -> None:
        name, earlier = change.path, self._returned.get(change.path)
        if outbox.is_hidden(name) or change == earlier:
            return
        if self._folder.is_off_limits(self._outbox.folder / name):
            raise InvalidInput("that is warmcell's own folder")
        # A file that was only opened for writing, as SQLite opens one, is still the same as the user's.
        if outbox.stamp(self._folder.root / name) != (change.size, change.modified_ns):
            room = self._room + (earlier.size if earlier else -_BLOCK * (1 + name.count("/")))
            with self._outbox.create(
                name.removeprefix(f"{OUT}/") if self._outbox.folder.name == OUT else name
            ) as file:

                def write(data: bytes) -> None:
                    if file.tell() + len(data) > room:
                        raise LimitExceeded("the files that came back add up to more than `disk_mib`")
                    file.write(data)

                write(b"")
                await self._upstream.fetch(name, write)
                self._returned[name] = Change(name, file.tell(), change.modified_ns)
                self._room = room - file.tell()
        self._shadowed[name] = outbox.stamp(self._folder.root / name)


def _ends_a_cell(message: Message) -> bool:
    return message.type == "execute_reply" or (
        message.type == "status" and message.read(Status).execution_state == "idle"
    )
