"""A suspended kernel's memory on disk: compressed, encrypted and authenticated.

    "warmcell snapshot 2\\n"  salt(32)  record*
    record = length(4)  AES-256-GCM( zstd( content ) )

The records hold, in order: the device state; a count; that many pieces of the messages that were still on
their way to the guest, in MessagePack; batches of pages, as offset(8) length(4) bytes ...; and nothing.
Version 1 has neither the count nor the messages.

The key comes from the kernel's data key (in version 1, the host key), the salt, and the ids of the kernel
and its template. A record's nonce is its number and the last is empty, so none can be moved, dropped or
added. The manifest names the salt, so one of the kernel's own earlier snapshots is refused too.
"""

import contextlib
import dataclasses
import itertools
import os
import struct
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
import zstandard
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from warmcell._util import parallel
from warmcell._util.sparse import MAX_EXTENT, Extent
from warmcell._util.units import MIB
from warmcell.errors import IntegrityError
from warmcell.machine.base import MAX_DEVICE_STATE, MachineState
from warmcell_guest.shared.wire import Lane, Parts

FORMAT, FORMAT_1 = b"warmcell snapshot 2\n", b"warmcell snapshot 1\n"

Unsent = list[tuple[Lane, Parts]]

_LENGTH = struct.Struct("!I")
_EXTENT = struct.Struct("!QI")
_MAX_RECORD = 2 * MAX_DEVICE_STATE
_MOST_CACHED = 64 * MIB


@dataclasses.dataclass(frozen=True)
class Contents(MachineState):
    """A stopped VM, and the messages that it has yet to be given."""

    unsent: Unsent = dataclasses.field(default_factory=list)
    close: Callable[[], None] = lambda: None  # the file, if not all of the pages were wanted


@dataclasses.dataclass(frozen=True)
class SnapshotFile:
    """A suspended kernel's encrypted memory file. Its methods block."""

    path: Path
    derive: Callable[[bytes], bytes]  # gives a key for a purpose
    kernel_id: str
    template_id: str
    salt: bytes
    is_shared: bool = False  # a base or a saved state's disk, and not one kernel's own

    def write(self, state: MachineState, unsent: Unsent | None = None) -> int:
        """Returns the size of the file. If it fails, there is no file."""

        def seal(numbered: tuple[int, bytes]) -> bytes:
            number, record = numbered
            return cipher.encrypt(number.to_bytes(12), zstandard.compress(record, level=1), FORMAT)

        cipher = self._cipher()
        pieces = _pieces(msgspec.msgpack.encode(unsent or []))
        records = itertools.chain(
            [state.devices, _LENGTH.pack(len(pieces))], pieces, _batches(state.pages), [b""]
        )
        try:
            with (
                open(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file,
                contextlib.closing(parallel.ordered_map(seal, enumerate(records))) as sealed_records,
            ):
                cached = file.write(FORMAT + self.salt)
                for sealed in sealed_records:
                    cached += file.write(_LENGTH.pack(len(sealed)) + sealed)
                    if cached > _MOST_CACHED:
                        _uncache(file)
                        cached = 0
                return file.tell()
        except BaseException:
            self.path.unlink(missing_ok=True)
            raise

    def read(self) -> Contents:
        """Reading the pages raises IntegrityError at the first record that is not as it was written."""
        records = self._records()
        devices, count = next(records), int.from_bytes(next(records))
        packed = b"".join(itertools.islice(records, count))
        unsent = msgspec.msgpack.decode(packed, type=Unsent) if packed else []
        pages = (extent for record in records for extent in _extents(record))
        return Contents(devices, pages, unsent, records.close)

    def verify(self) -> None:
        """Read all of it, for the IntegrityError that a resume would meet."""
        for _ in self._records():
            pass

    def _records(self) -> Generator[bytes, None, None]:
        """As the current version has them."""

        def unseal(numbered: tuple[int, bytes]) -> bytes:
            number, sealed = numbered
            try:
                return zstandard.decompress(cipher.decrypt(number.to_bytes(12), sealed, version))
            except InvalidTag:
                raise self._refusal("it has been changed or cut short") from None

        cipher = self._cipher()
        with self._open() as file:
            version = file.read(len(FORMAT))
            if version not in (FORMAT, FORMAT_1):
                raise self._refusal("it is not a snapshot in a format that this warmcell reads")
            if file.read(len(self.salt)) != self.salt:
                raise self._refusal("it is not the one that this kernel last wrote")
            stored = _stored_records(file)
            with contextlib.closing(parallel.ordered_map(unseal, enumerate(stored))) as records:
                for number, record in enumerate(records):
                    if number and not record:
                        if self._has_more(records):
                            raise self._refusal("something has been added to it")
                        return
                    yield record
                    if version == FORMAT_1 and not number:
                        yield _LENGTH.pack(0)
            raise self._refusal("it has been changed or cut short")

    @staticmethod
    def _has_more(records: Iterator[bytes]) -> bool:
        try:
            return next(records, None) is not None
        except IntegrityError:
            return True

    def _open(self) -> BinaryIO:
        try:
            return self.path.open("rb")
        except FileNotFoundError:
            raise self._refusal("it is missing") from None

    def _cipher(self) -> AESGCM:
        purpose = b"\0".join([b"snapshot", self.kernel_id.encode(), self.template_id.encode(), self.salt])
        return AESGCM(self.derive(purpose))

    def _refusal(self, cause: str) -> IntegrityError:
        if self.is_shared:
            return IntegrityError(
                f"{self.path} is refused: {cause}. Put the original back; "
                "or save its state again, and restart any kernel that cannot resume"
            )
        return IntegrityError(
            f"the snapshot of kernel {self.kernel_id} is refused: {cause}. "
            "Put the original back, or restart the kernel, which keeps its files"
        )


def _stored_records(file: BinaryIO) -> Iterator[bytes]:
    while length := file.read(_LENGTH.size):
        yield file.read(min(int.from_bytes(length), _MAX_RECORD))


def _uncache(file: BinaryIO) -> None:
    """The page cache would otherwise take as much memory as the suspend is to free."""
    os.fdatasync(file.fileno())
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _pieces(data: bytes) -> list[bytes]:
    return [data[start : start + MAX_EXTENT] for start in range(0, len(data), MAX_EXTENT)]


def _batches(pages: Iterable[Extent]) -> Iterator[bytes]:
    """Most extents are one page, which is too little to compress well."""
    batch: list[bytes] = []
    size = 0
    for offset, data in pages:
        batch += _EXTENT.pack(offset, len(data)), data
        size += _EXTENT.size + len(data)
        if size >= MAX_EXTENT:
            yield b"".join(batch)
            batch, size = [], 0
    if batch:
        yield b"".join(batch)


def _extents(batch: bytes) -> Iterator[Extent]:
    position = 0
    while position < len(batch):
        offset, length = _EXTENT.unpack_from(batch, position)
        position += _EXTENT.size + length
        yield offset, batch[position - length : position]
