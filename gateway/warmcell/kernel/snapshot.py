"""A suspended kernel's memory on disk: compressed, encrypted and authenticated.

    "warmcell snapshot 1\\n"  salt(32)  record*
    record = length(4)  AES-256-GCM( zstd( offset(8) length(4) bytes ... ) )

The key comes from the host key, the salt, and the ids of the kernel and its template. A record's nonce
is its number. The first record is the device state and the last is empty, so none can be moved, dropped
or added. The kernel remembers the salt, so one of its own earlier snapshots is refused too.
"""

import dataclasses
import itertools
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import zstandard
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from warmcell.errors import IntegrityError
from warmcell.image import hostkey
from warmcell.machine.base import MAX_DEVICE_STATE, State
from warmcell.machine.sparse import MAX_EXTENT, Extent
from warmcell_guest.wire import MIB

FORMAT = b"warmcell snapshot 1\n"

_LENGTH = struct.Struct("!I")
_EXTENT = struct.Struct("!QI")
_MAX_RECORD = 2 * MAX_DEVICE_STATE
_MOST_CACHED = 64 * MIB


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """Its methods block."""

    path: Path
    home: Path
    kernel_id: str
    template_id: str
    salt: bytes

    def write(self, state: State) -> int:
        """Returns the size of the file. If it fails, there is no file."""
        cipher, compressor = self._cipher(), zstandard.ZstdCompressor(level=1)
        try:
            with open(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                cached = file.write(FORMAT + self.salt)
                for number, record in enumerate(
                    itertools.chain([state.devices], _batches(state.pages), [b""])
                ):
                    sealed = cipher.encrypt(number.to_bytes(12), compressor.compress(record), FORMAT)
                    cached += file.write(_LENGTH.pack(len(sealed)) + sealed)
                    if cached > _MOST_CACHED:
                        _uncache(file)
                        cached = 0
                return file.tell()
        except BaseException:
            self.path.unlink(missing_ok=True)
            raise

    def read(self) -> State:
        """Reading the pages raises IntegrityError at the first record that is not as it was written."""
        records = self._records()
        return State(next(records), (extent for record in records for extent in _extents(record)))

    def _records(self) -> Iterator[bytes]:
        cipher, decompressor = self._cipher(), zstandard.ZstdDecompressor()
        with self._open() as file:
            if file.read(len(FORMAT)) != FORMAT:
                raise self._refusal("it is not a snapshot in a format that this warmcell reads")
            if file.read(len(self.salt)) != self.salt:
                raise self._refusal("it is not the one that this kernel last wrote")
            for number in itertools.count():
                length = min(int.from_bytes(file.read(_LENGTH.size)), _MAX_RECORD)
                try:
                    record = decompressor.decompress(
                        cipher.decrypt(number.to_bytes(12), file.read(length), FORMAT)
                    )
                except InvalidTag:
                    raise self._refusal("it has been changed or cut short") from None
                if number and not record:
                    break
                yield record
            if file.read(1):
                raise self._refusal("something has been added to it")

    def _open(self) -> BinaryIO:
        try:
            return self.path.open("rb")
        except OSError as error:
            raise self._refusal(f"it cannot be read ({error.strerror})") from error

    def _cipher(self) -> AESGCM:
        purpose = b"\0".join([b"snapshot", self.kernel_id.encode(), self.template_id.encode(), self.salt])
        return AESGCM(hostkey.derive(self.home, purpose))

    def _refusal(self, cause: str) -> IntegrityError:
        return IntegrityError(
            f"the snapshot of kernel {self.kernel_id} is refused: {cause}. "
            "Put the original back, or restart the kernel, which keeps its files"
        )


def _uncache(file: BinaryIO) -> None:
    """The page cache would otherwise take as much memory as the suspend is to free."""
    os.fdatasync(file.fileno())
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _batches(pages: Iterable[Extent]) -> Iterator[bytes]:
    """Most extents are one page, which is too little to compress well."""
    batch = bytearray()
    for offset, data in pages:
        batch += _EXTENT.pack(offset, len(data)) + data
        if len(batch) >= MAX_EXTENT:
            yield bytes(batch)
            batch.clear()
    if batch:
        yield bytes(batch)


def _extents(batch: bytes) -> Iterator[Extent]:
    position = 0
    while position < len(batch):
        offset, length = _EXTENT.unpack_from(batch, position)
        position += _EXTENT.size + length
        yield offset, batch[position - length : position]
