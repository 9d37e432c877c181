"""The routes, and the server around them."""

import contextlib
import socket
from collections.abc import AsyncIterator

from tornado import httpserver, netutil, web

from warmcell.errors import HostError
from warmcell.server import base, channels, kernels, kernelspecs, sessions
from warmcell.server.gateway import Gateway
from warmcell.settings import Settings
from warmcell_guest.wire import MAX_MESSAGE, MIB, Lane

MAX_BODY = 16 * MIB

_PART = "([^/]+)"
ROUTES: list[tuple[str, type[base.Handler]]] = [
    ("/healthz", base.Health),
    ("/api/kernelspecs", kernelspecs.Kernelspecs),
    (f"/api/kernelspecs/{_PART}", kernelspecs.OneKernelspec),
    (f"/kernelspecs/{_PART}/{_PART}", kernelspecs.Logo),
    ("/api/kernels", kernels.Kernels),
    (f"/api/kernels/{_PART}", kernels.OneKernel),
    (f"/api/kernels/{_PART}/interrupt", kernels.Interrupt),
    (f"/api/kernels/{_PART}/(restart|suspend|resume)", kernels.Transition),
    (f"/api/kernels/{_PART}/execute", kernels.Execute),
    (f"/api/kernels/{_PART}/channels", channels.Channels),
    ("/api/sessions", sessions.Sessions),
    (f"/api/sessions/{_PART}", sessions.OneSession),
]


def listen(settings: Settings) -> list[socket.socket]:
    try:
        return netutil.bind_sockets(settings.port, settings.ip)
    except OSError as error:
        where = f"{settings.ip} port {settings.port}"
        raise HostError(
            f"cannot listen on {where}: {error.strerror}; choose another --ip or --port"
        ) from error


@contextlib.asynccontextmanager
async def serving(settings: Settings, token: str, sockets: list[socket.socket]) -> AsyncIterator[Gateway]:
    gateway = Gateway(settings)
    application = web.Application(
        [(pattern + "/?", handler) for pattern, handler in ROUTES],
        default_handler_class=base.Missing,
        log_function=base.log_request,
        websocket_max_message_size=MAX_MESSAGE[Lane.SHELL] + MIB,
        gateway=gateway,
        token=token,
    )
    server = httpserver.HTTPServer(
        application, max_body_size=MAX_BODY, max_buffer_size=MAX_MESSAGE[Lane.SHELL] + 2 * MIB
    )
    server.add_sockets(sockets)
    try:
        yield gateway
    finally:
        server.stop()
        await gateway.close()
        await server.close_all_connections()
