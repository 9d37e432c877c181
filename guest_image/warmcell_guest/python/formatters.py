"""Tables and charts as data, beside their usual forms, for the requests that ask. A notebook's do not."""

import contextlib
import datetime
import math
import sys
from collections.abc import Callable
from typing import Any

from IPython.core.formatters import BaseFormatter
from IPython.core.interactiveshell import InteractiveShell

from warmcell_guest.shared import extensions

MAX_ROWS = MAX_COLUMNS = 100
MAX_TEXT = 500


def install(shell: InteractiveShell) -> None:
    from warmcell_guest.python import charts

    assert shell.display_formatter is not None
    shell.display_formatter.formatters[extensions.TABLE] = _Formatter(
        shell, "pandas", ("DataFrame", "Series"), _table
    )
    shell.display_formatter.formatters[extensions.CHARTS] = _Formatter(
        shell, "matplotlib.figure", ("Figure",), charts.of
    )


class _Formatter(BaseFormatter):
    def __init__(
        self, shell: Any, module: str, classes: tuple[str, ...], describe: Callable[[Any], object]
    ) -> None:
        super().__init__(parent=shell.display_formatter)
        self._kernel, self._module, self._classes, self._describe = shell.kernel, module, classes, describe

    def __call__(self, value: object) -> object:
        kinds = tuple(getattr(sys.modules.get(self._module), name, ()) for name in self._classes)
        if isinstance(value, kinds) and self._kernel.get_parent().get("metadata", {}).get(
            extensions.WANTS_DATA
        ):
            with contextlib.suppress(Exception):  # the usual forms must come through, whatever the value
                return self._describe(value)
        return None


def plain(value: Any) -> object:
    """A value that strict JSON can hold. What is missing, or not finite, is null."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.generic):
        value = str(value) if value.dtype.kind in "mM" else value.item()
    if value is None or type(value).__name__ in ("NAType", "NaTType", "MaskedConstant"):
        return None
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return value
    text = value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
    return text[:MAX_TEXT].encode(errors="replace").decode() + "…" * (len(text) > MAX_TEXT)


def _table(frame: Any) -> dict[str, object]:
    frame = frame.to_frame() if frame.ndim == 1 else frame
    shown = frame.iloc[:MAX_ROWS, :MAX_COLUMNS]
    index, columns = shown.index, [(name, column) for name, column in shown.items()]
    if index.names != [None] or index.tolist() != list(range(len(index))):  # it says more than the position
        levels = [
            ("index" if name is None else name, index.get_level_values(n))
            for n, name in enumerate(index.names)
        ]
        columns = levels + columns
    return {
        "columns": [{"name": str(plain(name)), "type": str(values.dtype)} for name, values in columns],
        "rows": [
            [plain(value) for value in row]
            for row in zip(*(values.tolist() for _, values in columns), strict=True)
        ],
        "total_rows": len(frame),
        "truncated": shown.shape != frame.shape,
    }
