"""Process 1: starts ipykernel, and carries messages between its sockets and the Link.

One poll loop, with no timers, so that an idle guest does no work. What may be slow goes to a Worker.
"""

import contextlib
import json
import os
import signal
import sys
from functools import partial
from typing import Any

import zmq

from warmcell_guest.agent import system
from warmcell_guest.agent.fs.workspace import Workspace
from warmcell_guest.agent.handlers import Handlers
from warmcell_guest.agent.platforms import Platform
from warmcell_guest.agent.worker import Worker, attempt
from warmcell_guest.agent.workload import PORTS, Workload, address
from warmcell_guest.common.output_socket import Reader
from warmcell_guest.shared import wire
from warmcell_guest.shared.wire import Lane, Parts

# Plain integers: arithmetic on pyzmq's enums is slow enough to show under emulation.
_READABLE, _WRITABLE = int(zmq.POLLIN), int(zmq.POLLOUT)


class Agent:
    def __init__(self, platform: Platform) -> None:
        system.mount_temporary_folders()
        workspace = Workspace(platform)
        self._child_events = _watch_children()
        self._workload = Workload(platform.group)  # forks, so it comes before any thread starts
        self._worker = Worker()
        platform.start(self._worker)
        context = zmq.Context()
        self._sockets = {lane: _connect(context, lane) for lane in PORTS}
        self._lanes = {socket: lane for lane, socket in self._sockets.items()}
        self._readers = {reader.fileno(): (lane, reader) for lane, reader in self._workload.readers.items()}
        self._share = workspace.share
        self._port = platform.open_port()
        self._link = wire.Endpoint(host=False)
        self._unwritten = b""
        to_host = partial(self._link.send, Lane.AGENT)
        self._handlers = Handlers(platform, self._workload, workspace, self._worker, self._to_kernel, to_host)

    def run(self) -> None:
        while True:
            ready: list[tuple[Any, int]] = zmq.zmq_poll(self._interests(), -1)
            for source, events in ready:
                if source == self._child_events:
                    attempt(self._reap)
                elif source == self._worker.descriptor:
                    self._worker.run_posted()
                elif source == self._share.descriptor:
                    attempt(self._share.serve)
                elif source in self._readers:
                    attempt(partial(self._take, *self._readers[source]))
                elif source in self._lanes:
                    attempt(partial(self._relay, self._lanes[source], events))
                elif events != _WRITABLE:
                    self._link.receive_data(self._port.read(source))
            while self._link.has_message(Lane.AGENT):
                attempt(partial(self._handlers.receive, self._link.pop(Lane.AGENT)))
            while self._share.outbox:
                self._link.send(Lane.STDIN, self._share.outbox.pop(0))
            self._write()

    def _interests(self) -> list[tuple[Any, int]]:
        """Read a socket only while the Link has room: this is how a slow client slows the cell."""
        interests: list[tuple[Any, int]] = [(self._child_events, _READABLE)]
        interests.append((self._worker.descriptor, _READABLE))
        interests.append((self._share.descriptor, _READABLE * self._link.has_room(Lane.STDIN)))
        interests += [(descriptor, _READABLE) for descriptor in self._port.descriptors()]
        if self._unwritten and self._port.stream:
            interests.append((self._port.stream, _WRITABLE))
        for descriptor, (lane, reader) in self._readers.items():
            if reader.open and self._link.has_room(lane):
                interests.append((descriptor, _READABLE))
        for lane, socket in self._sockets.items():
            events = _READABLE * self._link.has_room(lane) | _WRITABLE * self._link.has_message(lane)
            interests.append((socket, events))
        return interests

    def _relay(self, lane: Lane, events: int) -> None:
        if events & _WRITABLE:
            parts = self._link.pop(lane)
            if lane is not Lane.STDIN or not self._share.take(parts):
                self._to_kernel(lane, parts)
        if events & _READABLE:
            self._to_host(lane, self._sockets[lane].recv_multipart())

    def _take(self, lane: Lane, reader: Reader) -> None:
        while self._link.has_room(lane) and (parts := reader.receive()):
            self._to_host(lane, parts)

    def _to_host(self, lane: Lane, parts: Parts) -> None:
        self._link.send(lane, parts if wire.fits(lane, parts) else _too_large(lane, parts))

    def _to_kernel(self, lane: Lane, parts: Parts) -> None:
        self._sockets[lane].send_multipart(parts, zmq.NOBLOCK)

    def _write(self) -> None:
        while data := self._unwritten or self._link.data_to_send():
            written = self._port.write(data)
            self._unwritten = data[written:]
            if not written:
                return

    def _reap(self) -> None:
        os.read(self._child_events, 4096)
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == self._workload.pid:
                    self._report_exit(os.waitstatus_to_exitcode(child[1]))

    def _report_exit(self, code: int) -> None:
        for lane, reader in self._readers.values():
            self._take(lane, reader)  # its last words
        self._handlers.report_exit(code)


def _watch_children() -> int:
    """A descriptor that becomes readable when a child has ended."""
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return readable


def _connect(context: zmq.Context[zmq.Socket[bytes]], lane: Lane) -> zmq.Socket[bytes]:
    socket = context.socket(zmq.DEALER)
    socket.rcvhwm = 8
    socket.identity = b"agent"  # ipykernel addresses stdin with the shell request's identity
    socket.connect(address(lane))
    return socket


def _too_large(lane: Lane, parts: Parts) -> Parts:
    """An error to send in the place of a message that the host would end the kernel for."""
    start = parts.index(b"<IDS|MSG>") + 2
    header = json.loads(parts[start])
    text = (
        f"a {header['msg_type']} message of {sum(map(len, parts)) // wire.MIB} MiB was dropped: the limit is "
        f"{wire.MAX_MESSAGE[lane] // wire.MIB} MiB. Show less at once, or write the data to a file."
    )
    content = {"status": "error", "ename": "MessageTooLarge", "evalue": text, "traceback": [text]}
    if lane is Lane.IOPUB:
        header["msg_type"] = "error"
    return [
        *parts[:start],
        json.dumps(header).encode(),
        parts[start + 1],
        b"{}",
        json.dumps(content).encode(),
    ]


def _platform(name: str, *arguments: str) -> Platform:
    if name == "gvisor":
        from warmcell_guest.gvisor.platform import Gvisor

        return Gvisor(heap_offset=int(arguments[0]))
    from warmcell_guest.agent.vm import Linux

    return Linux(disks=list(arguments))


def main(*arguments: str) -> None:
    Agent(_platform(*arguments)).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
