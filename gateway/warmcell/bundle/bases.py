"""A base snapshot: memory that many kernels start from, and that their own snapshots are changes to.

It is one encrypted file of the pages that differ from the template's. Each folder that needs it has a hard
link to it, so it lasts exactly as long as the last of them, and a bundle is whole by itself.

The functions here block.
"""

import contextlib
import dataclasses
import errno
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Self

from warmcell._util.sparse import PAGE, Extent
from warmcell.bundle import keys
from warmcell.bundle.keys import DataKey
from warmcell.bundle.layout import BASE_NAME, BaseInfo, base_path

if TYPE_CHECKING:
    from warmcell.bundle.snapshot_file import SnapshotFile


@dataclasses.dataclass(frozen=True)
class Base:
    key: DataKey = dataclasses.field(default_factory=lambda: DataKey(secrets.token_hex(16)))
    size: int = 0  # of its file

    @property
    def id(self) -> str:
        return self.key.kernel_id

    @classmethod
    def unseal(cls, info: BaseInfo, holder: DataKey) -> Self:
        secret = keys.unseal(holder.derive(b"base"), info.sealed_key, info.id, "base snapshot's key")
        return cls(DataKey(info.id, secret), info.size)

    def seal(self, holder: DataKey) -> BaseInfo:
        return BaseInfo(self.id, keys.seal(holder.derive(b"base"), self.key.secret, self.id), self.size)

    def file(self, folder: Path, template_id: str) -> "SnapshotFile":
        return self.sibling(base_path(folder, self.id), template_id)

    def sibling(self, path: Path, template_id: str) -> "SnapshotFile":
        """Another file under the same key, such as a saved state's disk."""
        from warmcell.bundle.snapshot_file import SnapshotFile  # its ciphers would slow every start

        salt = hashlib.sha256(path.name.encode()).digest()
        return SnapshotFile(path, self.key.derive, self.id, template_id, salt, is_shared=True)


def link(id: str, source: Path, target: Path) -> None:
    """Give the `target` folder the base that is in `source`."""
    try:
        os.link(base_path(source, id), base_path(target, id))
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EMLINK):
            raise
        shutil.copyfile(base_path(source, id), base_path(target, id))


def discard(folder: Path, *, but: Iterable[Base | None] = ()) -> None:
    """Let go of the folder's other bases. It does not fail."""
    kept = {base_path(folder, base.id).name for base in but if base}
    with contextlib.suppress(OSError):
        for name in set(filter(BASE_NAME.fullmatch, os.listdir(folder))) - kept:
            (folder / name).unlink()


def merged(upper: Iterable[Extent], lower: Iterable[Extent], size: int) -> Iterator[Extent]:
    """The pages of `upper`, and then those of `lower` that it does not have. `size` is that of the memory."""
    taken = bytearray(size // PAGE)
    for offset, data in upper:
        taken[offset // PAGE : (offset + len(data)) // PAGE] = b"\1" * (len(data) // PAGE)
        yield offset, data
    for offset, data in lower:
        flags, end = taken[offset // PAGE : (offset + len(data)) // PAGE] + b"\1", 0
        while (start := flags.find(0, end)) >= 0:
            end = flags.find(1, start)
            yield offset + start * PAGE, data[start * PAGE : end * PAGE]
