"""A program that prints the public names of the warmcell beside it, one to a line. Any release can run it."""

import asyncio
import dataclasses
import importlib
import importlib.metadata
import inspect
import os
import re
import sys

import click
import httpx
import mcp

# Each module's `__all__` is public, or else the classes that it defines.
MODULES = (
    "warmcell",
    "warmcell.sdk",
    "warmcell.errors",
    "warmcell.execution",
    "warmcell.integrations.tools",
    "warmcell.integrations.vanna",
)
# The SDK returns these, from modules that are otherwise private.
RETURNED = {
    "warmcell.models": ("KernelModel", "Details", "Usage", "CheckpointModel"),
    "warmcell.workspace": ("Entry",),
}


def python_names():
    from warmcell import AsyncSandbox, Sandbox
    from warmcell.integrations.tools import Tools

    for path in (*MODULES, *RETURNED):
        module = importlib.import_module(path)
        classes = inspect.getmembers(module, inspect.isclass)
        defined = [name for name, value in classes if value.__module__ == path and name[0] != "_"]
        for name in RETURNED.get(path) or getattr(module, "__all__", defined):
            yield from describe(f"{path}.{name}", getattr(module, name))
    with Sandbox() as box, Tools(box) as tools:
        yield from describe("Sandbox().files", type(box.files))
        yield from (f"Tools().{name}" for name in vars(tools) if name[0] != "_")
    yield from describe("AsyncSandbox().files", type(AsyncSandbox().files))


def describe(name, value):
    yield name
    if inspect.isclass(value):
        yield from (f"{name} is a {base.__name__}" for base in value.__mro__ if issubclass(base, Exception))
        if inspect.isfunction(value.__init__):
            yield from parameters(name, value.__init__)
        for member in dir(value):
            if member[0] != "_" or member in ("__enter__", "__aenter__", "__await__"):
                yield from describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isfunction(value) or inspect.ismethod(value):
        yield from parameters(name, value)


def parameters(name, function):
    """Every way in which an argument can be passed, or left out."""
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"{name} takes any keyword"
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            yield f"{name} takes {parameter.name} by name"
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.POSITIONAL_ONLY):
            yield f"{name} takes {parameter.name} at {position}"
        if parameter.default is not parameter.empty:
            yield f"{name} does without {parameter.name}"


def settings():
    from warmcell.settings import Settings

    yield from (f"setting {field.name}" for field in dataclasses.fields(Settings) if field.metadata)


def entry_points():
    for entry in importlib.metadata.distribution("warmcell").entry_points:
        yield f"entry point {entry.group} {entry.name}"
        if isinstance(loaded := entry.load(), click.Command):
            yield from commands(entry.name, loaded)


def commands(name, command):
    yield f"command {name}"
    for option in command.params:
        if isinstance(option, click.Option):
            yield from (f"command {name} {flag}" for flag in (*option.opts, *option.secondary_opts))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for child in command.list_commands(context):
            yield from commands(f"{name} {child}", command.get_command(context, child))


def gateway_names():
    headers = {"Authorization": f"token {os.environ['WARMCELL_TOKEN']}"}
    with httpx.Client(base_url=os.environ["WARMCELL_URL"], headers=headers) as http:
        document = http.get("/api/openapi.json").raise_for_status().json()
        metrics = http.get("/metrics").raise_for_status().text
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield from (
                f"route {method.upper()} {path} answers {status}" for status in operation["responses"]
            )
    for name, schema in document["components"]["schemas"].items():
        yield from (f"schema {name}.{key}" for key in schema.get("properties", ()))
    yield from (f"metric {name}" for name in re.findall(r"^# TYPE (warmcell_\w+ \w+)", metrics, re.MULTILINE))


async def mcp_tools():
    arguments = ["-I", "-m", "warmcell", "mcp"]
    server = mcp.StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
    async with mcp.Client(server) as client:
        tools = (await client.list_tools()).tools
    return [f"tool {tool.name} {key}" for tool in tools for key in ("", *tool.input_schema["properties"])]


if __name__ == "__main__":
    print(
        *python_names(), *settings(), *entry_points(), *gateway_names(), *asyncio.run(mcp_tools()), sep="\n"
    )
