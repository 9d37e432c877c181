"""The state folder, which one process holds at a time.

kernels/ID/        a kernel's manifest, disks and snapshot, and a folder like that for each checkpoint
state.sqlite       tokens, and a copy of each manifest's record
set-aside/         what was found damaged or unexplained; see `recovery`

A folder is deleted only if it is marked as disposable, which says that its kernel has not yet been
acknowledged, or is being deleted. Being unknown is never a reason.
"""

import asyncio
import concurrent.futures
import contextlib
import fcntl
import logging
import os
from collections.abc import Callable
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from warmcell._util import aio, scratch
from warmcell.bundle import folders, layout, manifest
from warmcell.bundle.records import Record
from warmcell.errors import HostError, IntegrityError, on_host
from warmcell.manager.index import Index
from warmcell.manager.recovery import Recovery
from warmcell.storage import hostkey

log = logging.getLogger(__name__)


class Store:
    def __init__(self, folder: Path, home: Path, *, durable: bool = True) -> None:
        """If it is not `durable`, the folder goes with this process, and so nothing is recorded in it."""
        self.folder = scratch.private_folder(folder, "state_dir")
        self.durable = durable
        self.is_whole = True  # whether every kernel in it could be loaded
        self._kernels = scratch.private_folder(folder / "kernels", "state_dir")
        self._cipher = AESGCM(hostkey.derive(home, b"env"))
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

    def folder_of(self, kernel_id: str) -> Path:
        return self._kernels / kernel_id

    def load(self) -> list[Record]:
        """Every kernel that can be read, oldest first. The rest are logged, and left as they are."""
        if not self.durable:
            return []
        recovery = Recovery(self.folder, self._kernels, self._index)
        with on_host(f"read the state in {self.folder}"):
            records = recovery.run()
        self.is_whole = not recovery.unread
        return records

    def make_folder(self, kernel_id: str) -> None:
        """Until the kernel's first `save`, its folder is disposable."""
        with on_host("make the kernel's folder"):
            folders.make(self.folder_of(kernel_id))

    async def save(self, record: Record, *, with_files: bool = False) -> None:
        """`with_files` puts the folder's files safely on disk, before the record speaks of them."""

        def write(encoded: bytes) -> None:
            manifest.write(folder, encoded)
            folders.commit(folder)
            self._index.put(record.id, encoded)

        folder = self.folder_of(record.id)
        if self.durable:
            with on_host("record the kernel"):
                if with_files:  # not on the writer's thread, where everyone's records would wait for it
                    await aio.in_thread(layout.sync_files, folder)
                await self._in_order(write, msgspec.json.encode(record))

    async def delete(self, kernel_id: str) -> None:
        """Remove a kernel's files and its record. It needs no room on the disk."""
        folder = self.folder_of(kernel_id)

        def condemn() -> None:
            with contextlib.suppress(OSError):
                folders.condemn(folder)
            if self.durable:
                self._index.remove(kernel_id)

        await self._in_order(condemn)
        try:
            await aio.in_thread(folders.remove, folder)
        except OSError as error:
            log.warning("%s is left for the next start to remove: %s", folder, error)

    def seal(self, kernel_id: str, env: dict[str, str]) -> bytes:
        nonce = os.urandom(12)
        return (
            nonce + self._cipher.encrypt(nonce, msgspec.json.encode(env), kernel_id.encode()) if env else b""
        )

    def unseal(self, record: Record) -> dict[str, str]:
        try:
            plain = record.env and self._cipher.decrypt(record.env[:12], record.env[12:], record.id.encode())
        except (InvalidTag, ValueError):
            raise IntegrityError(
                "its `env` is damaged, or belongs to another host key; use the `home` that made it"
            ) from None
        return msgspec.json.decode(plain or b"{}", type=dict[str, str])

    async def _in_order(self, function: Callable[..., None], *arguments: object) -> None:
        done = asyncio.wrap_future(self._writer.submit(function, *arguments))
        await aio.uninterrupted(asyncio.wait_for(done, None))
