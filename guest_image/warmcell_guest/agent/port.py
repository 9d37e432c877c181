"""The guest's end of the Link's byte stream: a virtio-serial port, two pipes, or vsock."""

import abc
import contextlib
import hmac
import mmap
import os
import socket
import time
from pathlib import Path

from warmcell_guest.shared.wire import TICKET_SIZE, VSOCK_ADMITTED, VSOCK_PORT

_READ_SIZE = 1 << 18
_MAX_CALLERS = 32
_MOST_WRITTEN, _MAX_VECTOR = 1 << 15, 1024  # to a serial port


class Port(abc.ABC):
    stream: int | None = None  # the descriptor that goes to the host

    @abc.abstractmethod
    def descriptors(self) -> list[int]:
        """Call `read` when one of these is readable."""

    @abc.abstractmethod
    def read(self, descriptor: int) -> bytes:
        """What has come from the host, which may be nothing."""

    def write(self, data: bytes | memoryview) -> int:
        """Write what there is room for, and say how much that was."""
        with contextlib.suppress(OSError):
            return 0 if self.stream is None else os.write(self.stream, data)
        return 0


class PlainPort(Port):
    """A serial port, or two pipes. Only root has it, and it stays connected across snapshots."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self.incoming, self.stream = incoming, outgoing
        for descriptor in (incoming, outgoing):
            os.set_blocking(descriptor, False)

    def descriptors(self) -> list[int]:
        return [self.incoming]

    def read(self, descriptor: int) -> bytes:
        try:
            return os.read(descriptor, _READ_SIZE)
        except BlockingIOError:
            return b""


class SerialPort(PlainPort):
    """Its driver takes little in one call, but Linux makes as many calls as a vector has buffers."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, descriptor)
        self._buffer = memoryview(bytearray(_READ_SIZE))
        self._pages = [self._buffer[at : at + mmap.PAGESIZE] for at in range(0, _READ_SIZE, mmap.PAGESIZE)]

    def read(self, descriptor: int) -> bytes:
        data = super().read(descriptor)
        if len(data) == mmap.PAGESIZE:
            with contextlib.suppress(BlockingIOError):
                return data + self._buffer[: os.readv(descriptor, self._pages)]
        return data

    def write(self, data: bytes | memoryview) -> int:
        pieces = [data[at : at + _MOST_WRITTEN] for at in range(0, len(data), _MOST_WRITTEN)]
        with contextlib.suppress(OSError):
            return os.writev(self.incoming, pieces[:_MAX_VECTOR])
        return 0


class VsockPort(Port):
    """A snapshot cuts the connection but not the listener, so the host dials again.

    With vhost-vsock any process on the host can dial us. Our own then proves itself with a ticket that
    it has also sent through `tickets`, a serial port that only it holds. A ticket is good once.
    """

    def __init__(self, tickets: PlainPort | None) -> None:
        self._tickets = tickets
        self._ticket = b""
        self._callers: dict[int, bytes] = {}  # what each has presented so far
        self._listener = socket.socket(socket.AF_VSOCK, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._listener.bind((socket.VMADDR_CID_ANY, VSOCK_PORT))
        self._listener.listen()

    def descriptors(self) -> list[int]:
        tickets = self._tickets.descriptors() if self._tickets else []
        return [self._listener.fileno(), *tickets, *self._callers, *([self.stream] if self.stream else [])]

    def read(self, descriptor: int) -> bytes:
        if descriptor == self.stream:
            return self._receive(descriptor, _READ_SIZE)
        if descriptor == self._listener.fileno():
            self._accept()
        elif descriptor in self._callers:
            data = self._receive(descriptor, TICKET_SIZE + 1 - len(self._callers[descriptor]))
            if data:
                self._callers[descriptor] += data
        elif self._tickets and descriptor == self._tickets.incoming:
            self._ticket = (self._ticket + self._tickets.read(descriptor))[-TICKET_SIZE:]
        self._admit()
        return b""

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection, (peer, _) = self._listener.accept()
            with connection:
                if peer == socket.VMADDR_CID_HOST:
                    connection.setblocking(False)
                    self._callers[connection.detach()] = b""
        if len(self._callers) > _MAX_CALLERS:
            self._drop(next(iter(self._callers)))

    def _admit(self) -> None:
        for caller, presented in list(self._callers.items()):
            valid = len(presented) == TICKET_SIZE and hmac.compare_digest(presented, self._ticket)
            if valid or not self._tickets:
                if self.stream:
                    self._drop(self.stream)
                del self._callers[caller]
                self.stream, self._ticket = caller, b""
                self.write(VSOCK_ADMITTED)

    def _receive(self, descriptor: int, size: int) -> bytes:
        """Drops a connection that has ended."""
        try:
            data = os.read(descriptor, size)
            if data:
                return data
        except BlockingIOError:
            return b""
        except OSError:
            pass
        self._drop(descriptor)
        return b""

    def _drop(self, descriptor: int) -> None:
        os.close(descriptor)
        self._callers.pop(descriptor, None)
        if descriptor == self.stream:
            self.stream = None


def serial() -> PlainPort:
    while not (ports := list(Path("/dev").glob("vport*"))):
        time.sleep(0.01)  # the device announces its ports some time after its driver has loaded
    return SerialPort(os.open(ports[0], os.O_RDWR | os.O_NONBLOCK))
