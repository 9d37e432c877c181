"""A kernel behind its ZMQ bridge, with its notebook's folder. The provisioner and the launcher hold one."""

import sys
from pathlib import Path
from typing import Self

from warmcell._util import aio
from warmcell.errors import HostError
from warmcell.jupyter.bridge import Bridge, Endpoints
from warmcell.jupyter.share.relay import Sharing, is_readable
from warmcell.jupyter.upstream import Upstream
from warmcell.settings import Settings


class BridgedKernel:
    def __init__(self, upstream: Upstream, settings: Settings, endpoints: Endpoints, folder: Path) -> None:
        self.upstream = upstream
        self._sharing = Sharing(upstream, settings, folder)
        self.bridge = Bridge(self._sharing, endpoints)

    @classmethod
    async def start(
        cls, settings: Settings, endpoints: Endpoints, folder: Path, kernel_id: str | None = None
    ) -> Self:
        """If this fails or is cancelled, nothing is left behind."""
        folder = folder.resolve()
        upstream = await _start(settings, kernel_id, share=is_readable(settings, folder))
        try:
            return cls(upstream, settings, endpoints, folder)
        except BaseException:
            await upstream.stop()
            raise

    async def wait(self) -> int:
        await self.upstream.changes.until(lambda: self.upstream.exit_code is not None)
        return self.upstream.exit_code or 0

    async def halt(self, *, restarting: bool) -> None:
        await self._sharing.flush()
        await self.upstream.halt(restarting=restarting)

    async def close(self) -> None:
        async def both() -> None:
            await self._sharing.flush()
            await self.upstream.stop()
            await self.bridge.close()

        await aio.uninterrupted(both())


async def _start(settings: Settings, kernel_id: str | None, *, share: bool) -> Upstream:
    if settings.url:
        from warmcell.jupyter.remote import Remote

        return await Remote.start(settings, share=share)
    if sys.platform != "linux":
        raise HostError("VMs need Linux; from here, set `url` and `token` to those of a gateway")
    from warmcell.jupyter.local import Local

    return await Local.start(settings, kernel_id, share=share)
