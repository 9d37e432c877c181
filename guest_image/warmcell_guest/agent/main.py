"""Process 1: starts ipykernel, and carries messages between its sockets and the Link.

One poll loop, which has no timers, so that an idle guest does no work. What may be slow goes to a Worker.
"""

import contextlib
import json
import math
import os
import signal
import sys
import time
from functools import partial
from typing import Any

import zmq

from warmcell_guest.agent import linux, system
from warmcell_guest.agent.dispatch import Dispatcher
from warmcell_guest.agent.doors import Doors
from warmcell_guest.agent.fs.files import FileAccess
from warmcell_guest.agent.fs.handlers import FileHandlers
from warmcell_guest.agent.fs.workspace import Workspace
from warmcell_guest.agent.handlers import GuestHandlers
from warmcell_guest.agent.packages.handlers import PackageHandlers
from warmcell_guest.agent.packages.relay import PipRelay
from warmcell_guest.agent.platforms import Platform
from warmcell_guest.agent.processes.handlers import ProcessHandlers
from warmcell_guest.agent.processes.table import ProcessTable
from warmcell_guest.agent.worker import Worker, attempt
from warmcell_guest.agent.workload import PORTS, Workload, address
from warmcell_guest.common.output_socket import Reader
from warmcell_guest.shared import wire
from warmcell_guest.shared.wire import Lane, Parts

# Plain integers: arithmetic on pyzmq's enums is slow enough to show under emulation.
_READABLE, _WRITABLE = int(zmq.POLLIN), int(zmq.POLLOUT)
_LONGEST_POLL = 86_400  # seconds. Its milliseconds must fit in a C int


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
        self._unwritten = memoryview(b"")
        self._processes = ProcessTable(platform.group)
        files = FileAccess(platform, workspace)
        packages = PackageHandlers(platform, workspace, files, self._workload)
        self._pip = PipRelay(self._link.streams, self._worker, packages.mount)
        self._doors = Doors(self._link.streams, self._workload)
        self._guest = GuestHandlers(
            platform,
            self._workload,
            workspace,
            files,
            self._processes,
            packages,
            self._doors,
            self._worker,
            self._to_kernel,
        )
        file_handlers = FileHandlers(platform, workspace, files, self._workload)
        handlers = [self._guest, file_handlers, packages, ProcessHandlers(self._processes), self._doors]
        self._dispatcher = Dispatcher(handlers, self._worker, partial(self._link.send, Lane.AGENT))

    def run(self) -> None:
        while True:
            self._poll()
            while self._link.has_message(Lane.AGENT):
                attempt(partial(self._dispatcher.receive, self._link.pop(Lane.AGENT)))
            while self._link.streams.incoming:
                self._dispatcher.accept(self._link.streams.incoming.popleft())
            if self._processes:
                attempt(self._processes.pump)
            if self._pip:
                attempt(self._pip.pump)
            if self._doors:
                attempt(self._doors.pump)
            while self._share.outbox:
                self._link.send(Lane.STDIN, self._share.outbox.pop(0))
            self._write()

    def _poll(self) -> None:
        """Wait until something is ready, and see to all that is."""
        interests, timeout_ms = self._interests(), -1
        pipes, blocked = self._processes.interests() if self._processes else ({}, [])
        of_pip = self._pip.descriptors()
        interests += [(descriptor, _READABLE) for descriptor in of_pip]
        of_doors = self._doors.interests() if self._doors else {}
        interests += [(descriptor, events) for descriptor, (events, _) in of_doors.items()]
        if self._processes:
            interests += [(pipe, _READABLE) for pipe in pipes] + [(pipe, _WRITABLE) for pipe in blocked]
            if (wait := self._processes.deadline - time.monotonic()) < math.inf:
                timeout_ms = max(math.ceil(1000 * min(wait, _LONGEST_POLL)), 0)
        ready: list[tuple[Any, int]] = zmq.zmq_poll(interests, timeout_ms)
        for source, events in ready:
            if source in pipes:
                attempt(pipes[source])
            elif source in blocked:
                pass  # `pump` writes to it
            elif source == self._child_events:
                attempt(self._reap)
            elif source == self._worker.descriptor:
                self._worker.run_posted()
            elif source == self._share.descriptor:
                attempt(self._share.serve)
            elif source in of_doors:
                attempt(of_doors[source][1])
            elif source in of_pip:
                attempt(partial(self._pip.serve, source))
            elif source in self._readers:
                attempt(partial(self._take, *self._readers[source]))
            elif source in self._lanes:
                attempt(partial(self._relay, self._lanes[source], events))
            elif events != _WRITABLE:
                self._link.receive_data(self._port.read(source))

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
            if lane is Lane.SHELL:
                self._workload.note_request(parts)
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
        while data := self._unwritten or memoryview(self._link.data_to_send()):
            written = self._port.write(data)
            self._unwritten = data[written:]
            if not written:
                return

    def _reap(self) -> None:
        os.read(self._child_events, 4096)
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                if pid == self._workload.pid:
                    self._report_exit(os.waitstatus_to_exitcode(status))
                else:
                    self._processes.on_exit(pid, os.waitstatus_to_exitcode(status))

    def _report_exit(self, code: int) -> None:
        """Tell the host that ipykernel has ended, once its files are saved. It may kill us on hearing."""
        for lane, reader in self._readers.values():
            self._take(lane, reader)  # its last output
        out_of_memory = code == -signal.SIGKILL and self._workload.group.oom_kills() > 0
        report = {"exit": {"code": code, "out_of_memory": out_of_memory}}
        self._worker.submit(self._guest.kill_and_sync)
        self._worker.submit(partial(self._dispatcher.post, [json.dumps(report).encode()]))


def _watch_children() -> int:
    """A descriptor that becomes readable when a child has ended."""
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return readable


def _connect(context: zmq.Context[zmq.Socket[bytes]], lane: Lane) -> zmq.Socket[bytes]:
    socket = context.socket(zmq.SUB if lane is Lane.IOPUB else zmq.DEALER)
    socket.rcvhwm = 8
    if lane is Lane.IOPUB:
        socket.subscribe(b"")
    else:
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
    linux.reuse_buffers()
    Agent(_platform(*arguments)).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
