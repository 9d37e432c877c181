"""A saved state's files: a base snapshot and two disks, all encrypted. The functions here block."""

import contextlib
import dataclasses
from pathlib import Path

from warmcell._util import sparse
from warmcell.bundle.bases import Base
from warmcell.bundle.layout import DISK, SECOND_DISK
from warmcell.machine.base import MachineState

_SIZE = 8  # bytes. A disk's size takes the place of a snapshot's device state


@dataclasses.dataclass(frozen=True)
class SavedState:
    folder: Path
    template_id: str
    base: Base
    used_disk: bool
    comms: dict[str, str]

    def pack_disks(self, kernel_folder: Path) -> None:
        for name in (DISK, SECOND_DISK):
            disk = kernel_folder / name
            with contextlib.closing(sparse.read(disk)) as extents:
                content = MachineState(disk.stat().st_size.to_bytes(_SIZE), extents)
                self.base.sibling(self.folder / name, self.template_id).write(content)

    def unpack_disks(self, kernel_folder: Path) -> None:
        for name in (DISK, SECOND_DISK):
            with contextlib.closing(self.base.sibling(self.folder / name, self.template_id).read()) as disk:
                sparse.create(kernel_folder / name, int.from_bytes(disk.devices), disk.pages)
