"""The routes, and the server around them."""

import contextlib
import re
import socket
import ssl
from collections.abc import AsyncIterator
from typing import Any

from tornado import httpserver, iostream, web

from warmcell.server import (
    base,
    cells,
    channels,
    console,
    files,
    kernels,
    kernelspecs,
    openapi,
    sessions,
    status,
)
from warmcell.server.gateway import open_gateway
from warmcell.settings import Settings
from warmcell_guest.wire import MAX_MESSAGE, MIB, Lane

MAX_CONNECTIONS = 4096
HEADER_PATIENCE = 60  # seconds that a connection may go without sending a request

ROUTES: dict[str, type[base.Handler]] = {
    "/": console.Page,
    "/static/{filename}": console.Static,
    "/healthz": status.Health,
    "/metrics": status.Metrics,
    "/api/openapi.json": status.Schema,
    "/api/kernelspecs": kernelspecs.Kernelspecs,
    "/api/kernelspecs/{name}": kernelspecs.OneKernelspec,
    "/kernelspecs/{name}/{filename}": kernelspecs.Logo,
    "/api/kernels": kernels.Kernels,
    "/api/kernels/{id}": kernels.OneKernel,
    "/api/kernels/{id}/interrupt": kernels.Interrupt,
    "/api/kernels/{id}/restart": kernels.Restart,
    "/api/kernels/{id}/suspend": kernels.Suspend,
    "/api/kernels/{id}/resume": kernels.Resume,
    "/api/kernels/{id}/fork": kernels.Fork,
    "/api/kernels/{id}/checkpoints": kernels.Checkpoints,
    "/api/kernels/{id}/checkpoints/{name}": kernels.OneCheckpoint,
    "/api/kernels/{id}/checkpoints/{name}/rollback": kernels.Rollback,
    "/api/kernels/{id}/tokens": kernels.KernelTokens,
    "/api/kernels/{id}/execute": cells.Execute,
    "/api/kernels/{id}/files/{path}": files.Files,
    "/api/kernels/{id}/share/refresh": files.Refresh,
    "/api/kernels/{id}/share/changes": files.Changes,
    "/api/kernels/{id}/channels": channels.Channels,
    "/api/sessions": sessions.Sessions,
    "/api/sessions/{session}": sessions.OneSession,
}


@contextlib.asynccontextmanager
async def serving(
    settings: Settings, token: str, sockets: list[socket.socket], tls: ssl.SSLContext | None
) -> AsyncIterator[None]:
    """On leaving, kernels are suspended before connections are closed, which would interrupt their cells."""
    async with contextlib.AsyncExitStack() as last, open_gateway(settings, token) as gateway:
        arguments = {"gateway": gateway}
        application = web.Application(
            [(_pattern(settings.base_path, path), handler, arguments) for path, handler in ROUTES.items()],
            default_handler_class=base.Handler,  # VS Code takes a 404 from /tree to mean no password
            default_handler_args=arguments,
            log_function=base.log_request,
            websocket_max_message_size=MAX_MESSAGE[Lane.SHELL] + MIB,
            openapi=openapi.document(ROUTES, settings.base_path),
        )
        server = _Server(
            application,
            ssl_options=tls,
            idle_connection_timeout=HEADER_PATIENCE,
            max_body_size=base.MAX_BODY,
            max_buffer_size=MAX_MESSAGE[Lane.SHELL] + 2 * MIB,
        )
        server.add_sockets(sockets)
        last.push_async_callback(server.close_all_connections)
        try:
            yield
        finally:
            server.stop()


class _Server(httpserver.HTTPServer):
    def handle_stream(self, stream: iostream.IOStream, address: tuple[Any, ...]) -> None:
        if len(self._connections) < MAX_CONNECTIONS:
            super().handle_stream(stream, address)
        else:
            stream.close()


def _pattern(base_path: str, path: str) -> str:
    pattern = re.sub(
        r"{(\w+)}", r"(?P<\1>[^/]+)", path.removesuffix("/{path}").rstrip("/").replace(".", r"\.")
    )
    return re.escape(base_path) + pattern + ("(?:/|$)(?P<path>.*)" if path.endswith("{path}") else "/?")
