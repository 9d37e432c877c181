"""What a Kernel needs from whoever holds many of them."""

import contextlib
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from warmcell._util import aio
from warmcell.bundle.layout import SnapshotInfo
from warmcell.image.template import Template
from warmcell.kernel.lifecycle import State
from warmcell.link.link import Link
from warmcell.link.stream import Stream

MEMORY_LOST = (
    "This kernel's memory was lost, because its gateway ended without suspending it, or a resume failed. "
    "Its variables are gone; the files in /workspace are as they were last written to disk."
)


class Supervisor:
    """Callbacks for admission, records and metrics. These defaults admit at once, and record nothing."""

    restarts = False  # whether it would restart the kernel, if that died now

    async def admit(self) -> None:
        """Called before the kernel has a VM. Wait for room, or raise. Idempotent."""

    def dismiss(self) -> None:
        """Called when it no longer has one. Idempotent."""

    def require_authority(self) -> None:
        """Called before anything is sent to its guest for a client. Raise if another host may have it."""

    def on_move(self, state: State) -> None:
        """Called after each change of its state."""

    def on_stream(self, stream: Stream) -> None:
        """Called with each stream that its guest opens, to serve and close."""
        stream.refuse()

    def keeps_home(self) -> bool:
        """Whether /home/user is a second name for its /workspace, and its working folder."""
        return False

    async def datasets(self, template: Template) -> dict[str, Path]:
        """Each of its datasets by name, in the order of their slots, as that template's backend reads it."""
        return {}

    async def open_doors(self, link: Link) -> None:
        """Called after each start and resume, before any client's message."""

    def turn_to_start(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Entered around each start and resume, so that a crowd of them can be made to queue."""
        return contextlib.nullcontext()

    def explain_loss(self) -> str:
        """Called once after its memory was lost, for the words that a client is then told."""
        return MEMORY_LOST

    def on_interruption(self) -> None:
        """Called before a release freezes work that was under way."""

    async def keep(self, snapshot: SnapshotInfo) -> None:
        """Called when it has a new snapshot, which is kept only if this succeeds."""

    async def keep_template(self, template: Template) -> bool:
        """Called before it restarts in another template, which it does only if this says yes."""
        return True

    async def remove(self, folder: Path) -> None:
        """Called once it has been removed, to remove its files."""
        await aio.in_thread(shutil.rmtree, folder, True)

    def observe(self, step: str, seconds: float) -> None:
        """Called after each start, resume, suspend and execute."""

    def charge(self, cpu_seconds: float) -> None:
        """Called with what each of its VMMs has used, as that ends."""

    @contextlib.contextmanager
    def timing(self, step: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.observe(step, time.monotonic() - start)
