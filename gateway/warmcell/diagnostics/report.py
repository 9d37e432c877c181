"""What `doctor` and `verify` find."""

from collections.abc import Awaitable
from typing import Literal

import msgspec

from warmcell.errors import WarmcellError


class Check(msgspec.Struct):
    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str


async def attempt(name: str, check: Awaitable[str]) -> Check:
    """`check` returns what it found in order, or raises what it did not."""
    try:
        return Check(name, "ok", await check)
    except WarmcellError as error:
        return Check(name, "fail", str(error))


class Report(msgspec.Struct):
    ok: bool
    backend: str | None
    accelerator: str | None
    transport: str | None
    image: str
    checks: list[Check]

    @classmethod
    def of(cls, checks: list[Check], image: str, backend: dict[str, str]) -> "Report":
        ok = all(check.status != "fail" for check in checks)
        return cls(
            ok, backend.get("backend"), backend.get("accelerator"), backend.get("transport"), image, checks
        )
