"""The state folder, which one process holds at a time.

state.sqlite       a Record of each kernel, as JSON
kernels/ID/        its disks and snapshot, and a folder like that for each checkpoint
"""

import asyncio
import concurrent.futures
import contextlib
import fcntl
import os
import shutil
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from warmcell import waiting
from warmcell.errors import HostError, IntegrityError
from warmcell.fleet import database
from warmcell.fleet.policy import Policy
from warmcell.image import hostkey
from warmcell.kernel import memento as mementos
from warmcell.kernel.memento import Memento
from warmcell.machine import scratch


class Checkpoint(msgspec.Struct, frozen=True):
    folder: str
    created: float
    stored_bytes: int
    memento: Memento


class Session(msgspec.Struct):
    """One of Jupyter's: a name for a kernel."""

    id: str
    owner: str
    path: str
    name: str
    type: str


class Record(msgspec.Struct):
    id: str
    owner: str
    image: str
    template: str
    created: float
    policy: Policy
    env: bytes = b""  # sealed
    share_with: str | None = None
    memento: Memento | None = None  # void unless its snapshot is there
    memory_lost: bool = False  # and no client had been told when it was suspended
    cpu_seconds: float = 0  # of the VMMs that have ended
    asleep_since: float | None = None
    checkpoints: dict[str, Checkpoint] = {}
    sessions: list[Session] = []
    listeners: list[str] = []  # sessions that were waiting for a frozen cell's output
    interrupted: bool = False  # frozen in a cell by a gateway that was stopping


class Store:
    def __init__(self, folder: Path, home: Path) -> None:
        self.folder = scratch.private_folder(folder, "state_dir")
        self._kernels = scratch.private_folder(folder / "kernels", "state_dir")
        self._cipher = AESGCM(hostkey.derive(home, b"env"))
        self._writer = concurrent.futures.ThreadPoolExecutor(1)  # so writes land in the order they were made
        with contextlib.ExitStack() as stack, database.reporting(self.folder):
            try:
                stack.enter_context(scratch.locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
            except BlockingIOError:
                raise HostError(
                    f"another gateway is using {folder}; stop it, or choose another --state-dir"
                ) from None
            self._database = stack.enter_context(contextlib.closing(database.connect(folder)))
            self._held = stack.pop_all()

    def close(self) -> None:
        self._writer.shutdown()
        self._held.close()

    def folder_of(self, kernel_id: str) -> Path:
        return self._kernels / kernel_id

    def load(self) -> list[Record]:
        """Every record. What none of them names was left by a process that was killed, and is removed."""
        with database.reporting(self.folder):
            rows = self._database.execute("SELECT record FROM kernels ORDER BY rowid").fetchall()
            records = [msgspec.json.decode(row, type=Record) for (row,) in rows]
        _keep_only(self._kernels, {record.id for record in records})
        for record in records:
            folder = scratch.private_folder(self.folder_of(record.id), "state_dir")
            if record.memento and not record.memento.path(folder).exists():
                record.memento = record.asleep_since = None
            snapshot = [record.memento.path(folder).name] if record.memento else []
            checkpoints = [checkpoint.folder for checkpoint in record.checkpoints.values()]
            _keep_only(folder, {mementos.DISK, mementos.SPARE, *snapshot, *checkpoints})
        return records

    async def save(self, record: Record, after: Path | None = None) -> None:
        """`after` is a folder whose files must be safely on disk before the record speaks of them."""
        if after:  # not on the writer's thread, where everyone's records would wait for it
            with database.reporting(self.folder):
                files = [path for path in after.iterdir() if path.is_file()]
                await waiting.in_thread(mementos.sync, *files, after, after.parent)
        upsert = "INSERT INTO kernels VALUES (?, ?) ON CONFLICT DO UPDATE SET record = excluded.record"
        await self._write(upsert, record.id, msgspec.json.encode(record).decode())

    async def delete(self, kernel_id: str) -> None:
        await self._write("DELETE FROM kernels WHERE id = ?", kernel_id)

    def seal(self, kernel_id: str, env: dict[str, str]) -> bytes:
        nonce = os.urandom(12)
        return (
            nonce + self._cipher.encrypt(nonce, msgspec.json.encode(env), kernel_id.encode()) if env else b""
        )

    def unseal(self, record: Record) -> dict[str, str]:
        try:
            plain = record.env and self._cipher.decrypt(record.env[:12], record.env[12:], record.id.encode())
        except InvalidTag:
            raise IntegrityError(
                f"the kernels in {self.folder} belong to another host key; use the `home` that made them"
            ) from None
        return msgspec.json.decode(plain or b"{}", type=dict[str, str])

    async def _write(self, statement: str, *values: str) -> None:
        written = asyncio.wrap_future(self._writer.submit(self._database.execute, statement, values))
        with database.reporting(self.folder):
            await waiting.uninterrupted(asyncio.wait_for(written, None))


def _keep_only(folder: Path, names: set[str]) -> None:
    for name in set(os.listdir(folder)) - names:
        (shutil.rmtree if (folder / name).is_dir() else os.unlink)(folder / name)
