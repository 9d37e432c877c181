"""What the routes for saved states and datasets take and give, and the limits on them."""

import re
from typing import Annotated, Literal

import msgspec

from warmcell.errors import InvalidInput

Kind = Literal["states", "datasets"]

NOUNS: dict[Kind, str] = {"states": "saved state", "datasets": "dataset"}
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
NAME_RULE = "up to 63 letters, digits, dots, dashes and underscores, beginning with a letter or a digit"
STATE_PREFIX = "state-"  # of a saved state's kernelspec
MAX_DATASET_BYTES = 1000 << 30
MAX_DATASET_ENTRIES = 2_000_000


class EntryModel(msgspec.Struct):
    name: str
    owner: str
    created_at: str
    stored_bytes: int
    shared: bool  # with every owner


class StateModel(EntryModel):
    image: str
    backend: str
    size: dict[str, int]
    datasets: list[str]
    shares_memory: bool  # among the kernels that start from it; or else each gets a copy
    warnings: list[str]
    kernel: str | None = None  # the id of the one that was saved, which may have gone


class DatasetModel(EntryModel):
    files: int
    size_bytes: int


class NewState(msgspec.Struct, forbid_unknown_fields=True):
    name: str

    def __post_init__(self) -> None:
        checked_name(self.name)


class StateQuery(msgspec.Struct):
    usable: bool = False  # for an admin: only those that its own kernels can start from


class OwnerQuery(msgspec.Struct):
    owner: Annotated[str, msgspec.Meta(max_length=128)] | None = None  # for an admin: whose it is


class Sharing(msgspec.Struct, forbid_unknown_fields=True):
    shared: bool


def checked_name(name: str) -> str:
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise InvalidInput(f"{str(name)[:100]!r} cannot name a saved state or a dataset; use {NAME_RULE}")
    return name
