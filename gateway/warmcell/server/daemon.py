"""The daemon that holds a `home`'s named kernels. `service/http/daemon.py` starts it, and says why."""

import asyncio
import contextlib
import dataclasses
import fcntl
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from warmcell._util import scratch
from warmcell.errors import InvalidInput
from warmcell.models import KernelModel
from warmcell.server import app, process
from warmcell.server.kernels import Creator
from warmcell.server.operations import Access, operation
from warmcell.service import daemon_protocol as protocol
from warmcell.settings import Settings


class Named(Creator):
    @operation(
        "Find or create a kernel, with the caller's settings",
        Access.ADMIN,
        KernelModel,
        status=201,
        action="create",
        takes=protocol.NewNamedKernel,
    )
    async def post(self) -> None:
        request = self.body(protocol.NewNamedKernel)
        settings, wanted, ours = Settings.from_export(request.settings), request.wanted, self.gateway.settings
        if (wanted.datasets or wanted.start_from) and settings.catalog_folder != ours.catalog_folder:
            raise InvalidInput(
                f"a named kernel with no gateway has the states and datasets in {ours.catalog_folder}; "
                "leave `state_dir` unset, and add them there"
            )
        await self.create(self.gateway.service_for(self.caller, settings), wanted)


def detach() -> None:
    """Leave the first caller's session and process tree, so that its signals do not end others' kernels."""
    os.setsid()
    if os.fork():
        os._exit(0)


async def serve(first_callers: Settings) -> None:
    folder = first_callers.named_folder
    # Each kernel has its own caller's policy, so the host's must bound none.
    settings = dataclasses.replace(
        first_callers, idle_suspend=0, suspended_ttl=0, max_lifetime=0, pip_allow=()
    )
    settings = dataclasses.replace(settings, state_dir=folder / protocol.STATE, base_path="", pool=0)

    process.tune()
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stopping.set)
    _when_unused(folder / protocol.USERS, lambda: loop.call_soon_threadsafe(stopping.set))
    with scratch.locked(folder / protocol.LOG):  # the daemon before us may still be suspending its kernels
        listener = _listen(folder)
        async with app.serving(settings, protocol.TOKEN, [listener], None, {"/api/named": Named}):
            os.write(sys.stdout.fileno(), protocol.READY)
            os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
            await stopping.wait()


def _listen(folder: Path) -> socket.socket:
    (folder / protocol.SOCKET).unlink(missing_ok=True)
    listener = socket.create_server(protocol.socket_in(folder), family=socket.AF_UNIX, backlog=4096)
    listener.setblocking(False)
    return listener


def _when_unused(users: Path, action: Callable[[], object]) -> None:
    """The lock is kept until we exit, so a new user waits for that and then starts another daemon."""

    descriptor = os.open(users, os.O_RDONLY | os.O_CREAT, 0o600)

    def wait() -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            action()

    threading.Thread(target=wait, daemon=True).start()
