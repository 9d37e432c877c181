"""What the fields of a request may hold."""

import re
from typing import Annotated

import msgspec

Seconds = Annotated[float, msgspec.Meta(ge=0, lt=1e9)]
Timeout = Annotated[float, msgspec.Meta(gt=0, lt=1e9)]
Label = Annotated[str, msgspec.Meta(max_length=4096)]
Env = dict[
    Annotated[str, msgspec.Meta(pattern=r"^[^=\x00]+$")], Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$")]
]
Script = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$")]
PathText = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$", max_length=4096)]
Alias = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
Labels = Annotated[
    dict[
        Annotated[str, msgspec.Meta(min_length=1, max_length=64)],
        Annotated[str, msgspec.Meta(max_length=256)],
    ],
    msgspec.Meta(max_length=32),
]
Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]
Lifetime = Annotated[float, msgspec.Meta(ge=1, le=86_400)]  # of a token or a link, in seconds
Amount = Annotated[int, msgspec.Meta(ge=1, le=2**31)]

MAX_ENV = 128 * 1024

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def check_names(alias: str | None, labels: dict[str, str]) -> None:
    if any(_CONTROL.search(name) for name in (alias or "", *labels, *labels.values())):
        raise ValueError("an alias or a label cannot have a newline or another control character in it")
    if any("=" in key for key in labels):
        raise ValueError("a label's key cannot have = in it")


def check_env(env: dict[str, str] | None) -> None:
    if len(msgspec.json.encode(env)) > MAX_ENV:
        raise ValueError(f"`env` may hold {MAX_ENV // 1024} KiB; put larger values in a file")
