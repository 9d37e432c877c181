"""Serves the calls about the guest as a whole. `shared.calls` says what each must do."""

import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path

from warmcell_guest.agent import linux, system
from warmcell_guest.agent.dispatch import serves
from warmcell_guest.agent.doors import Doors
from warmcell_guest.agent.fs import mount_points
from warmcell_guest.agent.fs.files import FileAccess
from warmcell_guest.agent.fs.workspace import Workspace
from warmcell_guest.agent.packages.handlers import PackageHandlers
from warmcell_guest.agent.platforms import Platform
from warmcell_guest.agent.processes.table import ProcessTable
from warmcell_guest.agent.worker import Worker, attempt
from warmcell_guest.agent.workload import Workload
from warmcell_guest.common import immortalize, options
from warmcell_guest.shared import calls
from warmcell_guest.shared.extensions import FILES_WRITTEN
from warmcell_guest.shared.paths import DATASETS, HOME, WORKSPACE, is_home_kept
from warmcell_guest.shared.wire import Lane, Parts

_SHUTDOWN_REQUEST = [
    b"<IDS|MSG>",
    b"",
    b'{"msg_id": "halt", "msg_type": "shutdown_request", "version": "5.3"}',
    b"{}",
    b"{}",
    b'{"restart": true}',
]


class GuestHandlers:
    def __init__(
        self,
        platform: Platform,
        workload: Workload,
        workspace: Workspace,
        files: FileAccess,
        processes: ProcessTable,
        packages: PackageHandlers,
        doors: Doors,
        worker: Worker,
        to_kernel: Callable[[Lane, Parts], None],
    ) -> None:
        """`to_kernel` is called only in the loop's thread."""
        self._platform = platform
        self._identity = system.Identity()
        self._workload = workload
        self._workspace = workspace
        self._files = files
        self._processes = processes
        self._packages = packages
        self._doors = doors
        self._datasets = 0  # how many are mounted
        self._worker = worker
        self._to_kernel = to_kernel

    def kill_and_sync(self) -> None:
        self._workload.group.kill()
        self._platform.sync()

    @serves(calls.Identify, quick=True)
    def identify(
        self,
        *,
        entropy: bytes,
        now_ns: int,
        names: calls.Names,
        session: str,
        env: dict[str, str] | None = None,
        used_disk: bool = False,
        share_with: str | None = None,
        keep_random_state: bool = False,
        is_from_state: bool = False,
        keep_home: bool = False,
        hook: str = "on_clone",
    ) -> None:
        self._platform.set_clock(now_ns)
        self._platform.reseed(entropy)
        self._identity.renew(**names)
        self._files.close_all()
        self._workspace.attach(used_disk=used_disk, client=share_with)
        if moves_home := keep_home and not is_home_kept():
            self._packages.unmount()
            self._workspace.keep_home()
        if is_from_state:
            self._doors.forget_variables()
            self._workspace.changes["share"].clear()  # the state's files are not this kernel's work
        identity = {"session": session, "env": env, "keep_random_state": keep_random_state}
        folder = None if is_from_state and not share_with else HOME if keep_home else WORKSPACE
        self._workload.run_hook(hook, {**identity, "folder": folder, "moved_cache": moves_home})
        if used_disk or moves_home:
            attempt(self._packages.restore)  # or a bad package could keep the user from their files
        if used_disk:
            self._worker.submit(self._workspace.scan)  # the start does not wait for it

    @serves(calls.RunHook)
    def run_hook(self, *, hook: str) -> None:
        self._workload.run_hook(hook)

    @serves(calls.Wake, quick=True)
    def wake(self, *, now_ns: int) -> None:
        self._platform.set_clock(now_ns)
        self._workspace.share.ask_again()
        for process in self._processes.all():
            process.expect_followers()

    @serves(calls.Flush)
    def flush(self) -> None:
        if self._workspace.share.client:
            self._workspace.find_changes()
            if self._workspace.has_news_for_client():
                self._workspace.share.tell(FILES_WRITTEN)
        self._platform.sync()

    @serves(calls.DropCache)
    def drop_cache(self) -> None:
        linux.free_buffers()
        self._platform.drop_cache()

    @serves(calls.FindHazards)
    def find_hazards(self) -> calls.Hazards:
        return self._workload.find_hazards()

    @serves(calls.MountDatasets)
    def mount_datasets(self, *, names: list[str]) -> None:
        for slot in range(self._datasets, len(names)):
            mount_points.make(folder := Path(DATASETS, names[slot]))
            self._platform.mount_dataset(slot, folder)
            self._datasets += 1

    @serves(calls.Settle, quick=True)
    def settle(self) -> None:
        if not options.STOCK_KERNEL:
            immortalize.freeze()
        self._platform.settle()

    @serves(calls.ShutDown)
    def shut_down(self, *, grace: float) -> None:
        self._platform.sync()
        if grace:
            self._workload.signal(signal.SIGINT)
            self._worker.post(partial(self._to_kernel, Lane.CONTROL, _SHUTDOWN_REQUEST))
            self._workload.wait(grace)
        self.kill_and_sync()

    @serves(calls.Signal, quick=True)
    def send_signal(self, *, number: int) -> None:
        self._workload.signal(number)

    @serves(calls.InterruptCell, quick=True)
    def interrupt_cell(self) -> None:
        self._workload.interrupt_cell()

    @serves(calls.CpuSeconds, quick=True)
    def cpu_seconds(self) -> float:
        return self._workload.group.cpu_seconds()
