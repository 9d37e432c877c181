"""The state folder, which one process holds at a time.

kernels/ID/        a kernel's bundle: manifest, disks and snapshot, and a folder for each checkpoint
released/ID/       a bundle that has been given up, for another host to adopt
state.sqlite       tokens, and a copy of each manifest's record
set-aside/         what was found damaged or unexplained; see `recovery`

A folder is deleted only if it is marked as disposable, which says that its kernel has not yet been
acknowledged, or is being deleted. Being unknown is never a reason.
"""

import asyncio
import concurrent.futures
import contextlib
import fcntl
from collections.abc import Callable
from pathlib import Path

import msgspec

from warmcell._util import aio, scratch
from warmcell.bundle import folders, keys, layout, manifest
from warmcell.bundle.keys import DataKey
from warmcell.bundle.records import Record
from warmcell.errors import HostError, on_host
from warmcell.manager.index import Index
from warmcell.manager.recovery import Recovery
from warmcell.manager.store import Store
from warmcell.protocol.doors import Doors
from warmcell.storage import hostkey, pins


class DurableStore(Store):
    """A store whose kernels the next process finds."""

    def __init__(self, folder: Path, home: Path) -> None:
        super().__init__(folder)
        self._home = home
        self._released = folder / "released"
        self._is_whole = False  # whether every kernel in it has been read
        self._pinned = pins.pinned(home, self.folder)
        self._writer = concurrent.futures.ThreadPoolExecutor(1)  # so writes land in the order they were made
        with contextlib.ExitStack() as stack, on_host(f"use the state in {folder}"):
            try:
                stack.enter_context(scratch.locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
            except BlockingIOError:
                raise HostError(
                    f"another gateway is using {folder}; stop it, or choose another --state-dir"
                ) from None
            self._index = stack.enter_context(contextlib.closing(Index(folder)))
            self._held = stack.pop_all()

    def close(self) -> None:
        self._writer.shutdown()
        self._held.close()

    def load(self) -> list[Record]:
        """Every kernel that can be read, oldest first. The rest are logged, and left as they are."""
        recovery = Recovery(self.folder, self._kernels, self._index)
        with on_host(f"read the state in {self.folder}"):
            records = recovery.run()
        self._is_whole = not recovery.unread
        return records

    def pin(self, paths: list[Path]) -> None:
        if not self._pinned.issuperset(paths):
            pins.pin(self._home, self.folder, self._pinned | set(paths))
            self._pinned.update(paths)

    def pin_only(self, paths: set[Path]) -> None:
        """Drop the other pins, unless a bundle here that was not loaded may need them."""
        with contextlib.suppress(OSError, HostError):
            if self._is_whole and not any(self._released.glob("*")):
                pins.pin(self._home, self.folder, paths)

    def seal(self, record: Record, key: DataKey, env: dict[str, str]) -> None:
        record.key = key.wrap(self._home)
        record.env = keys.seal(key.derive(b"env"), msgspec.json.encode(env), record.id) if env else b""

    def unseal(self, record: Record) -> tuple[DataKey, dict[str, str]]:
        """A kernel's data key and its `env`. A record of release e38898d is given a key."""
        key = DataKey.unwrap(self._home, record.id, record.key) if record.key else DataKey(record.id)
        env_key = key.derive(b"env") if record.key else hostkey.derive_own(self._home, b"env")
        plain = keys.unseal(env_key, record.env, record.id, "`env`") if record.env else b"{}"
        env = msgspec.json.decode(plain, type=dict[str, str])
        if not record.key:
            self.seal(record, key, env)
        return key, env

    def seal_doors(self, record: Record, key: DataKey, doors: Doors) -> None:
        record.doors = (
            keys.seal(key.derive(b"doors"), msgspec.json.encode(doors), record.id) if doors else b""
        )

    def unseal_doors(self, record: Record, key: DataKey) -> Doors:
        plain = record.doors and keys.unseal(key.derive(b"doors"), record.doors, record.id, "list of doors")
        return msgspec.json.decode(plain or b"{}", type=Doors)

    async def save(self, record: Record, *, with_files: bool = False) -> None:
        def write(encoded: bytes) -> None:
            manifest.write(folder, encoded)
            folders.commit(folder)
            self._index.put(record.id, encoded)

        folder = self.folder_of(record.id)
        with on_host("record the kernel"):
            if with_files:  # not on the writer's thread, where everyone's records would wait for it
                await aio.in_thread(layout.sync_files, folder)
            record.generation += 1
            await self._in_order(write, msgspec.json.encode(record))

    async def delete(self, kernel_id: str) -> None:
        def condemn() -> None:
            with contextlib.suppress(OSError):
                folders.condemn(self.folder_of(kernel_id))
            self._index.remove(kernel_id)

        await self._in_order(condemn)
        await super().delete(kernel_id)

    async def move_out(self, kernel_id: str) -> Path:
        """Move a bundle to where no start of a host looks for one, and say where that is."""

        def move() -> None:
            self._index.remove(kernel_id)
            _move(self.folder_of(kernel_id), scratch.private_folder(self._released, "state_dir"))

        with on_host("release the kernel"):
            await self._in_order(move)
        return self._released / kernel_id

    async def move_in(self, bundle: Path) -> None:
        with on_host(f"move {bundle} into {self.folder}", "it must be on the same file system"):
            await self._in_order(_move, bundle, self._kernels)

    async def _in_order(self, function: Callable[..., None], *arguments: object) -> None:
        done = asyncio.wrap_future(self._writer.submit(function, *arguments))
        await aio.uninterrupted(asyncio.wait_for(done, None))


def _move(bundle: Path, parent: Path) -> None:
    bundle.rename(parent / bundle.name)
    layout.sync(parent, bundle.parent)
