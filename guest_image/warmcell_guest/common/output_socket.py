"""A short way from the kernel process to the agent, for its output and its shell replies.

Through ZMQ each such message wakes three more threads, which is most of what a small cell costs under
emulation or gVisor. Here the thread that has the message writes it to a socket. A message is cut into
packets, each of which arrives whole or not at all, so an interrupt can lose one message and spoil no other.
"""

import socket
import threading
from collections.abc import Iterable
from typing import Any

from warmcell_guest.shared import wire
from warmcell_guest.shared.wire import Lane, Parts

LANES = (Lane.IOPUB, Lane.SHELL)

_PACKET = 32 * wire.KIB
_FIRST, _LAST = 1, 2  # a packet's first byte


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def pack(parts: Iterable[Any]) -> bytes:
    """From anything that has a buffer."""
    return wire.pack([part if type(part) is bytes else bytes(memoryview(part)) for part in parts])


class Writer:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._socket.setblocking(True)
        self._lock = threading.RLock()

    def offer(self, message: bytes) -> bool:
        """Send it only if that takes no waiting. Not while another thread is in `send`."""
        try:
            return len(message) <= _PACKET and bool(
                self._socket.send(bytes([_FIRST | _LAST]) + message, socket.MSG_DONTWAIT)
            )
        except BlockingIOError:
            return False

    def send(self, message: bytes) -> None:
        with self._lock:
            for start in range(0, len(message), _PACKET):
                marks = _FIRST * (start == 0) | _LAST * (start + _PACKET >= len(message))
                self._socket.send(bytes([marks]) + message[start : start + _PACKET])

    def send_multipart(self, parts: list[Any], **_: object) -> None:
        """In the place of a ROUTER socket, for which the first part only names the peer."""
        self.send(pack(parts[1:]))


class Reader:
    def __init__(self, connection: socket.socket) -> None:
        self.open = True
        self._socket = connection
        self._socket.setblocking(False)
        self._partial = bytearray()

    def fileno(self) -> int:
        return self._socket.fileno()

    def receive(self) -> Parts | None:
        """The next message, if all of it has come. One that makes no sense is dropped."""
        while self.open:
            try:
                packet = self._socket.recv(_PACKET + 1)
            except BlockingIOError:
                break
            if not packet:
                self.open = False
                break
            if packet[0] & _FIRST:
                self._partial.clear()
            self._partial += packet[1:]
            if packet[0] & _LAST:
                message, self._partial = self._partial, bytearray()
                try:
                    return wire.unpack(message, max_parts=len(message))
                except wire.ProtocolError:
                    continue
        return None
