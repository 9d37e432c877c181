"""What the checks of `warmcell verify` work with: new kernels, and cells to run in them."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from warmcell._util import scratch, text
from warmcell.errors import GuestError, WarmcellError
from warmcell.image.template import Template
from warmcell.kernel.execute import execute
from warmcell.kernel.kernel import Kernel
from warmcell.protocol.message import decode

T = TypeVar("T")

TIMEOUT = 240.0


class Breach(WarmcellError):
    """A guard did not hold."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Breach(otherwise)


class Harness:
    """Starts kernels for a check.

    `canary` is in our environment and in `canary_file`, for as long as the block lasts.
    """

    def __init__(self, template: Template, canary: str, canary_file: Path) -> None:
        self.template = template
        self.canary = canary
        self.canary_file = canary_file

    def kernel(self) -> Kernel:
        return Kernel(self.template)

    async def look(self, code: str, shape: type[T]) -> T:
        """What a probe finds in a new kernel."""
        async with self.kernel() as kernel:
            return await look(kernel, code, shape)


@contextlib.contextmanager
def harness(template: Template) -> Iterator[Harness]:
    os.environ["VERIFY_CANARY"] = canary = f"canary_{secrets.token_hex(8)}"
    try:
        with scratch.folder(template.home) as folder:
            (folder / "canary").write_text(canary)
            yield Harness(template, canary, folder / "canary")
    finally:
        del os.environ["VERIFY_CANARY"]


async def look(kernel: Kernel, code: str, shape: type[T]) -> T:
    """The value of a probe's last line."""
    *steps, last = code.strip().splitlines()
    report = f"print(__import__('json').dumps(({last})))"
    execution = await execute(kernel, "\n".join([*steps, report]), timeout=TIMEOUT)
    if error := execution.error:
        raise GuestError(text.one_line(f"the probe failed: {error.name}: {error.value}"))
    return decode(execution.stdout.encode(), shape, "the probe's answer")
