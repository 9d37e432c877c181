"""entry.json, with which a saved state or a dataset describes itself.

The fields' names are a stored format: add to them, and rename none.
"""

import os
from pathlib import Path

import msgspec

from warmcell.bundle.keys import WrappedKey
from warmcell.errors import IntegrityError
from warmcell.protocol.catalog import Kind

NAME = "entry.json"
VERSION = 1


class StateDetails(msgspec.Struct, frozen=True):
    image: str
    template: str
    backend: str
    size: dict[str, int]
    shares_memory: bool
    base_id: str
    base_bytes: int
    key: WrappedKey
    used_disk: bool
    comms: dict[str, str]
    datasets: dict[str, str]  # each one's id by its name, in the order of their slots
    warnings: list[str]
    keep_home: bool = False
    kernel: str | None = None  # the id of the one that was saved


class DatasetDetails(msgspec.Struct, frozen=True):
    files: int
    size_bytes: int


class Entry(msgspec.Struct, frozen=True):
    """It never changes. A new version under the same name is another entry."""

    id: str
    owner: str
    name: str
    created: float
    stored_bytes: int
    state: StateDetails | None = None
    dataset: DatasetDetails | None = None
    version: int = VERSION

    @property
    def kind(self) -> Kind:
        return "states" if self.state else "datasets"


class _Versioned(msgspec.Struct):
    version: int


def write(folder: Path, entry: Entry) -> None:
    with (folder / NAME).open("xb") as file:
        file.write(msgspec.json.encode(entry))
        file.flush()
        os.fsync(file.fileno())


def read(folder: Path) -> Entry:
    content = (folder / NAME).read_bytes()
    try:
        version = msgspec.json.decode(content, type=_Versioned).version
        if version > VERSION:
            raise IntegrityError(f"it is in format {version}, from a later warmcell")
        entry = msgspec.json.decode(content, type=Entry)
    except (ValueError, RecursionError) as error:
        raise IntegrityError(f"its {NAME} is damaged ({error})") from error
    if entry.id != folder.name or bool(entry.state) == bool(entry.dataset):
        raise IntegrityError(f"its {NAME} is damaged")
    return entry
