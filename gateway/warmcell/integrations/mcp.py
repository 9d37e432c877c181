"""The toolbox as an MCP server."""

import asyncio
import contextlib
import dataclasses
import hmac
import importlib.metadata
import socket
from collections.abc import AsyncIterator, Callable
from typing import Any

import uvicorn
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from warmcell.errors import Unauthorized, WarmcellError
from warmcell.integrations.toolbox import Toolbox
from warmcell.integrations.tools import base64_images
from warmcell.service import service_for
from warmcell.settings import Settings

MakeToolbox = Callable[[str | None], Toolbox]  # from a caller's token


async def serve_stdio(settings: Settings, make: MakeToolbox) -> None:
    async with _server(make, lambda _: settings.token) as server, stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


async def serve_http(settings: Settings, make: MakeToolbox, token: str, sockets: list[socket.socket]) -> None:
    """With a gateway, a caller sends their own token for it. Otherwise all share `token`."""
    async with _server(make, lambda context: _bearer(context.request.headers)) as server:
        app = server.streamable_http_app(host=settings.ip, stateless_http=True)

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                if scope["type"] != "lifespan":
                    await _authenticate(settings, token, _bearer(Headers(scope=scope)))
            except WarmcellError as error:
                challenge = {"WWW-Authenticate": "Bearer"} if isinstance(error, Unauthorized) else {}
                await JSONResponse({"message": str(error)}, error.status, challenge)(scope, receive, send)
            else:
                await app(scope, receive, send)

        config = uvicorn.Config(guarded, log_level="warning", ws="none", timeout_graceful_shutdown=2)
        await uvicorn.Server(config).serve(sockets)


@contextlib.asynccontextmanager
async def _server(make: MakeToolbox, token_of: Callable[[Any], str | None]) -> AsyncIterator[Server[Any]]:
    """Kernels belong to the caller, not to a session: the protocol no longer has those."""
    toolboxes: dict[str | None, Toolbox] = {}

    def toolbox(context: ServerRequestContext[Any]) -> Toolbox:
        token = token_of(context)
        if token not in toolboxes:
            toolboxes[token] = make(token)
        return toolboxes[token]

    async def list_tools(context: ServerRequestContext[Any], _: object) -> types.ListToolsResult:
        definitions = toolbox(context).definitions()
        return types.ListToolsResult(
            tools=[
                types.Tool(name=name, description=about, input_schema=schema)
                for name, about, schema in definitions
            ]
        )

    async def call_tool(
        context: ServerRequestContext[Any], call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        reply = await toolbox(context).call(call.name, call.arguments or {})
        images = [types.ImageContent(data=png, mime_type="image/png") for png in base64_images(reply)]
        return types.CallToolResult(
            content=[types.TextContent(text=reply.text), *images], is_error=reply.is_error
        )

    try:
        version = importlib.metadata.version("warmcell")
        yield Server("warmcell", version=version, on_list_tools=list_tools, on_call_tool=call_tool)
    finally:
        await asyncio.gather(*(one.close() for one in toolboxes.values()))


async def _authenticate(settings: Settings, ours: str, theirs: str) -> None:
    if settings.url and theirs.isascii() and theirs:
        await service_for(dataclasses.replace(settings, token=theirs)).kernels()
    elif settings.url or not hmac.compare_digest(theirs.encode(), ours.encode()):
        raise Unauthorized("the token is missing or wrong; send 'Authorization: Bearer ...'")


def _bearer(headers: Headers) -> str:
    scheme, _, token = headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() in ("bearer", "token") else ""
