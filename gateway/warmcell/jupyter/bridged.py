"""A kernel that behaves as a local kernel process. The provisioner and the launcher each hold one."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import signal
import uuid
from pathlib import Path
from typing import Self

import msgspec
import tzlocal

from warmcell._util import aio
from warmcell._util.units import MIB
from warmcell.errors import InvalidInput, NotFound, Unavailable, Unsupported, WarmcellError
from warmcell.jupyter.bridge import Bridge, Endpoints
from warmcell.jupyter.share.project import Project
from warmcell.jupyter.share.relay import Sharing, execution_state, is_readable
from warmcell.models import NewKernel, PolicyOptions
from warmcell.protocol import factory, kernelspec
from warmcell.protocol.message import Message
from warmcell.service import Channels, KernelHandle, service_for
from warmcell.settings import FIELDS, SIZES, Settings

log = logging.getLogger(__name__)

_REMOVAL_TIMEOUT = 30.0
# A notebook's own kernel lasts as long as its manager wants it, whatever a gateway here would allow.
_OF_GATEWAYS = [name for name in FIELDS if "max_" in name or name == "suspended_ttl"]


class BridgedKernel:
    """A KernelHandle behind ZMQ sockets, with its notebook's project and an exit code."""

    def __init__(
        self, handle: KernelHandle, channels: Channels, sharing: Sharing, endpoints: Endpoints
    ) -> None:
        self.handle = handle
        self.exit_code: int | None = None  # None while it is alive, asleep or not. Any thread may read it
        self._channels = channels
        self._sharing = sharing
        self._changes = aio.Notifier()
        self._lock = asyncio.Lock()
        self._awaits_start = False  # and so any word of a death is of the one before
        self.bridge = Bridge(self, endpoints)

    @classmethod
    async def start(
        cls, settings: Settings, endpoints: Endpoints, folder: Path, server_root: Path | None = None
    ) -> Self:
        """Start a kernel. If this fails or is cancelled, nothing is left behind."""
        project, session = Project.of(folder, settings.project_root, server_root), uuid.uuid4().hex
        wanted = _wanted(settings, session if is_readable(settings, project) else None)
        if not settings.url:
            settings = dataclasses.replace(settings, **dict.fromkeys(_OF_GATEWAYS, 0))  # type: ignore[arg-type]
        handle = await _create(settings, wanted)
        async with contextlib.AsyncExitStack() as undo:
            undo.push_async_callback(_remove, handle)
            handle.remove_after_exit()
            channels = await handle.connect(session)
            undo.push_async_callback(channels.close)
            disk_bytes = (await handle.describe()).warmcell.size["disk_mib"] * MIB
            sharing = Sharing(handle, channels, settings, project, disk_bytes)
            await sharing.open()
            bridged = cls(handle, channels, sharing, endpoints)
            undo.pop_all()
        return bridged

    async def send(self, message: Message) -> None:
        """Take a client's message. A shutdown is ours to answer, since the manager orders one too."""
        if message.type != "shutdown_request":
            await self._sharing.send(message)
            return
        with contextlib.suppress(WarmcellError):
            restart = message.read(dict).get("restart") is True
            async with self._lock:
                await self._flush()
                for answer in factory.MessageFactory({}).acknowledge_shutdown(message, restart):
                    await self.bridge.deliver(answer)
                await self._shut_down(gracefully=restart)

    async def receive(self) -> Message | None:
        """The next message for clients. A death becomes the exit code, for the manager to announce."""
        while message := await self._sharing.receive():
            state = execution_state(message)
            if state not in ("restarting", "dead"):
                self._awaits_start &= state != "starting"
                return message
            if not self._awaits_start:
                self._set_exit_code(factory.exit_code_in(message))
        if self.exit_code is None:
            log.error("%s", await self._channels.wait_closed())
            self._set_exit_code(1)
        return None

    async def wait(self) -> int:
        await self._changes.until(lambda: self.exit_code is not None)
        return self.exit_code or 0

    async def send_signal(self, number: int) -> None:
        with contextlib.suppress(WarmcellError):
            try:
                await (self.handle.interrupt() if number == signal.SIGINT else self.handle.signal(number))
            except Unsupported:
                self._set_exit_code(-number)

    async def shut_down(self, *, gracefully: bool) -> None:
        """End the kernel, and keep its files for `restart`."""
        async with self._lock:
            await self._flush()
            await self._shut_down(gracefully=gracefully)

    async def restart(self) -> None:
        async with self._lock:
            self.exit_code, self._awaits_start = None, True
            try:
                await self.handle.restart()
                await self._sharing.open()
            except BaseException:
                self._set_exit_code(1)
                raise

    async def close(self) -> None:
        """Remove the kernel, and close the sockets."""

        async def close() -> None:
            await self._flush()
            self._set_exit_code(0)
            await _remove(self.handle)
            await self._channels.close()
            await self.bridge.close()
            self._sharing.close()

        await aio.uninterrupted(close())

    async def _flush(self) -> None:
        if self.exit_code is None:
            await self._sharing.flush()

    async def _shut_down(self, *, gracefully: bool) -> None:
        if self.exit_code is None:
            try:
                await self.handle.shut_down(gracefully=gracefully)
            except WarmcellError as error:
                if isinstance(error, Unavailable) and error.limit == "disk":  # its files would be lost
                    raise
            self._set_exit_code(0)

    def _set_exit_code(self, code: int) -> None:
        if self.exit_code is None:
            self.exit_code = code
            self._changes.notify()


async def _create(settings: Settings, wanted: NewKernel) -> KernelHandle:
    """A size that a gateway lacks is no error: it may be in the config file, and meant for local kernels."""
    service = service_for(settings)
    size = {name: getattr(settings, name) for name in SIZES if settings.url and name in settings.given}
    if size:
        try:
            return await service.create(msgspec.structs.replace(wanted, **size))
        except (InvalidInput, Unsupported) as error:
            log.warning("asking for the gateway's default size, since %s", error)
    return await service.create(wanted)


def _wanted(settings: Settings, share_with: str | None) -> NewKernel:
    """What to ask for. A gateway's own defaults stand, but for the settings that were given here."""
    given = settings.given if settings.url else ()
    policy = {name: getattr(settings, name) for name in PolicyOptions.__struct_fields__ if name in given}
    name = kernelspec.name_for(settings.image) if "image" in given else None
    return NewKernel(
        name=name,
        env=_environment(settings),
        share_with=share_with,
        auto_restart=False,
        allow=list(settings.allow),
        services=dict(settings.services),
        datasets=list(settings.datasets),
        start_from=settings.start_from,
        **policy,
    )


def _environment(settings: Settings) -> dict[str, str]:
    """The host's time zone, and those of its variables that the user has chosen."""
    zone = os.environ.get("TZ")
    if zone is None or zone.startswith(("/", ":")):
        with contextlib.suppress(LookupError, OSError, ValueError):  # then it is UTC
            zone = tzlocal.get_localzone_name()
    chosen = {name: os.environ[name] for name in settings.pass_env if name in os.environ}
    return ({"TZ": zone} if zone else {}) | chosen


async def _remove(handle: KernelHandle) -> None:
    try:
        await asyncio.wait_for(handle.remove(), _REMOVAL_TIMEOUT)
    except NotFound:
        pass
    except (WarmcellError, TimeoutError) as error:
        log.warning("kernel %s is left on the gateway until it expires: %s", handle.id, error)
    await handle.close()
