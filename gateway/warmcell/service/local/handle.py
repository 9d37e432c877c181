"""One kernel in this process. Each method is a call into `kernel` or `manager`."""

import contextlib
from collections.abc import AsyncIterable

import msgspec

from warmcell import models
from warmcell._util.pipes import Pipe
from warmcell.execution import CommandResult, Execution, Listener
from warmcell.kernel import files, packages, processes
from warmcell.kernel.command import run_command
from warmcell.kernel.execute import execute
from warmcell.kernel.kernel import RESTART_GRACE, Kernel
from warmcell.manager import checkpoints, view
from warmcell.manager.managed import ManagedKernel
from warmcell.protocol.catalog import StateModel, checked_name
from warmcell.protocol.processes import Command, NewProcess, OutputSink, ProcessModel, TerminalSize
from warmcell.service.base import Channels, KernelHandle
from warmcell.service.local.channels import LocalChannels
from warmcell.service.local.scope import ScopedService
from warmcell.workspace import ByteRange, Change, Download, Entry


class LocalHandle(KernelHandle):
    """A handle that looks its kernel up for each call, and so finds it gone as a gateway's caller would."""

    def __init__(self, service: ScopedService, id: str, *, is_new: bool = False) -> None:
        self.id, self.is_new = id, is_new
        self._service = service

    @property
    def _managed(self) -> ManagedKernel:
        return self._service.find(self.id)[1]

    @property
    def _kernel(self) -> Kernel:
        return self._managed.kernel

    async def describe(self) -> models.KernelModel:
        return view.kernel_model(self._managed)

    async def update(self, changes: models.KernelUpdate) -> models.KernelModel:
        await self._service.update(self.id, changes)
        return await self.describe()

    async def close(self) -> None:
        return

    async def suspend(self, *, if_idle: bool = False) -> None:
        if not if_idle:
            await self._kernel.suspend()
        elif not self._kernel.has_work:
            await self._kernel.suspend_if_idle(0)

    async def resume(self) -> None:
        await self._kernel.resume()

    async def restart(self) -> None:
        host, managed = self._service.find(self.id)
        await host.restart(managed)

    async def shut_down(self, *, gracefully: bool) -> None:
        await self._kernel.shut_down(RESTART_GRACE if gracefully else 0)

    async def fork(self, options: models.NewFork) -> KernelHandle:
        host, parent = self._service.find(self.id)
        return type(self)(self._service, (await host.fork(parent, options)).record.id, is_new=True)

    async def remove(self) -> None:
        await self._service.remove(self.id)

    async def save(self, name: str) -> StateModel:
        host, managed = self._service.find(self.id)
        entry = await host.data.save(managed, checked_name(name), by_admin=self._service.scope.is_admin)
        return view.state_model(entry, host.data.catalog)

    async def checkpoint(self, name: str) -> models.CheckpointModel:
        return view.checkpoint_model(name, await checkpoints.create(self._managed, name))

    async def checkpoints(self) -> list[models.CheckpointModel]:
        return [view.checkpoint_model(*item) for item in self._managed.record.checkpoints.items()]

    async def roll_back(self, name: str) -> None:
        await checkpoints.roll_back(self._managed, name)

    async def delete_checkpoint(self, name: str) -> None:
        await checkpoints.delete(self._managed, name)

    async def execute(self, cell: models.Cell, listener: Listener | None = None) -> Execution:
        return await execute(self._kernel, **msgspec.structs.asdict(cell), listener=listener)

    async def interrupt(self) -> None:
        await self._kernel.interrupt()

    async def signal(self, number: int) -> None:
        await self._kernel.signal(number)

    async def connect(self, session: str = "") -> Channels:
        return LocalChannels(self._managed, session, is_trusted=self._service.is_trusted)

    async def write_file(self, path: str, chunks: AsyncIterable[bytes]) -> None:
        await files.write(self._kernel, path, chunks)

    def open_path(
        self, path: str, span: ByteRange | None = None
    ) -> contextlib.AbstractAsyncContextManager[Download | list[Entry]]:
        return files.open_path(self._kernel, path, span)

    async def glance(self, path: str) -> list[Entry] | None:
        return await files.glance(self._kernel, path)

    async def remove_file(self, path: str) -> None:
        await files.remove(self._kernel, path)

    async def stat(self, path: str, *, follow_links: bool = True) -> Entry:
        return await files.stat(self._kernel, path, follow_links=follow_links)

    async def make_folder(self, path: str) -> None:
        await files.make_folder(self._kernel, path)

    async def move(self, source: str, target: str) -> None:
        await files.move(self._kernel, source, target)

    async def refresh_share(self, news: models.Refresh) -> None:
        await files.refresh(self._kernel, news)

    async def take_changes(self) -> list[Change]:
        return await files.changed(self._kernel, "share")

    async def connect_to_port(self, port: int) -> Pipe:
        return await self._managed.keeper.let_in(port)

    async def install(self, wanted: models.Packages) -> models.Installation:
        return await packages.install(self._kernel, wanted.packages)

    async def _run_command(self, command: Command, listener: Listener | None) -> CommandResult:
        return await run_command(self._kernel, command, listener)

    async def start_process(self, wanted: NewProcess) -> ProcessModel:
        return await processes.start(self._kernel, wanted)

    async def processes(self) -> list[ProcessModel]:
        return await processes.describe_all(self._kernel)

    async def process(self, id: str) -> ProcessModel:
        return await processes.describe(self._kernel, id)

    async def read_output(self, id: str, sink: OutputSink, *, offset: int = 0, follow: bool = False) -> None:
        await processes.read_output(self._kernel, id, sink, offset=offset, follow=follow)

    async def write_input(self, id: str, chunks: AsyncIterable[bytes], *, close: bool = False) -> None:
        await processes.write_input(self._kernel, id, chunks, close=close)

    async def wait_for_process(self, id: str) -> ProcessModel:
        await processes.read_output(self._kernel, id, None, follow=True)
        return await self.process(id)

    async def signal_process(self, id: str, number: int) -> None:
        await processes.send_signal(self._kernel, id, number)

    async def resize_terminal(self, id: str, size: TerminalSize) -> None:
        await processes.resize(self._kernel, id, size)

    async def remove_process(self, id: str) -> None:
        await processes.remove(self._kernel, id)
