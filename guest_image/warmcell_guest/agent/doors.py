"""Carries TCP connections on the guest's loopback over the Link's streams, both ways.

The agent decides nothing: each door is a listener here, and the host judges all that comes through it.
"""

import contextlib
import errno
import json
import os
import socket
import struct
from collections.abc import Callable
from functools import partial

import zmq

from warmcell_guest.agent.dispatch import accepts, serves
from warmcell_guest.agent.workload import Workload
from warmcell_guest.shared import calls
from warmcell_guest.shared.paths import LAST_REFUSAL
from warmcell_guest.shared.streams import Reset, Stream, Streams

_READABLE, _WRITABLE = int(zmq.POLLIN), int(zmq.POLLOUT)
_MAX_CONNECTIONS = 256  # some may outlive their streams, while their clients are slow to read
_NO_LINGER = struct.pack("ii", 1, 0)
_LOOPBACKS = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}


class _Connection:
    """Each method raises OSError if the socket has broken."""

    def __init__(self, connection: socket.socket, stream: Stream) -> None:
        self.socket = connection
        self.stream = stream
        self.is_explained = False  # its reset
        self._unsent = memoryview(b"")
        self._has_sent_eof = self._has_read_eof = False
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @property
    def events(self) -> int:
        can_read = self.stream.room > 0 and not self._has_read_eof
        return _READABLE * can_read | _WRITABLE * bool(self._unsent)

    @property
    def is_over(self) -> bool:
        """All that the host has sent is delivered first."""
        if self._unsent or self.stream.readable:
            return False
        return bool(self.stream.reset) or (self._has_sent_eof and self._has_read_eof)

    def receive(self) -> None:
        if self.events & _READABLE:
            with contextlib.suppress(BlockingIOError):
                if data := self.socket.recv(self.stream.room):
                    self.stream.write(data)
                else:
                    self._has_read_eof = True
                    self.stream.write_eof()

    def send(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._unsent or self.stream.readable:
                self._unsent = self._unsent or memoryview(self.stream.read())
                self._unsent = self._unsent[self.socket.send(self._unsent) :]
            if self.stream.at_eof and not self._has_sent_eof:
                self._has_sent_eof = True
                self.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Unless both sides have ended, each sees a reset, so that neither takes a part for the whole."""
        with self.socket, contextlib.suppress(OSError):
            if not self._has_sent_eof:
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
        self.stream.close()


class Doors:
    """For the agent's loop: while it is true, see to its `interests`, and then `pump`."""

    def __init__(self, link: Streams, workload: Workload) -> None:
        self._link = link
        self._workload = workload
        self._listeners: dict[str, socket.socket] = {}
        self._connections: list[_Connection] = []
        self._dials: dict[socket.socket, Callable[[], None]] = {}  # each with what to do once it is writable
        self._variables: dict[str, str] = {}
        self._refusals = 0

    def __bool__(self) -> bool:
        return bool(self._listeners or self._connections or self._dials)

    def interests(self) -> dict[int, tuple[int, Callable[[], None]]]:
        """By descriptor: the events to wait for, and what to call then."""
        found: dict[int, tuple[int, Callable[[], None]]] = {
            one.socket.fileno(): (one.events, partial(self._move, one, one.receive))
            for one in self._connections
            if one.events
        }
        found |= {dial.fileno(): (_WRITABLE, go_on) for dial, go_on in self._dials.items()}
        if self._can_accept:
            for door, listener in self._listeners.items():
                found[listener.fileno()] = (_READABLE, partial(self._accept, door))
        return found

    def pump(self) -> None:
        for connection in list(self._connections):
            self._move(connection, connection.send)

    def forget_variables(self) -> None:
        """The kernel process has, since they were another kernel's."""
        self._variables = {}

    @serves(calls.Listen, quick=True)
    def listen(self, *, doors: list[str]) -> dict[str, int]:
        for door in doors:
            if door not in self._listeners:
                # On every address, which is all of loopback: the host chooses which one to tell programs of.
                self._listeners[door] = socket.create_server(("", 0), backlog=_MAX_CONNECTIONS)
                self._listeners[door].setblocking(False)
        return {door: self._listeners[door].getsockname()[1] for door in doors}

    @serves(calls.SetVariables)
    def set_variables(self, *, env: dict[str, str]) -> None:
        if changed := dict(env.items() - self._variables.items()):
            self._workload.set_variables(changed)
            self._variables |= changed

    @accepts(calls.ConnectToPort)
    def connect_to_port(self, stream: Stream, *, port: int) -> None:
        self._dial(stream, port, list(_LOOPBACKS))

    @property
    def _can_accept(self) -> bool:
        return self._link.can_open and len(self._connections) < _MAX_CONNECTIONS

    def _accept(self, door: str) -> None:
        if self._can_accept:
            with contextlib.suppress(BlockingIOError, ConnectionError):
                connection, _ = self._listeners[door].accept()
                request = json.dumps(calls.UseDoor(door=door).encode()[0]).encode()
                self._connections.append(_Connection(connection, self._link.open(request)))

    def _dial(self, stream: Stream, port: int, families: list[socket.AddressFamily]) -> None:
        """A server that was told `localhost` may have chosen either loopback, so each is tried."""

        def go_on() -> None:
            del self._dials[dial]
            if dial.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) or stream.reset:
                dial.close()
                self._dial(stream, port, families[1:])
            else:
                stream.write(calls.CONNECTED)
                self._connections.append(_Connection(dial, stream))

        if not families or stream.reset or len(self._connections) >= _MAX_CONNECTIONS:
            number = errno.EMFILE if families else errno.ECONNREFUSED
            stream.close(Reset(number, os.strerror(number)))
            return
        with contextlib.suppress(OSError):  # the guest has no such family
            dial = socket.socket(families[0], socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            if dial.connect_ex((_LOOPBACKS[families[0]], port)) in (0, errno.EINPROGRESS):
                self._dials[dial] = go_on
                return
            dial.close()
        self._dial(stream, port, families[1:])

    def _move(self, connection: _Connection, step: Callable[[], None]) -> None:
        if connection.stream.reset and not connection.is_explained:
            connection.is_explained = True
            self._explain(connection.stream.reset)
        with contextlib.suppress(OSError):
            step()
            if not connection.is_over:
                return
        self._connections.remove(connection)
        connection.close()

    def _explain(self, reset: Reset) -> None:
        """Leave a refusal's cause where the kernel process will find it, before the client hears of it."""
        if reset.errno == errno.ECONNREFUSED:
            self._refusals += 1
            with contextlib.suppress(OSError):
                with open(f"{LAST_REFUSAL}.new", "w", encoding="utf-8") as file:
                    file.write(f"{self._refusals} {reset.reason}")
                os.replace(file.name, LAST_REFUSAL)
