"""What `doctor` and `verify` find."""

from typing import Literal

import msgspec


class Check(msgspec.Struct):
    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str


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
