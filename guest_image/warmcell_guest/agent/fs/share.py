"""The folder beside a notebook, as a read-only file system whose every answer comes from a client.

Nothing is copied ahead, so the folder's size costs nothing. Questions go out on the stdin channel, as
`input()` does, and so they reach a client behind a gateway too:

    warmcell_file_request   {"id", "op": "stat" | "list" | "read", "path", "offset", "size"}
    warmcell_file_reply     {"id", "errno"}, {"id", "stat": [is_folder, size, modified_ns]}, or a buffer
    warmcell_files_written  {}, before a suspend, if the client has files to collect

The agent must never wait on this file system, since it is the one that answers for it.
"""

import contextlib
import errno
import json
import os
import select
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from warmcell_guest.agent import linux
from warmcell_guest.agent.system import USER
from warmcell_guest.shared import fuse
from warmcell_guest.shared.extensions import FILE_REPLY, FILE_REQUEST
from warmcell_guest.shared.fuse import Op
from warmcell_guest.shared.wire import Parts

_DELIMITER = b"<IDS|MSG>"


class Share:
    def __init__(self, path: Path, *, remember_for: int) -> None:
        """Its users may remember an answer for that many seconds."""
        self.path = path
        self._valid = remember_for
        self.client = b""  # the route to whoever has the folder
        self.outbox: list[Parts] = []
        self.descriptor = linux.mount_fuse(str(path), os.O_NONBLOCK)
        self._paths = ["", ""]  # by node
        self._nodes: dict[tuple[str, bool], int] = {}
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

    def serve(self) -> None:
        """Take one request from Linux."""
        try:
            request = os.read(self.descriptor, fuse.MAX_WRITE + 4096)
        except (BlockingIOError, FileNotFoundError):  # its process has been interrupted
            return
        _, operation, number, node = fuse.REQUEST.unpack_from(request)
        body, path = request[fuse.REQUEST.size :], self._paths[node]
        handle, offset, size = fuse.READ.unpack_from(body.ljust(fuse.READ.size))
        match operation:
            case Op.INIT:
                self._answer(number, fuse.INIT)
            case Op.STATFS:
                self._answer(number, fuse.STATFS)
            case Op.GETATTR if node == fuse.ROOT:
                self._answer(number, fuse.described(fuse.attributes(node, USER, True, 0, 0), self._valid))
            case Op.GETATTR:
                self._ask(number, operation, node, "stat", path)
            case Op.LOOKUP:
                self._ask(
                    number, operation, node, "stat", os.path.join(path, body[:-1].decode(errors="replace"))
                )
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
            elif operation == Op.GETATTR:
                self._answer(number, fuse.described(fuse.attributes(node, USER, *reply["stat"]), self._valid))
            else:
                node = self._node(path, bool(reply["stat"][0]))
                self._answer(
                    number, fuse.found(node, fuse.attributes(node, USER, *reply["stat"]), self._valid)
                )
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
        message = self.tell(FILE_REQUEST, id=number, op=op, path=path, **more)
        self._waiting[number] = (operation, node, path, message)

    def _answer(self, number: int, body: bytes = b"", error: int = 0) -> None:
        with contextlib.suppress(OSError):  # its process has gone
            os.write(self.descriptor, fuse.answer(number, body, error))

    def _node(self, path: str, is_folder: bool) -> int:
        if (path, is_folder) not in self._nodes:
            self._nodes[path, is_folder] = len(self._paths)
            self._paths.append(path)
        return self._nodes[path, is_folder]
