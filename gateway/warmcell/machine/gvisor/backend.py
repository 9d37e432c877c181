"""The gVisor backend: a kernel in user space, the Sentry, in the place of a VMM and its Linux."""

import contextlib
import errno
import os
import shutil
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from pathlib import Path
from typing import Self, TypeVar

from warmcell._util import aio, sparse
from warmcell._util.sparse import Extent
from warmcell.errors import HostError, MachineError
from warmcell.link.link import Pipes
from warmcell.machine.base import (
    DATASET_FOLDER,
    MEMORY,
    ROOTFS,
    TIMEOUT,
    Backend,
    Hardware,
    Machine,
    MachineState,
    Size,
    Usage,
)
from warmcell.machine.gvisor import disk_pages, gofer_stub, save_restore
from warmcell.machine.gvisor.launch import NAME, Launched, launch
from warmcell.machine.gvisor.save_restore import Layout
from warmcell.machine.spec import Mode
from warmcell.settings import Settings
from warmcell.storage.artifacts import Artifact, Progress
from warmcell_guest.shared import gvisor_abi

T = TypeVar("T")

# Without Debian's revision. We use much of runsc that is no public interface, and it is a security boundary.
TESTED_VERSIONS = ("0.0~20240729.0",)

# All that matters is in the pages. Those of version 1 refer to nothing on the disks.
_DEVICES, _DEVICES_1 = b"warmcell gvisor 2\n", b"warmcell gvisor 1\n"
_USUAL_SLACK_NS, _DOZING_SLACK_NS = 50_000, 25_000_000
_LOOPBACK = {
    "Name": "lo",
    "Addresses": [{"Address": "127.0.0.1", "PrefixLen": 8}, {"Address": "::1", "PrefixLen": 128}],
    "Routes": [  # the masks are in base64
        {"Destination": {"IP": "127.0.0.0", "Mask": "/wAAAA=="}},
        {"Destination": {"IP": "::1", "Mask": "/////////////////////w=="}},
    ],
}


class GvisorMachine(Machine):
    vmm = "gVisor"

    def __init__(self, launched: Launched, hardware: Hardware, owned: contextlib.ExitStack) -> None:
        super().__init__(launched.jail, hardware)
        _, self._control, self._gofer, self._dataset_gofer, self._link = launched
        self._owned = owned
        self._layout = Layout.of(hardware.size)
        self._booted = self._paused = False
        self._until_running = owned.enter_context(contextlib.ExitStack())
        self._checkpoint: int | None = None  # which `proceed` has yet to load
        self._saving: Generator[Extent, None, None] | None = None

    async def boot(self) -> None:
        with self._until_running:
            await self._attach_devices()
            await self._ask(self._control.call, "containerManager.StartRoot", NAME)
            image = os.open(self._inside(ROOTFS), os.O_RDONLY)
            self._until_running.callback(os.close, image)
            where = {"ContainerID": NAME, "Destination": gvisor_abi.SECOND_ROOT, "FsType": "erofs"}
            await self._ask(self._control.call, "containerManager.Mount", where, [image])
        self._booted = True

    async def make_ready(self, state: MachineState) -> None:
        """gVisor cannot load a checkpoint without running it, so that is left to `proceed`."""
        if state.devices not in (_DEVICES, _DEVICES_1):
            raise MachineError("this snapshot is not gVisor's, or is from a later warmcell")
        if state.pages:
            self._checkpoint = await aio.in_thread(save_restore.in_memory, state.pages, self._until_running)
            await aio.in_thread(disk_pages.put_back, self._checkpoint, self._layout, self.hardware.disks)
        template = await self._attach_devices()
        self._checkpoint = self._checkpoint or template

    async def open_link(self, timeout: float = TIMEOUT) -> Pipes:
        with contextlib.ExitStack() as unless_both:
            reader = os.dup(self._link.reader)
            unless_both.callback(os.close, reader)
            writer = os.dup(self._link.writer)
            unless_both.pop_all()
        return Pipes(reader, writer)

    async def snapshot(self) -> MachineState:
        await self._ask(self._control.call, "containerManager.Pause")
        self._paused = True
        self._saving = self._save()
        return MachineState(_DEVICES, self._saving)

    async def proceed(self) -> None:
        if self._checkpoint is not None:
            with self._until_running:
                checkpoint, self._checkpoint = self._checkpoint, None
                await self._ask(self._load, checkpoint)
        elif self._paused:  # a snapshot may have failed before that
            self._stop_saving()
            await self._ask(self._control.call, "containerManager.Resume")
            self._paused = False

    async def kill(self) -> None:
        with self._owned:
            await super().kill()
            self._stop_saving()

    def usage(self) -> Usage:
        """The guest's processes are the Sentry's descendants, and their memory is in a file of its."""
        with contextlib.suppress(OSError):
            if not self.jail.ended:
                seconds = sum(Usage.of(pid).cpu_seconds for pid in _family(self.jail.pid))
                files = Path(f"/proc/{self.jail.pid}/fd").iterdir()
                held = sum(file.stat().st_blocks for file in files if "memfd:runsc-" in os.readlink(file))
                return Usage(seconds, super().usage().memory_bytes + held * 512)
        return Usage()

    @contextlib.contextmanager
    def dozing(self) -> Iterator[None]:
        """The Sentry wakes every millisecond to tune its fast path, and has no setting to stop that."""
        self._set_timer_slack(_DOZING_SLACK_NS)
        try:
            yield
        finally:
            self._set_timer_slack(_USUAL_SLACK_NS)

    def _set_timer_slack(self, nanoseconds: int) -> None:
        if self.jail.ended:
            return
        done: set[str] = set()
        for _ in range(3):  # a thread that starts meanwhile has the old value
            with contextlib.suppress(OSError):
                for thread in set(os.listdir(f"/proc/{self.jail.pid}/task")) - done:
                    done.add(thread)
                    with contextlib.suppress(OSError):
                        Path(f"/proc/{thread}/timerslack_ns").write_text(str(nanoseconds))

    def _load(self, checkpoint: int) -> None:
        """/workspace goes back into a file on the host. If that has no room, gVisor says "bad address"."""
        folder = self.hardware.disks[0].parent
        is_tight = shutil.disk_usage(folder).free < sparse.stored_bytes(folder, deep=False)
        try:
            save_restore.load(self._control, self._layout, checkpoint)
        except OSError as error:
            if is_tight:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise

    def _save(self) -> Generator[Extent, None, None]:
        try:
            with contextlib.closing(
                save_restore.save(self._control, self._layout, for_template=self._booted)
            ) as checkpoint:
                disks = () if self._booted else self.hardware.disks
                yield from disk_pages.leave_out(checkpoint, self._layout, disks)
        except OSError as error:
            raise MachineError(f"gVisor could not take a snapshot: {error}") from error
        if self._booted:
            yield from sparse.read(self.hardware.memory)

    def _stop_saving(self) -> None:
        """If not all of the pages were wanted, the Sentry finds its pipes closed and gives up."""
        if self._saving:
            self._saving.close()

    async def _attach_devices(self) -> int:
        """Give the Sentry its loopback, its datasets and the memory file, which is returned."""

        def attach() -> int:
            self._control.call("Network.CreateLinksAndRoutes", {"LoopbackLinks": [_LOOPBACK]})
            memory = os.open(self._inside(MEMORY), os.O_RDONLY)
            self._until_running.callback(os.close, memory)
            gofer_stub.offer(self._gofer, memory)
            if self._dataset_gofer:
                folder = os.open(self._inside(DATASET_FOLDER), os.O_RDONLY)
                self._until_running.callback(os.close, folder)
                gofer_stub.offer(self._dataset_gofer, folder)
            return memory

        return await self._ask(attach)

    def _inside(self, path: str) -> str:
        """What is opened this way is on the jail's mount, and so is read-only if that is."""
        return f"/proc/{self.jail.pid}/root{path}"

    async def _ask(self, request: Callable[..., T], *arguments: object) -> T:
        try:
            return await aio.in_thread(request, *arguments)
        except OSError as error:
            raise await self.failure(error) from error


class Gvisor(Backend):
    name, package = "gvisor", "runsc"
    machine_versions = ("3", "4")  # 4 has a mount for datasets
    dataset_format = "tree"
    shares_memory = False

    @classmethod
    async def install(
        cls, tools: Artifact, mode: Mode, settings: Settings, progress: Progress, *, download: bool
    ) -> Self:
        backend = await super().install(tools, mode, settings, progress, download=download)
        if backend.version.rpartition("-")[0] not in TESTED_VERSIONS:
            raise HostError(
                f"Debian's runsc is now {backend.version}, and this warmcell was tested only with "
                f"{', '.join(TESTED_VERSIONS)}; upgrade warmcell, or choose another `backend`"
            )
        return backend

    def most_stored_mib(self, size: Size) -> int:
        """/workspace is in a file of its own, twice on the disk while that is updated, and in a snapshot."""
        return size.memory_mib + 4 * size.disk_mib

    def check(self, size: Size, disks: tuple[Path, Path], state: MachineState) -> None:
        layout = Layout.of(size)
        with contextlib.ExitStack() as stack:
            only_list = (extent for extent in state.pages if extent[0] >= layout.left_out)
            disk_pages.check(save_restore.in_memory(only_list, stack), layout, disks)

    async def boot(self, hardware: Hardware, initrd: Path) -> Machine:
        for path in (hardware.memory, *hardware.disks):
            path.chmod(0o600)  # the guest keeps these modes, and anyone there can try a file through /proc
        async with self._launched(hardware, initrd) as machine:
            await machine.boot()
            return machine

    async def restore(self, hardware: Hardware, state: MachineState) -> Machine:
        async with self._launched(hardware, None) as machine:
            await machine.make_ready(state)
            return machine

    @contextlib.asynccontextmanager
    async def _launched(self, hardware: Hardware, initrd: Path | None) -> AsyncIterator[GvisorMachine]:
        """It is killed if the block fails."""
        with contextlib.ExitStack() as ours:
            launched = await launch(self.tools, hardware, initrd, ours, has_slots=self.machine_version != "3")
            machine = GvisorMachine(launched, hardware, ours.pop_all())
        try:
            yield machine
        except BaseException:
            await machine.kill()
            raise


def _family(ancestor: int) -> list[int]:
    family = [ancestor]
    for pid in family:
        with contextlib.suppress(OSError):
            for path in Path(f"/proc/{pid}/task").glob("*/children"):
                family += map(int, path.read_text().split())
    return family
