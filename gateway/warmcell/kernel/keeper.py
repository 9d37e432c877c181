"""What a Kernel needs from whoever holds many of them."""

import contextlib
import time
from collections.abc import Iterator


class Keeper:
    """This one is for a kernel that stands alone: there is always room, and nothing is recorded."""

    restarts = False  # whether it would restart the kernel, if that died now

    async def admit(self) -> None:
        """Called before the kernel has a VM. Wait for room, or raise. Idempotent."""

    def release(self) -> None:
        """Called when it no longer has one. Idempotent."""

    async def keep(self) -> None:
        """Called when it has a new snapshot, which is kept only if this succeeds."""

    def observe(self, step: str, seconds: float) -> None:
        """Called after each start, resume, suspend and execute."""

    def charge(self, cpu_seconds: float) -> None:
        """Called with what each of its VMMs has used, as that ends."""

    @contextlib.contextmanager
    def timing(self, step: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.observe(step, time.monotonic() - start)
