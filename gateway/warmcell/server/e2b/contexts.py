"""A sandbox's contexts. The default one for Python is its kernel, and each other is a helper beside that.

The guest's list of processes is the only record of them, so they go with it through pauses and forks.
"""

import asyncio
import contextlib
import uuid
from typing import NamedTuple

from warmcell.errors import InvalidInput, NotFound, Unsupported
from warmcell.protocol.processes import ProcessModel
from warmcell.server.e2b import helpers, paths
from warmcell.server.inflight import Transit
from warmcell.service import KernelHandle
from warmcell_guest.shared.helpers import CONTEXT
from warmcell_guest.shared.paths import HOME

PYTHON, BASH = LANGUAGES = "python", "bash"  # and the ids of their default contexts


class Context(NamedTuple):
    language: str
    id: str
    cwd: str = HOME
    helper: ProcessModel | None = None

    def described(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}


KERNEL = Context(PYTHON, PYTHON)


class SandboxContexts:
    def __init__(self, kernel: KernelHandle, transit: Transit, lock: asyncio.Lock) -> None:
        """`lock` is the sandbox's, so that no context is started twice."""
        self._kernel = kernel
        self._transit = transit
        self._lock = lock

    async def all(self) -> list[Context]:
        found = {KERNEL.id: KERNEL}
        for process in await self._kernel.processes():
            with contextlib.suppress(ValueError):
                language, id, cwd = helpers.arguments_of(process, CONTEXT)
                found[id] = Context(language, id, cwd, process)
        return list((found | {KERNEL.id: KERNEL}).values())

    async def create(self, language: str | None, cwd: str | None) -> Context:
        return await self._start(
            Context(checked_language(language), str(uuid.uuid4()), paths.absolute(cwd or ""))
        )

    async def ready(self, id: str) -> Context:
        """One that can take a cell. If its process has ended, it gets another."""
        if id == KERNEL.id:
            return KERNEL
        async with self._lock:
            context = await self._find(id)
            is_running = context.helper and context.helper.exit_code is None
            return context if is_running else await self._start(context)

    async def restart(self, id: str) -> None:
        if id == KERNEL.id:
            await self._kernel.restart()
            return
        async with self._lock:
            await self._start(await self._find(id))

    async def remove(self, id: str) -> None:
        if id == KERNEL.id:
            raise InvalidInput("the default context for Python cannot be removed; restart it instead")
        async with self._lock:
            if helper := (await self._find(id)).helper:
                await self._kernel.remove_process(helper.id)

    async def _find(self, id: str) -> Context:
        for context in [*await self.all(), Context(BASH, BASH)]:
            if context.id == id:
                return context
        raise NotFound(f"there is no context {id[:64]!r}; it was removed, or its sandbox was restarted")

    async def _start(self, context: Context) -> Context:
        """Give a context a new process. Its old one, if it has one, stays until the new one is ready."""
        language, id, cwd, old = context
        new = await helpers.start(self._kernel, self._transit, CONTEXT, language, id, cwd, cwd=cwd)
        if old:
            with contextlib.suppress(NotFound):
                await self._kernel.remove_process(old.id)
        return context._replace(helper=new)


def checked_language(language: str | None) -> str:
    if (name := (language or PYTHON).strip().lower()) not in LANGUAGES:
        raise Unsupported(f"warmcell runs code in python and bash, and not in {name[:32]!r}")
    return name
