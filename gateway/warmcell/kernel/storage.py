"""A KernelProcess's files: it writes snapshots to them, and makes Machines from them."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from warmcell._util import aio
from warmcell._util.sparse import Extent
from warmcell._util.units import MIB
from warmcell.bundle import bases, layout
from warmcell.bundle.bases import Base
from warmcell.bundle.keys import DataKey
from warmcell.bundle.layout import DISK, SECOND_DISK, SnapshotInfo
from warmcell.bundle.saved_state import SavedState
from warmcell.errors import IntegrityError
from warmcell.image.template import Template
from warmcell.kernel import shared_memory
from warmcell.kernel.shared_memory import SharedMemory
from warmcell.machine.base import Machine, MachineState
from warmcell.storage import hostkey

if TYPE_CHECKING:
    from warmcell.bundle.snapshot_file import Contents, SnapshotFile, Unsent

WORTH_SHARING = 128 * MIB  # a base has a copy of the template's memory too


class Storage:
    """With a `base`, the guest's pages are changes to that, and otherwise to the template."""

    def __init__(self, key: DataKey, template: Template, folder: Path, snapshot: SnapshotInfo | None) -> None:
        self.used_disk = snapshot.used_disk if snapshot else (folder / DISK).exists()
        self.base = Base.unseal(snapshot.base, key) if snapshot and snapshot.base else None
        self.base_for_forks: Base | None = None  # while it is suspended: all of its memory
        self.memory: SharedMemory | None = None  # the base's, while a machine maps it
        self._key = key
        self._template = template
        self._folder = folder

    async def clone(self, datasets: Sequence[Path]) -> Machine:
        """A machine from the template, with a new disk unless the kernel has one."""

        def prepare_disks() -> None:
            layout.discard_snapshots(self._folder)
            bases.discard(self._folder)
            for name in [SECOND_DISK] if self.used_disk else [DISK, SECOND_DISK]:
                self._template.make_disk(self._folder / name)

        await aio.in_thread(prepare_disks)
        return await self._template.restore(self._disks, datasets=datasets)

    async def clone_state(self, state: SavedState, datasets: Sequence[Path]) -> Machine:
        self.used_disk = state.used_disk
        await aio.in_thread(state.unpack_disks, self._folder)
        if not self._template.backend.shares_memory:
            file = state.base.file(state.folder, self._template.id)
            with contextlib.closing(await aio.in_thread(file.read)) as contents:
                return await self.restore(contents, datasets)
        await aio.in_thread(bases.link, state.base.id, state.folder, self._folder)
        return await self.restore_base(state.base, datasets)

    async def restore(self, state: MachineState, datasets: Sequence[Path]) -> Machine:
        if not self.base:
            return await self._template.restore(self._disks, state, datasets)
        memory = await shared_memory.of(self.base, self._folder, self._template)
        machine = await self._template.restore(self._disks, state, datasets, memory.descriptor)
        self.memory = memory
        return machine

    async def restore_base(self, base: Base, datasets: Sequence[Path]) -> Machine:
        """A machine that is as a base in the folder has it. If this succeeds, that is the kernel's base."""
        memory = await shared_memory.of(base, self._folder, self._template)
        state = MachineState(memory.devices)
        machine = await self._template.restore(self._disks, state, datasets, memory.descriptor)
        self.base, self.memory = base, memory
        return machine

    def is_worth_sharing(self, own_bytes: int) -> bool:
        """Whether a new base would spare forks more than it costs."""
        least = max(WORTH_SHARING, self.memory.size / 2 if self.memory else 0)
        return self._template.backend.shares_memory and own_bytes > least

    async def write_base(self, state: MachineState, folder: Path) -> Base:
        """A new base in `folder`, of all that the guest has beyond its template."""

        def write() -> int:
            with contextlib.ExitStack() as stack:
                pages = state.pages
                if self.base:
                    old = self.base.file(self._folder, template.id).read()
                    stack.callback(old.close)
                    pages = bases.merged(pages, old.pages, template.size.memory_mib * MIB)
                return base.file(folder, template.id).write(MachineState(state.devices, pages))

        base, template = Base(), self._template
        return dataclasses.replace(base, size=await aio.in_thread(write))

    async def discard_unused_bases(self) -> None:
        await aio.in_thread(lambda: bases.discard(self._folder, but=[self.base, self.base_for_forks]))

    async def write(
        self, state: MachineState, unsent: "Unsent", folder: Path, key: DataKey, base: Base | None
    ) -> SnapshotInfo:
        """A snapshot in `folder`, for the kernel that has `key`. The caller fills in Jupyter's part."""
        salt, page_bytes = os.urandom(32), 0

        def counted(pages: Iterable[Extent]) -> Iterator[Extent]:
            nonlocal page_bytes
            for offset, data in pages:
                page_bytes += len(data)
                yield offset, data

        disk_sizes = layout.disk_sizes(self._folder)
        if base and folder != self._folder:
            await aio.in_thread(bases.link, base.id, self._folder, folder)
        file = self._file(folder, key.kernel_id, key.derive, salt)
        size = await aio.in_thread(file.write, MachineState(state.devices, counted(state.pages)), unsent)
        return SnapshotInfo(
            template=self._template.id,
            salt=salt,
            size=size,
            used_disk=self.used_disk,
            session="",
            pending={},
            comms={},
            disk_sizes=disk_sizes,
            has_data_key=True,
            base=base.seal(key) if base else None,
            page_bytes=page_bytes,
        )

    async def read(self, snapshot: SnapshotInfo) -> "Contents":
        def read() -> "Contents":
            layout.install(snapshot, self._folder)
            layout.check_disks(snapshot, self._folder)
            return self._stored(self._folder, snapshot).read()

        self._require_template(snapshot)
        return await aio.in_thread(read)

    async def check(self, snapshot: SnapshotInfo, folder: Path) -> None:
        """Refuse a copy of this kernel, in `folder`, that could not be resumed."""
        self._require_template(snapshot)
        await self._template.verify()
        await aio.in_thread(layout.check_disks, snapshot, folder)
        disks, backend = _disks_in(folder, snapshot.used_disk), self._template.backend
        with contextlib.closing(await aio.in_thread(self._stored(folder, snapshot).read)) as contents:
            await aio.in_thread(backend.check, self._template.size, disks, contents)
        if snapshot.base:
            await aio.in_thread(Base.unseal(snapshot.base, self._key).file(folder, self._template.id).verify)

    @property
    def _disks(self) -> tuple[Path, Path]:
        return _disks_in(self._folder, self.used_disk)

    def _require_template(self, snapshot: SnapshotInfo) -> None:
        if snapshot.template != self._template.id:
            raise IntegrityError(
                f"kernel {self._key.kernel_id} needs the template {snapshot.template}, which is missing "
                "or was made for another processor. Put it back, or restart the kernel, which keeps its files"
            )

    def _stored(self, folder: Path, snapshot: SnapshotInfo) -> "SnapshotFile":
        from_host_key = functools.partial(hostkey.derive, self._template.home)
        derive = self._key.derive if snapshot.has_data_key else from_host_key
        return self._file(folder, self._key.kernel_id, derive, snapshot.salt)

    def _file(
        self, folder: Path, kernel_id: str, derive: Callable[[bytes], bytes], salt: bytes
    ) -> "SnapshotFile":
        from warmcell.bundle.snapshot_file import SnapshotFile  # its ciphers would slow every start

        return SnapshotFile(layout.snapshot_path(folder, salt), derive, kernel_id, self._template.id, salt)


def _disks_in(folder: Path, used_disk: bool) -> tuple[Path, Path]:
    """Both disks, in the guest's order. Its Workspace says why there are two."""
    disk, second = folder / DISK, folder / SECOND_DISK
    return (second, disk) if used_disk else (disk, second)
