"""Exercises a newly booted guest, so that its clones find everything imported, cached and compiled."""

import asyncio
from collections.abc import Mapping
from typing import Any, TypeVar

from warmcell._util import text
from warmcell._util.units import MIB
from warmcell.errors import BuildError
from warmcell.image.recipe import Recipe
from warmcell.link import identity
from warmcell.link.link import Link
from warmcell.protocol.message import Message, decode
from warmcell.storage.artifacts import Progress
from warmcell_guest.shared import calls, extensions
from warmcell_guest.shared.wire import Lane

T = TypeVar("T")

TIMEOUT = 900  # seconds for one cell, which under emulation may import a great deal

_EXERCISES = ("import os; print('warm'); os.system('true')", "[1, {'a': 2.5}]")
_COMPLETIONS = ("os.pa", "zi")  # IPython completes an attribute itself, and a name with Jedi
_TRACEBACK = "def fail(): return 1 / 0\nfail()"
_TRACELESS = "display(__import__('os.path').sep, 1 + 1); print('warm')"
_FORGET = "__import__('warmcell_guest.python.app').python.app.forget_warm_up({!r})"


def inputs(recipe: Recipe) -> object:
    return [
        recipe.preload,
        recipe.hooks,
        recipe.shared_generators,
        _EXERCISES,
        _COMPLETIONS,
        _TRACEBACK,
        _TRACELESS,
        _FORGET,
    ]


async def greet(link: Link) -> dict[str, Any]:
    """Wait for ipykernel to start, and return what it says of itself."""
    async with asyncio.timeout(TIMEOUT):
        await link.receive(Lane.IOPUB)  # it says that it is starting, or welcomes the agent
    info, _ = await _request(link, "kernel_info_request", {})
    # A front end that sees the debugger polls it, and that would keep waking the kernel.
    info["supported_features"] = [name for name in info.get("supported_features", []) if name != "debugger"]
    return info


async def warm(link: Link, recipe: Recipe, progress: Progress) -> None:
    for module in recipe.preload:
        await run(link, f"import {module}", f"importing {module}")
    for cell in recipe.hooks.cells("ready"):
        await run(link, cell, "the `ready` hook")
    for name in await inspect(link, f"secrets(globals(), {recipe.preload})", list[str]):
        progress(f"Warning: {text.one_line(name)} looks like a secret, and will be in every clone; use `env`")
    for cell in _EXERCISES:
        await run(link, cell, "the warm-up")
    await _request(link, "execute_request", _cell(_TRACEBACK))
    for code in _COMPLETIONS:
        await _request(link, "complete_request", {"code": code, "cursor_pos": len(code)})
    await identity.dry_run(link)
    await run(link, _TRACELESS, "the warm-up")
    await run(link, _FORGET.format(recipe.hooks.in_clones), "clearing the warm-up", silent=True)
    await link.call(calls.CpuSeconds())
    await link.call(calls.Flush())
    await link.call(calls.Settle(), TIMEOUT)
    await exercise(link)  # what it writes to, every clone would, and would have to copy
    await link.call(calls.Flush())


async def exercise(link: Link) -> None:
    """Go through a start and a first cell, leaving no trace. Code is slow when a machine first runs it."""
    await identity.dry_run(link)
    await _request(link, "execute_request", {**_cell(_TRACELESS), "store_history": False})
    await link.call(calls.ChangedFiles())


async def run(link: Link, code: str, what: str, *, silent: bool = False) -> tuple[int, str]:
    """Run a cell that must succeed. Returns its execution count and what it printed."""
    reply, printed = await _request(link, "execute_request", {**_cell(code), "silent": silent})
    if reply.get("status") != "ok":
        cause = text.one_line(f"{reply.get('ename')}: {reply.get('evalue')}")
        raise BuildError(f"{what} failed in the guest: {cause}")
    return reply.get("execution_count", 0), printed


async def inspect(link: Link, call: str, shape: type[T]) -> T:
    """Call a function of the guest's `inspection`."""
    _, printed = await run(
        link, f"__import__('warmcell_guest.python.inspection').python.inspection.{call}", "an inspection"
    )
    return decode(printed.encode(), shape, "what an inspection found")


def _cell(code: str) -> dict[str, object]:
    return {"code": code, "silent": False, "allow_stdin": False, "stop_on_error": False}


async def _request(link: Link, kind: str, content: Mapping[str, object]) -> tuple[dict[str, Any], str]:
    request = Message.new(
        Lane.SHELL, kind, content, session="warm-up", metadata={extensions.WANTS_DATA: True}
    )
    link.send(Lane.SHELL, request.to_parts())
    printed = ""
    async with asyncio.timeout(TIMEOUT):
        while True:
            output = Message.from_parts(Lane.IOPUB, await link.receive(Lane.IOPUB))
            if output.parent_id != request.id:
                continue
            if output.type == "stream":
                printed = (printed + str(output.read(dict).get("text")))[-MIB:]
            elif output.type == "status" and output.read(dict).get("execution_state") == "idle":
                break
        reply = Message.from_parts(Lane.SHELL, await link.receive(Lane.SHELL))
    return reply.read(dict), printed
