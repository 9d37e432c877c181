"""A kernel on this host, behind its ZMQ bridge."""

from typing import Self

from warmcell import waiting
from warmcell.image.prepare import prepare
from warmcell.jupyter.bridge import Bridge, Endpoints
from warmcell.kernel.kernel import Kernel
from warmcell.kernel.lifecycle import State
from warmcell.settings import Settings


class LocalKernel:
    def __init__(self, kernel: Kernel, bridge: Bridge) -> None:
        self.kernel = kernel
        self.bridge = bridge

    @classmethod
    async def start(cls, settings: Settings, endpoints: Endpoints, kernel_id: str | None = None) -> Self:
        """If this fails or is cancelled, nothing is left behind."""
        kernel = Kernel(await prepare(settings), idle_suspend=settings.idle_suspend, id=kernel_id)
        await kernel.start()
        try:
            return cls(kernel, Bridge(kernel, endpoints))
        except BaseException:
            await kernel.stop()
            raise

    @property
    def exit_code(self) -> int | None:
        """None while the kernel is alive, asleep or not. Any thread may ask."""
        return self.kernel.exit_code if self.kernel.state is State.DEAD else None

    async def wait(self) -> int:
        await self.kernel.changes.until(lambda: self.exit_code is not None)
        return self.kernel.exit_code

    async def close(self) -> None:
        async def both() -> None:
            await self.kernel.stop()
            await self.bridge.close()

        await waiting.uninterrupted(both())
