"""KernelService and KernelHandle, which are all that the routes, the SDK and the provisioner know of kernels.

Every implementation raises the same errors, and passes the same tests. Each is used from one event loop.
"""

import abc
import contextlib
import time
from collections.abc import AsyncIterable
from typing import Self

from warmcell._util import aio
from warmcell._util.pipes import Pipe
from warmcell.errors import Unsupported
from warmcell.execution import CommandResult, Execution, Listener
from warmcell.models import (
    Cell,
    CheckpointModel,
    Installation,
    KernelModel,
    KernelQuery,
    KernelUpdate,
    NewFork,
    NewKernel,
    NewPreview,
    Packages,
    PreviewModel,
    Refresh,
    SessionFields,
    SessionModel,
)
from warmcell.protocol.catalog import DatasetModel, Kind, StateModel
from warmcell.protocol.message import Message
from warmcell.protocol.processes import Command, NewProcess, OutputSink, ProcessModel, TerminalSize
from warmcell.service import sdk_cells
from warmcell.workspace import ByteRange, Change, Download, Entry, Sink


class KernelService(abc.ABC):
    """The kernels that one caller can reach. Anyone else's are NotFound."""

    @abc.abstractmethod
    async def create(self, wanted: NewKernel) -> "KernelHandle":
        """A new kernel; or the owner's that has the wanted alias. Of callers who race, one makes it."""

    @abc.abstractmethod
    async def get(self, id: str) -> "KernelHandle": ...

    @abc.abstractmethod
    async def kernels(self, query: KernelQuery | None = None) -> list[KernelModel]:
        """Describe the kernels that match, oldest first, and wake none."""

    @abc.abstractmethod
    def catalog(self) -> "CatalogService": ...

    @abc.abstractmethod
    async def sessions(self) -> list[SessionModel]:
        """Jupyter's sessions, each of which is a name for a kernel."""

    @abc.abstractmethod
    async def session(self, id: str) -> SessionModel: ...

    @abc.abstractmethod
    async def open_session(self, fields: SessionFields) -> SessionModel:
        """Find or create the one session for a path."""

    @abc.abstractmethod
    async def update_session(self, id: str, fields: SessionFields) -> SessionModel: ...

    @abc.abstractmethod
    async def close_session(self, id: str) -> None:
        """Delete a session, and its kernel if no other has it."""


class CatalogService(abc.ABC):
    """The saved states and datasets that one caller can reach: its own, and those that are shared.

    An admin reaches all, and names another's by its `owner`.
    """

    @abc.abstractmethod
    async def states(self, *, usable: bool = False) -> list[StateModel]:
        """With `usable`, even an admin gets only those that its own kernels can start from."""

    @abc.abstractmethod
    async def datasets(self) -> list[DatasetModel]: ...

    @abc.abstractmethod
    async def add_dataset(self, name: str, tar: AsyncIterable[bytes]) -> DatasetModel:
        """Add one, whole or not at all, in the place of any that has the name."""

    @abc.abstractmethod
    async def remove(self, kind: Kind, name: str, owner: str | None = None) -> None:
        """Take its name away. Its files go once no kernel needs them."""

    @abc.abstractmethod
    async def share(self, kind: Kind, name: str, owner: str | None = None, *, shared: bool = True) -> None:
        """As an admin: let every owner use it, or stop."""


class KernelHandle(abc.ABC):
    """One kernel. Always `close` it. Whatever needs the guest wakes it."""

    id: str
    is_new = False  # whether the `create` that gave this handle made the kernel

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @abc.abstractmethod
    async def describe(self) -> KernelModel: ...

    @abc.abstractmethod
    async def update(self, changes: KernelUpdate) -> KernelModel:
        """Change its alias, labels, policy or doors. Only a new door wakes it."""

    @abc.abstractmethod
    async def close(self) -> None:
        """Free what this handle holds, and leave the kernel as it is."""

    def remove_after_exit(self) -> None:  # noqa: B027
        """Have the kernel removed if this process ends before `close`, even if it is killed."""

    def suspend_at_exit(self, timeout: float, *, if_idle: bool = False) -> None:  # noqa: B027
        """Suspend a kernel that would outlive this process. It blocks, and does not use the loop."""

    # Lifecycle

    @abc.abstractmethod
    async def suspend(self, *, if_idle: bool = False) -> None:
        """A cell that does not end is frozen. With `if_idle`, a kernel that is at work stays awake."""

    @abc.abstractmethod
    async def resume(self) -> None: ...

    @abc.abstractmethod
    async def restart(self) -> None:
        """Clear its memory, and keep its files."""

    @abc.abstractmethod
    async def shut_down(self, *, gracefully: bool) -> None:
        """End ipykernel, and keep the files for a restart. `gracefully` lets it close them first."""

    @abc.abstractmethod
    async def fork(self, options: NewFork) -> "KernelHandle": ...

    @abc.abstractmethod
    async def remove(self) -> None:
        """End it, and delete its files."""

    @abc.abstractmethod
    async def save(self, name: str) -> StateModel:
        """Save it as a state of its owner's, in the place of any that has the name."""

    @abc.abstractmethod
    async def checkpoint(self, name: str) -> CheckpointModel: ...

    @abc.abstractmethod
    async def checkpoints(self) -> list[CheckpointModel]: ...

    @abc.abstractmethod
    async def roll_back(self, name: str) -> None: ...

    @abc.abstractmethod
    async def delete_checkpoint(self, name: str) -> None: ...

    # Cells

    @abc.abstractmethod
    async def execute(self, cell: Cell, listener: Listener | None = None) -> Execution:
        """Run a cell after those that are waiting. Cancelling this interrupts it."""

    @abc.abstractmethod
    async def interrupt(self) -> None:
        """Interrupt the running cell, and every command."""

    @abc.abstractmethod
    async def signal(self, number: int) -> None:
        """Signal ipykernel's process group."""

    @abc.abstractmethod
    async def connect(self, session: str = "") -> "Channels":
        """Become a Jupyter client. One that names a `session` it had before gets what it missed."""

    # Files. A path is confined to /workspace unless it is absolute and begins elsewhere

    @abc.abstractmethod
    async def write_file(self, path: str, chunks: AsyncIterable[bytes]) -> None:
        """Write a file, whole or not at all."""

    @abc.abstractmethod
    def open_path(
        self, path: str, span: ByteRange | None = None
    ) -> contextlib.AbstractAsyncContextManager[Download | list[Entry]]:
        """A file or a part of it, to be read within the block; or a folder's entries."""

    async def fetch(self, path: str, sink: Sink | None, span: ByteRange | None = None) -> list[Entry] | None:
        """A folder's entries; or for a file None, with its bytes given to `sink` if there is one."""
        async with self.open_path(path, span) as found:
            if not isinstance(found, Download):
                return found
            if sink:
                async for data in found.chunks:
                    await aio.resolved(sink(data))
        return None

    @abc.abstractmethod
    async def glance(self, path: str) -> list[Entry] | None:
        """The first entries of a folder in /workspace, or None if it sleeps. That does not count as a use."""

    @abc.abstractmethod
    async def remove_file(self, path: str) -> None: ...

    @abc.abstractmethod
    async def stat(self, path: str, *, follow_links: bool = True) -> Entry: ...

    @abc.abstractmethod
    async def make_folder(self, path: str) -> None:
        """Make a folder and those on the way to it, unless they exist."""

    @abc.abstractmethod
    async def move(self, source: str, target: str) -> None:
        """Give a file, a link or a folder the name `target`, making folders on the way."""

    @abc.abstractmethod
    async def refresh_share(self, news: Refresh) -> None:
        """Tell it what has changed in the folder that is shared with it."""

    @abc.abstractmethod
    async def take_changes(self) -> list[Change]:
        """The next of the files that it has written since the last call."""

    # Ports

    @abc.abstractmethod
    async def connect_to_port(self, port: int) -> Pipe:
        """A TCP connection to a port on the guest's loopback. A suspend resets it."""

    async def preview(self, port: int, wanted: NewPreview) -> PreviewModel:
        """A link to a port, for a browser."""
        raise Unsupported("only a gateway serves previews; use `forward`, which gives a port on this machine")

    # Packages

    @abc.abstractmethod
    async def install(self, wanted: Packages) -> Installation:
        """Add Python packages to the running kernel, with what they need: all of them, or none."""

    # Processes

    async def shell(self, command: Command, listener: Listener | None = None) -> CommandResult:
        """Run a command to its end. An agent or a gateway of release e38898d runs it as a cell."""
        began = time.monotonic()
        with contextlib.suppress(Unsupported):
            return await self._run_command(command, listener)
        left = command.timeout and max(round(command.timeout - (time.monotonic() - began), 1), 0.1)
        return sdk_cells.command_result(await self.execute(sdk_cells.shell(command, left), listener))

    @abc.abstractmethod
    async def _run_command(self, command: Command, listener: Listener | None) -> CommandResult: ...

    @abc.abstractmethod
    async def start_process(self, wanted: NewProcess) -> ProcessModel: ...

    @abc.abstractmethod
    async def processes(self) -> list[ProcessModel]:
        """Those that are running, and the latest of those that have ended."""

    @abc.abstractmethod
    async def process(self, id: str) -> ProcessModel: ...

    @abc.abstractmethod
    async def read_output(self, id: str, sink: OutputSink, *, offset: int = 0, follow: bool = False) -> None:
        """Give `sink` what is kept of a process's output; with `follow`, the rest too, until it ends."""

    @abc.abstractmethod
    async def write_input(self, id: str, chunks: AsyncIterable[bytes], *, close: bool = False) -> None: ...

    @abc.abstractmethod
    async def wait_for_process(self, id: str) -> ProcessModel: ...

    @abc.abstractmethod
    async def signal_process(self, id: str, number: int) -> None: ...

    @abc.abstractmethod
    async def resize_terminal(self, id: str, size: TerminalSize) -> None: ...

    @abc.abstractmethod
    async def remove_process(self, id: str) -> None:
        """Forget a process and its output. If it is running, it is killed."""


class Channels(abc.ABC):
    """A Jupyter client's connection to a kernel. Always `close` it."""

    @abc.abstractmethod
    async def send(self, message: Message) -> None:
        """Send a message, which runs once or is answered with an error. Its reply has its route."""

    @abc.abstractmethod
    async def peek(self) -> Message | None:
        """The next message, which stays until `take`; or None once there will be no more."""

    @abc.abstractmethod
    def take(self) -> None:
        """Drop the message that `peek` gave. One that is not taken is kept for a reconnect."""

    async def receive(self) -> Message | None:
        message = await self.peek()
        self.take()
        return message

    def go_on_after(self, message_id: str) -> None:  # noqa: B027
        """Skip the messages up to this one, which is the last that the client has.

        This is for a client that may lose what it was last sent, as a page does.
        From now on, some of what it has taken is kept for a reconnect too.
        """

    def note_progress(self) -> None:  # noqa: B027
        """Say that a part of a large message has been read, so that this client is not taken as stalled."""

    @abc.abstractmethod
    async def wait_closed(self) -> str:
        """Wait until no more messages will come, and say why."""

    @abc.abstractmethod
    async def close(self) -> None: ...
