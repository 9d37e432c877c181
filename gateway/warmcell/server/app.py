"""The routes, and the server around them."""

import asyncio
import contextlib
import dataclasses
import functools
import re
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from typing import TYPE_CHECKING, Any

from tornado import httputil, web

from warmcell._util.units import MIB
from warmcell.server import (
    base,
    catalog,
    cells,
    channels,
    console,
    files,
    kernels,
    kernelspecs,
    openapi,
    packages,
    ports,
    processes,
    sessions,
    status,
)
from warmcell.server.gateway import open_gateway
from warmcell.server.previews import PreviewRequest
from warmcell.server.sockets import Server
from warmcell.settings import Settings
from warmcell_guest.shared.wire import MAX_MESSAGE, Lane

if TYPE_CHECKING:
    from warmcell.cluster.shared import Cluster

HEADER_TIMEOUT = 60  # seconds that a connection may go without sending a request

ROUTES: dict[str, type[base.Handler]] = {
    "/": console.Page,
    "/static/{filename}": console.Static,
    "/healthz": status.Health,
    "/readyz": status.Readiness,
    "/metrics": status.Metrics,
    "/api": status.Version,
    "/api/openapi.json": status.Schema,
    "/api/caller": status.Caller,
    "/api/usage": status.Usage,
    "/api/workers": status.Workers,
    "/api/kernelspecs": kernelspecs.Kernelspecs,
    "/api/kernelspecs/{name}": kernelspecs.OneKernelspec,
    "/kernelspecs/{name}/{filename}": kernelspecs.Logo,
    "/api/kernels": kernels.Kernels,
    "/api/kernels/{id}": kernels.OneKernel,
    "/api/kernels/{id}/interrupt": kernels.Interrupt,
    "/api/kernels/{id}/restart": kernels.Restart,
    "/api/kernels/{id}/shutdown": kernels.Shutdown,
    "/api/kernels/{id}/signal": kernels.Signal,
    "/api/kernels/{id}/suspend": kernels.Suspend,
    "/api/kernels/{id}/resume": kernels.Resume,
    "/api/kernels/{id}/fork": kernels.Fork,
    "/api/kernels/{id}/save": catalog.Save,
    "/api/kernels/{id}/checkpoints": kernels.Checkpoints,
    "/api/kernels/{id}/checkpoints/{name}": kernels.OneCheckpoint,
    "/api/kernels/{id}/checkpoints/{name}/rollback": kernels.Rollback,
    "/api/kernels/{id}/tokens": kernels.KernelTokens,
    "/api/kernels/{id}/execute": cells.Execute,
    "/api/kernels/{id}/commands": cells.Commands,
    "/api/kernels/{id}/packages": packages.Install,
    "/api/kernels/{id}/processes": processes.Processes,
    "/api/kernels/{id}/processes/{process}": processes.OneProcess,
    "/api/kernels/{id}/processes/{process}/output": processes.Output,
    "/api/kernels/{id}/processes/{process}/stdin": processes.Input,
    "/api/kernels/{id}/processes/{process}/wait": processes.Wait,
    "/api/kernels/{id}/processes/{process}/signal": processes.Signal,
    "/api/kernels/{id}/processes/{process}/resize": processes.Resize,
    "/api/kernels/{id}/ports/{port}": ports.Tunnel,
    "/api/kernels/{id}/ports/{port}/previews": ports.Preview,
    "/api/kernels/{id}/files/{path}": files.Files,
    "/api/kernels/{id}/file": files.AnyFile,
    "/api/kernels/{id}/glance": files.Glance,
    "/api/kernels/{id}/stat": files.Stat,
    "/api/kernels/{id}/mkdir": files.MakeFolder,
    "/api/kernels/{id}/move": files.Move,
    "/api/kernels/{id}/share/refresh": files.Refresh,
    "/api/kernels/{id}/share/changes": files.Changes,
    "/api/kernels/{id}/channels": channels.Socket,
    "/api/states": catalog.States,
    "/api/states/{name}": catalog.OneState,
    "/api/datasets": catalog.Datasets,
    "/api/datasets/{name}": catalog.OneDataset,
    "/api/sessions": sessions.Sessions,
    "/api/sessions/{session}": sessions.OneSession,
}


class _Application(web.Application):
    routed: Callable[..., httputil.HTTPMessageDelegate] | None = None  # in a cluster

    def find_handler(self, request: httputil.HTTPServerRequest, **options: Any) -> Any:
        here = functools.partial(self._find_here, request, **options)
        return self.routed(request, here) if self.routed else here()

    def _find_here(self, request: httputil.HTTPServerRequest, **options: Any) -> Any:
        gateway = self.settings["gateway"]
        if label := gateway.links.label_in(request):
            return PreviewRequest(gateway, request, label)
        return super().find_handler(request, **options)


@contextlib.asynccontextmanager
async def serving(
    settings: Settings,
    token: str,
    sockets: list[socket.socket],
    tls: ssl.SSLContext | None,
    more_routes: Mapping[str, type[base.Handler]] = {},
    cluster: "Cluster | None" = None,
) -> AsyncIterator[None]:
    """On leaving, kernels are suspended before connections are closed, which would interrupt their cells."""
    if sockets[0].family != socket.AF_UNIX:
        settings = dataclasses.replace(settings, port=sockets[0].getsockname()[1])  # no door may lead there
    async with (
        contextlib.AsyncExitStack() as last,
        open_gateway(settings, token, cluster) as gateway,
        contextlib.AsyncExitStack() as first,
    ):
        arguments = {"gateway": gateway}
        rules = _rules(settings, {**ROUTES, **more_routes}, arguments)
        if settings.e2b:
            from warmcell.server import e2b

            sandboxes = await first.enter_async_context(e2b.open_sandboxes(gateway))
            rules += _rules(settings, e2b.ROUTES, {**arguments, "sandboxes": sandboxes})
        application = _Application(
            rules,
            default_handler_class=base.Handler,  # VS Code takes a 404 from /tree to mean no password
            default_handler_args=arguments,
            gateway=gateway,
            log_function=base.log_request,
            websocket_max_message_size=MAX_MESSAGE[Lane.SHELL] + MIB,
            openapi=openapi.document(ROUTES, settings.base_path),
        )
        server = Server(
            application,
            idle_connection_timeout=HEADER_TIMEOUT,
            max_body_size=base.MAX_BODY,
            max_buffer_size=MAX_MESSAGE[Lane.SHELL] + 2 * MIB,
        )
        if worker := gateway.worker:
            from warmcell.server.relay import Relays
            from warmcell.server.routing import Routed

            first.push_async_callback((relays := Relays()).close)
            application.routed = functools.partial(Routed, gateway, relays)
            await worker.begin_work()
        accepting = [server.accept_from(listener, tls) for listener in sockets]
        last.push_async_callback(server.close_all_connections)
        try:
            yield
            if worker:  # while it still answers, since other workers pass it requests until they know
                await worker.drain()
        finally:
            for task in accepting:
                task.cancel()
            await asyncio.wait(accepting)
            for listener in sockets:
                listener.close()


def _rules(settings: Settings, routes: Mapping[str, type], arguments: Mapping[str, object]) -> list[Any]:
    return [(_pattern(settings.base_path, path), handler, arguments) for path, handler in routes.items()]


def _pattern(base_path: str, path: str) -> str:
    pattern = re.sub(
        r"{(\w+)}", r"(?P<\1>[^/]+)", path.removesuffix("/{path}").rstrip("/").replace(".", r"\.")
    )
    return re.escape(base_path) + pattern + ("(?:/|$)(?P<path>.*)" if path.endswith("{path}") else "/?")
