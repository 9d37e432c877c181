"""The control socket of gVisor's Sentry: one JSON call on each connection, with descriptors attached.

`runsc` itself is the only other client, so only the versions in `backend.TESTED_VERSIONS` are used.
"""

import contextlib
import json
import os
import secrets
import socket
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from warmcell.machine.base import TIMEOUT

_MAX_ANSWER = 1 << 20


class _Answer(msgspec.Struct):
    success: bool
    err: str = ""


class Control:
    """The client of one Sentry's control socket.

    Its methods block, and raise OSError. The socket has no name, so nobody else can reach it.
    """

    def __init__(
        self, private_folder: Path, ours: contextlib.ExitStack, theirs: contextlib.ExitStack
    ) -> None:
        self.listener = theirs.enter_context(socket.socket(socket.AF_UNIX))
        folder = os.open(private_folder, os.O_PATH)
        theirs.callback(os.close, folder)
        path = f"/proc/self/fd/{folder}/control-{secrets.token_hex(4)}"  # short, however deep the folder is
        self.listener.bind(path)
        handle = os.open(path, os.O_PATH)
        ours.callback(os.close, handle)
        os.unlink(path)
        self.listener.listen()
        self._address = f"/proc/self/fd/{handle}"

    def call(self, method: str, argument: object = None, descriptors: Sequence[int] = ()) -> None:
        with self.send(method, argument, descriptors) as connection:
            self.conclude(connection)

    def send(self, method: str, argument: object, descriptors: Sequence[int]) -> socket.socket:
        with contextlib.ExitStack() as unless_sent:
            connection = unless_sent.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(TIMEOUT)
            connection.connect(self._address)
            request = json.dumps({"method": method, "arg": argument}).encode()
            socket.send_fds(connection, [request], descriptors)
            unless_sent.pop_all()
        return connection

    def conclude(self, connection: socket.socket) -> None:
        """An answer has no length and no terminator, so it has ended when it parses."""
        received, deadline = b"", time.monotonic() + TIMEOUT
        while len(received) < _MAX_ANSWER and (left := deadline - time.monotonic()) > 0:
            connection.settimeout(left)
            more = connection.recv(_MAX_ANSWER)
            if not more:
                break
            received += more
            with contextlib.suppress(msgspec.DecodeError):
                answer = msgspec.json.decode(received, type=_Answer)
                if not answer.success:
                    raise OSError(answer.err.partition("\n")[0][:500])
                return
        raise OSError("its control socket gave no answer")
