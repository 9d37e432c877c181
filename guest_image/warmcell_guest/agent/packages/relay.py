"""Carries the requests of the user's pip to the host, which decides on them.

A client of PIP_SOCKET sends one packet, a JSON list of requirements, and gets one back, a PipAnswer.
An empty list stays in the guest: it says that pip itself is about to install, so ~/.local must be kept.
"""

import contextlib
import dataclasses
import json
import os
import socket
from collections.abc import Callable
from functools import partial

from warmcell_guest.agent.worker import Worker
from warmcell_guest.shared import streams
from warmcell_guest.shared.calls import PipAnswer, PipInstall
from warmcell_guest.shared.paths import PIP_SOCKET
from warmcell_guest.shared.streams import Stream, Streams

_MAX_CLIENTS = 8  # the rest wait to be accepted


@dataclasses.dataclass
class _Client:
    connection: socket.socket
    has_asked: bool = False
    is_with_worker: bool = False  # it keeps its place even if it hangs up, which bounds the Worker's queue
    request: bytes | None = None  # for the host
    stream: Stream | None = None
    answer: bytes = b""


class PipRelay:
    """For the agent's loop: `serve` each of `descriptors` that is readable, and `pump` while it is true."""

    def __init__(self, link: Streams, worker: Worker, mount: Callable[[], None]) -> None:
        self._link = link
        self._worker = worker
        self._mount = mount
        self._clients: dict[int, _Client] = {}
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._listener.bind(PIP_SOCKET)
        os.chmod(PIP_SOCKET, 0o666)
        self._listener.listen()

    def __bool__(self) -> bool:
        return bool(self._clients)

    def descriptors(self) -> list[int]:
        clients = [descriptor for descriptor, client in self._clients.items() if not client.is_with_worker]
        return [*clients, self._listener.fileno()] if len(self._clients) < _MAX_CLIENTS else clients

    def serve(self, descriptor: int) -> None:
        if descriptor == self._listener.fileno():
            connection, _ = self._listener.accept()
            connection.setblocking(False)
            self._clients[connection.fileno()] = _Client(connection)
            return
        if not (client := self._clients.get(descriptor)):  # it has been answered since the poll
            return
        if client.has_asked:  # so it has hung up
            self._answer(client, b"")
            return
        client.has_asked = True
        try:
            packages = json.loads(client.connection.recv(streams.MAX_REQUEST))
            request = json.dumps(PipInstall(packages=packages).encode()[0]).encode()
        except (OSError, ValueError, RecursionError):
            request = b""
        if not 0 < len(request) <= streams.MAX_REQUEST:
            self._answer(client, _encoded(False, "The request is too long; install fewer packages at once."))
        elif packages:
            client.request = request
        else:
            client.is_with_worker = True
            self._worker.submit(partial(self._keep, client))

    def pump(self) -> None:
        """Pass on each request and answer. A request that a snapshot has cut short is made again."""
        for client in list(self._clients.values()):
            if stream := client.stream:
                client.answer += stream.read() if stream.readable else b""
                if stream.at_eof:
                    self._answer(client, client.answer)
                elif stream.reset == streams.PAUSED:
                    client.stream, client.answer = None, b""
                elif stream.reset:
                    self._answer(
                        client, _encoded(False, f"pip cannot reach the host: {stream.reset.reason}.")
                    )
            if client.request and not client.stream and self._link.can_open:
                client.stream = self._link.open(client.request)

    def _keep(self, client: _Client) -> None:
        """In the Worker's thread."""
        try:
            self._mount()
            answer = _encoded(True, "")
        except OSError as error:
            answer = _encoded(False, f"What pip installs now will not outlast a restart ({error.strerror}).")
        self._worker.post(partial(self._answer, client, answer))

    def _answer(self, client: _Client, answer: bytes) -> None:
        """Hang up on a client, unless it has gone. Closing its stream calls off the host's work."""
        if self._clients.pop(client.connection.fileno(), None):
            with client.connection, contextlib.suppress(OSError):
                client.connection.send(answer)
            if client.stream:
                client.stream.close()


def _encoded(ok: bool, text: str) -> bytes:
    return json.dumps(PipAnswer(ok=ok, text=text)).encode()
