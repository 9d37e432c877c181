"""The output that clients had yet to read when a host gave their kernel up. The functions here block.

"warmcell unread 1\\n"  AES-256-GCM( MessagePack( {session: Inbox} ) )
"""

import os
from pathlib import Path

import msgspec

from warmcell.bundle import keys
from warmcell.bundle.keys import DataKey
from warmcell.protocol.message import Message

NAME = "unread"

_FORMAT = b"warmcell unread 1\n"


class Inbox(msgspec.Struct):
    missed: int  # messages that were dropped before these
    messages: list[Message]


def write(folder: Path, key: DataKey, inboxes: dict[str, Inbox]) -> None:
    sealed = keys.seal(key.derive(b"unread"), msgspec.msgpack.encode(inboxes), key.kernel_id)
    with open(os.open(folder / NAME, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(_FORMAT + sealed)


def take(folder: Path, key: DataKey) -> dict[str, Inbox]:
    """Read the file and remove it, so that no client gets a message twice."""
    sealed = (folder / NAME).read_bytes().removeprefix(_FORMAT)
    plain = keys.unseal(key.derive(b"unread"), sealed, key.kernel_id, "unread output")
    inboxes = msgspec.msgpack.decode(plain, type=dict[str, Inbox])
    (folder / NAME).unlink()
    return inboxes
