"""The kernels and sessions that a gateway holds."""

import asyncio
import contextlib
import dataclasses
import logging
import time
import uuid
from collections.abc import Mapping
from typing import Any

from warmcell import waiting
from warmcell.errors import LimitExceeded, NotFound, WarmcellError
from warmcell.image import images
from warmcell.image.prepare import prepare
from warmcell.jupyter import kernelspec
from warmcell.kernel.kernel import Kernel
from warmcell.kernel.lifecycle import State
from warmcell.message import timestamp
from warmcell.server.connections import Connections
from warmcell.settings import Settings

log = logging.getLogger(__name__)

MAX_CRASHES = 5  # in a row, each within STABLE_AFTER seconds of a start, before a kernel is left dead
STABLE_AFTER = 10.0
MAX_SESSIONS = 10_000


@dataclasses.dataclass
class Hosted:
    kernel: Kernel
    name: str  # its kernelspec's
    connections: Connections

    def model(self) -> dict[str, Any]:
        kernel = self.kernel
        return {
            "id": kernel.id,
            "name": self.name,
            "last_activity": timestamp(kernel.life.activity.last_seen),
            "execution_state": kernel.execution_state,
            "connections": self.connections.count,
            "warmcell": {
                "state": kernel.state.value,
                **kernel.template.backend.describe(),
                "image": kernel.template.name,
                "owner": "admin",
                "suspended_bytes": kernel.life.suspended_bytes,
            },
        }


@dataclasses.dataclass
class Session:
    path: str
    name: str
    type: str
    hosted: Hosted
    id: str = dataclasses.field(default_factory=lambda: str(uuid.uuid4()))

    def model(self) -> dict[str, Any]:
        model = {"id": self.id, "path": self.path, "name": self.name, "type": self.type}
        notebook = {"notebook": {"path": self.path, "name": self.name}} if self.type == "notebook" else {}
        return {**model, **notebook, "kernel": self.hosted.model()}


class Gateway:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.kernels: dict[str, Hosted] = {}
        self.sessions: dict[str, Session] = {}
        self._starting = 0
        self._opening: dict[str, asyncio.Task[Session]] = {}

    @property
    def default_kernelspec(self) -> str:
        return kernelspec.name_for(self.settings.image)

    def kernelspecs(self) -> dict[str, str]:
        """The image behind each kernelspec. The host's own kernelspecs are never looked at."""
        return {kernelspec.name_for(image): image for image in images.names(self.settings.home)}

    def image_for(self, name: str) -> str:
        if name not in (known := self.kernelspecs()):
            raise NotFound(f"there is no kernelspec {name!r}; this gateway has {', '.join(known)}")
        return known[name]

    def kernel(self, id: str) -> Hosted:
        if id not in self.kernels:
            raise NotFound(f"there is no kernel {id!r}; GET /api/kernels lists them")
        return self.kernels[id]

    def session(self, id: str) -> Session:
        if id not in self.sessions:
            raise NotFound(f"there is no session {id!r}; GET /api/sessions lists them")
        return self.sessions[id]

    async def create_kernel(self, name: str | None, env: Mapping[str, str]) -> Hosted:
        name = name or self.default_kernelspec
        settings = dataclasses.replace(self.settings, image=self.image_for(name))
        if len(self.kernels) + self._starting >= settings.max_kernels:
            raise LimitExceeded(
                f"the gateway has its `max_kernels` of {settings.max_kernels}; stop one first"
            )
        self._starting += 1
        try:
            kernel = Kernel(await prepare(settings), idle_suspend=settings.idle_suspend, env=env)
            await kernel.start()
        finally:
            self._starting -= 1
        self.kernels[kernel.id] = hosted = Hosted(kernel, name, Connections(kernel.clients))
        waiting.spawn(_restart_after_crashes(kernel))
        log.info("kernel %s started", kernel.id)
        return hosted

    async def delete_kernel(self, hosted: Hosted) -> None:
        if self.kernels.pop(hosted.kernel.id, None):
            self.sessions = {
                id: session for id, session in self.sessions.items() if session.hosted is not hosted
            }
            await hosted.kernel.stop()
            log.info("kernel %s stopped", hosted.kernel.id)

    async def find_or_create_kernel(self, id: str | None, name: str | None) -> Hosted:
        return self.kernel(id) if id else await self.create_kernel(name, {})

    async def open_session(
        self, path: str, name: str, type: str, kernel_id: str | None, kernel_name: str | None
    ) -> Session:
        """As in Jupyter Server, a path has one session, even when it is asked for twice at once."""

        async def create() -> Session:
            try:
                session = Session(path, name, type, await self.find_or_create_kernel(kernel_id, kernel_name))
            finally:
                del self._opening[path]
            self.sessions[session.id] = session
            return session

        if existing := next((session for session in self.sessions.values() if session.path == path), None):
            return existing
        if len(self.sessions) >= MAX_SESSIONS:
            raise LimitExceeded(f"the gateway has its limit of {MAX_SESSIONS} sessions; delete one first")
        if path not in self._opening:
            self._opening[path] = asyncio.create_task(create())
        return await asyncio.shield(self._opening[path])

    async def release(self, hosted: Hosted) -> None:
        """Stop a kernel that a session has let go of, unless another session has it."""
        if not any(session.hosted is hosted for session in self.sessions.values()):
            await self.delete_kernel(hosted)

    async def close(self) -> None:
        await asyncio.gather(*(self.delete_kernel(hosted) for hosted in list(self.kernels.values())))


async def _restart_after_crashes(kernel: Kernel) -> None:
    crashes = 0
    while True:
        started = time.monotonic()
        await kernel.changes.until(lambda: kernel.state is State.DEAD)
        if kernel.stopped:
            return
        crashes = crashes + 1 if time.monotonic() - started < STABLE_AFTER else 1
        if crashes <= MAX_CRASHES:
            kernel.say(kernel.life.voice.status("restarting"))
            with contextlib.suppress(WarmcellError):  # it is dead again, which counts as a crash
                await kernel.restart()
        else:
            log.warning("kernel %s keeps dying, and is left dead: %s", kernel.id, kernel.cause_of_death)
            kernel.say(kernel.life.voice.status("dead"))
            await kernel.changes.until(lambda: kernel.state is not State.DEAD or kernel.stopped)
            crashes = 0
