"""Dialling the agent over vsock, which has to be done again after every snapshot."""

import asyncio
import contextlib
import errno
import fcntl
import os
import secrets
import socket
import struct
import time
from collections.abc import Awaitable, Callable

from warmcell.errors import HostError, LinkError
from warmcell.machine import kvm
from warmcell.machine.jail import Jail
from warmcell_guest.shared.wire import TICKET_SIZE, VSOCK_ADMITTED, VSOCK_PORT

_SET_GUEST_ID = 0x4008AF60

Knock = Callable[[socket.socket], Awaitable[None]]  # connects a socket, up to where the agent answers


async def dial(family: socket.AddressFamily, knock: Knock, jail: Jail, timeout: float) -> socket.socket:
    """Knock until the agent admits us.

    A guest that is booting refuses, and one that has not yet noticed its restore does not answer at all.
    """
    loop, deadline, allowance = asyncio.get_running_loop(), time.monotonic() + timeout, 0.05
    while time.monotonic() < deadline and not jail.ended:
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(socket.socket(family))
            connection.setblocking(False)
            try:
                async with asyncio.timeout(min(allowance, deadline - time.monotonic())):
                    await knock(connection)
                    if await loop.sock_recv(connection, 1) == VSOCK_ADMITTED:
                        stack.pop_all()
                        return connection
            except TimeoutError:
                allowance *= 2
                continue
            except OSError:
                pass
        await asyncio.sleep(0.02)
    raise LinkError(
        "the VM has ended" if jail.ended else f"the guest did not answer on vsock in {timeout:g} s"
    )


class Vhost:
    """A guest's address on the host's vsock. The kernel keeps it for us while the descriptor is open."""

    def __init__(self, owner: contextlib.ExitStack) -> None:
        kvm.check_vhost()
        self.descriptor = os.open(kvm.VHOST_DEVICE, os.O_RDWR)
        owner.callback(os.close, self.descriptor)
        while True:
            self.guest_id = 1024 + secrets.randbelow(1 << 30)
            try:
                fcntl.ioctl(self.descriptor, _SET_GUEST_ID, struct.pack("Q", self.guest_id))
                return
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise HostError(
                        f"cannot take an address from {kvm.VHOST_DEVICE}: {error.strerror}"
                    ) from error

    async def dial(self, tickets: socket.socket, jail: Jail, timeout: float) -> socket.socket:
        """Any process on the host can reach this address. Only we can also write to `tickets`."""

        async def knock(connection: socket.socket) -> None:
            # Not the loop's sock_connect, which would look the address up as a host name.
            connected = asyncio.Event()
            error = connection.connect_ex((self.guest_id, VSOCK_PORT))
            if error == errno.EINPROGRESS:
                asyncio.get_running_loop().add_writer(connection, connected.set)
                try:
                    await connected.wait()
                finally:
                    asyncio.get_running_loop().remove_writer(connection)
                error = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if error:
                raise OSError(error, os.strerror(error))
            ticket = os.urandom(TICKET_SIZE)
            tickets.send(ticket, socket.MSG_DONTWAIT)
            connection.send(ticket)

        return await dial(socket.AF_VSOCK, knock, jail, timeout)
