"""A notebook's project, as a read-only file system whose every answer comes from a client.

Nothing is copied ahead, so the project's size costs nothing. Questions go out on the stdin channel, as
`input()` does, and so they reach a client behind a gateway too:

    warmcell_file_request   {"id", "op": "stat" | "list" | "read", "path", "offset", "size", "links"}
    warmcell_file_reply     {"id", "errno"}, a buffer, or
                            {"id", "stat": [is_folder, size, modified_ns], "executable", "link"}
    warmcell_files_written  {}, before a suspend, if the client has files to collect

A `link` is its target's path from the project's root. Unless `links` is set, the client follows them itself.

The agent must never wait on this file system, since it is the one that answers for it.
"""

import contextlib
import errno
import json
import os
import select
import stat
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from warmcell_guest.agent import linux
from warmcell_guest.agent.system import USER
from warmcell_guest.shared import fuse
from warmcell_guest.shared.extensions import FILE_REPLY, FILE_REQUEST
from warmcell_guest.shared.fuse import Op
from warmcell_guest.shared.wire import Parts

_DELIMITER = b"<IDS|MSG>"
_FOLDER = stat.S_IFDIR | 0o755


class _Entry(NamedTuple):
    """What a node stands for. Another kind or target at the same path is another node."""

    path: str
    kind: int
    target: bytes = b""


class Share:
    def __init__(self, path: Path, *, remember_for: int) -> None:
        """Its users may remember an answer for that many seconds."""
        self.path = path
        self._valid = remember_for
        self.client = b""  # the route to whoever has the folder
        self.mounted_at = ""  # where a project is, once one is open
        self.outbox: list[Parts] = []
        self.descriptor = linux.mount_fuse(str(path), os.O_NONBLOCK)
        self._entries = [_Entry("", stat.S_IFDIR)] * (fuse.ROOT + 1)  # by node
        self._nodes: dict[_Entry, int] = {}
        self._known_folders = {""}
        self._remembered: deque[tuple[float, int]] = deque()  # until when, and which node
        self._lock = threading.Lock()  # for that
        self._waiting: dict[int, tuple[int, int, str, Parts]] = {}
        self._listings: dict[int, bytes] = {}

    def serve_during(self, action: Callable[[], Any]) -> Any:
        """Do what asks this file system about its root, which needs no client to answer."""
        outcome: list[Any] = []

        def attempt() -> None:
            try:
                outcome.append(action())
            except OSError as error:
                outcome.append(error)

        thread = threading.Thread(target=attempt)
        thread.start()
        while thread.is_alive():
            select.select([self.descriptor], [], [], 0.002)
            self.serve()
        if isinstance(outcome[0], OSError):
            raise outcome[0]
        return outcome[0]

    @contextlib.contextmanager
    def knowing(self, folders: Iterable[str]) -> Iterator[None]:
        """Within the block, the way through these folders needs no client."""
        self._known_folders = {"", *folders}
        try:
            yield
        finally:
            self._known_folders = {""}

    def expire(self) -> None:
        """Have Linux ask again about each node that it remembers. A remount misses those that are open."""
        with self._lock:
            remembered, self._remembered = self._remembered, deque()
        now = time.monotonic()
        for node in {node for until, node in remembered if until > now}:
            with contextlib.suppress(OSError):  # it has forgotten
                os.write(self.descriptor, fuse.expiry_of(node))

    def serve(self) -> None:
        """Take one request from Linux."""
        try:
            request = os.read(self.descriptor, fuse.MAX_WRITE + 4096)
        except (BlockingIOError, FileNotFoundError):  # its process has been interrupted
            return
        _, operation, number, node = fuse.REQUEST.unpack_from(request)
        body, path = request[fuse.REQUEST.size :], self._entries[node].path
        handle, offset, size = fuse.READ.unpack_from(body.ljust(fuse.READ.size))
        match operation:
            case Op.INIT:
                self._answer(number, fuse.INIT)
            case Op.STATFS:
                self._answer(number, fuse.STATFS)
            case Op.GETATTR | Op.LOOKUP:
                if operation == Op.LOOKUP:
                    path = os.path.join(path, body[:-1].decode(errors="replace"))
                if path in self._known_folders:
                    self._answer(number, self._describe(operation, node, path, {"stat": [True, 0, 0]}))
                else:
                    self._ask(number, operation, node, "stat", path)
            case Op.READLINK:
                self._answer(number, self._entries[node].target)
            case Op.READ:
                self._ask(number, operation, node, "read", path, offset=offset, size=size)
            case Op.OPENDIR:
                self._ask(number, operation, node, "list", path)
            case Op.READDIR:
                self._answer(number, fuse.page_of(self._listings[handle], offset, size))
            case Op.RELEASEDIR:
                self._listings.pop(handle, None)
                self._answer(number)
            case Op.ACCESS | Op.FLUSH | Op.RELEASE:
                self._answer(number)
            case Op.INTERRUPT:
                if self._waiting.pop(handle, None):
                    self._answer(handle, error=errno.EINTR)
            case Op.FORGET | Op.BATCH_FORGET:
                pass
            case _:  # which for `open` means that Linux need not ask
                self._answer(number, error=errno.ENOSYS)

    def take(self, parts: Parts) -> bool:
        """Say whether a message on stdin is for us."""
        header, _, _, content, *buffers = parts[parts.index(_DELIMITER) + 2 :]
        if FILE_REPLY.encode() not in header:
            return False
        with contextlib.suppress(Exception):  # it is repeated, or late, or nonsense
            reply = json.loads(content)
            number = reply["id"]
            operation, node, path, _ = self._waiting[number]
            if operation == Op.OPENDIR:
                self._listings[number] = b"".join(buffers)
                self._answer(number, fuse.opened(number))
            elif reply.get("errno"):
                self._answer(number, error=errno.ENOENT if reply["errno"] == errno.ENOENT else errno.EACCES)
            elif operation == Op.READ:
                self._answer(number, b"".join(buffers))
            else:
                self._answer(number, self._describe(operation, node, path, reply))
            del self._waiting[number]
        return True

    def tell(self, kind: str, **content: object) -> Parts:
        header = json.dumps({"msg_id": "share", "msg_type": kind}).encode()
        self.outbox.append([self.client, _DELIMITER, b"", header, b"{}", b"{}", json.dumps(content).encode()])
        return self.outbox[-1]

    def ask_again(self) -> None:
        """For a client whose connection has dropped, with questions or answers on their way."""
        self.outbox += [message for *_, message in list(self._waiting.values())]

    def _ask(self, number: int, operation: int, node: int, op: str, path: str, **more: int) -> None:
        message = self.tell(FILE_REQUEST, id=number, op=op, path=path, links=bool(self.mounted_at), **more)
        self._waiting[number] = (operation, node, path, message)

    def _answer(self, number: int, body: bytes = b"", error: int = 0) -> None:
        with contextlib.suppress(OSError):  # its process has gone
            os.write(self.descriptor, fuse.answer(number, body, error))

    def _describe(self, operation: int, node: int, path: str, reply: dict[str, Any]) -> bytes:
        """The answer to a LOOKUP or a GETATTR."""
        (is_folder, size, modified_ns), target = reply["stat"], b""
        if "link" in reply:
            # Absolute, since in /workspace the way up leads elsewhere.
            target = os.fsencode(Path(self.mounted_at, reply["link"]))
            mode, size = stat.S_IFLNK | 0o777, len(target)
        else:
            mode = _FOLDER if is_folder else stat.S_IFREG | (0o755 if reply.get("executable") else 0o644)
        if operation == Op.LOOKUP:
            node = self._node(_Entry(path, stat.S_IFMT(mode), target))
        if self._valid and not is_folder:
            self._remember(node)
        attributes = fuse.attributes(node, USER, mode, size, modified_ns)
        if operation == Op.LOOKUP:
            return fuse.found(node, attributes, self._valid)
        return fuse.described(attributes, self._valid)

    def _remember(self, node: int) -> None:
        now = time.monotonic()
        with self._lock:
            while self._remembered and self._remembered[0][0] < now:
                self._remembered.popleft()
            self._remembered.append((now + 2 * self._valid, node))  # Linux counts from a little later

    def _node(self, entry: _Entry) -> int:
        if entry not in self._nodes:
            self._nodes[entry] = len(self._entries)
            self._entries.append(entry)
        return self._nodes[entry]
