"""manifest.json, with which a kernel's folder describes itself. The functions here block.

{"version": 1, "sha256": of the next value's bytes, "kernel": a Record}
"""

import contextlib
import hashlib
import os
from pathlib import Path

import msgspec

from warmcell.bundle.records import Record
from warmcell.errors import IntegrityError

NAME = "manifest.json"
PARTIAL = "manifest.partial"
VERSION = 1


class Damaged(IntegrityError):
    """The manifest is not as it was written."""


class _Versioned(msgspec.Struct):
    version: int


class _Manifest(_Versioned):
    sha256: str
    kernel: msgspec.Raw


def write(folder: Path, record: bytes) -> None:
    """Replace the manifest, whole or not at all. Sync the folder to make that last."""
    manifest = _Manifest(VERSION, hashlib.sha256(record).hexdigest(), msgspec.Raw(record))
    try:
        with open(os.open(folder / PARTIAL, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(msgspec.json.encode(manifest))
            file.flush()
            os.fsync(file.fileno())
        os.replace(folder / PARTIAL, folder / NAME)
    except OSError:
        with contextlib.suppress(OSError):
            (folder / PARTIAL).unlink()
        raise


def read(folder: Path) -> Record:
    content = (folder / NAME).read_bytes()
    try:
        version = msgspec.json.decode(content, type=_Versioned).version
        if version > VERSION:
            raise IntegrityError(f"its manifest is in format {version}, from a later warmcell")
        manifest = msgspec.json.decode(content, type=_Manifest)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"its manifest is damaged ({error})") from error
    if hashlib.sha256(manifest.kernel).hexdigest() != manifest.sha256:
        raise Damaged("its manifest is damaged (the checksum is wrong)")
    return decode(bytes(manifest.kernel), folder)


def decode(record: bytes, folder: Path) -> Record:
    """A record from a manifest or from the database, which must be that of the kernel in `folder`."""
    try:
        decoded = msgspec.json.decode(record, type=Record)
    except (ValueError, RecursionError) as error:
        raise IntegrityError(f"its record cannot be read ({error})") from error
    if decoded.id != folder.name:
        raise IntegrityError(f"its record is that of kernel {decoded.id[:64]!r}")
    return decoded
