"""Tables and charts as data, beside their usual forms, for the requests that ask. A notebook's do not."""

import contextlib
import datetime
import math
import sys
from collections.abc import Callable
from typing import Any

from IPython.core.formatters import BaseFormatter

from warmcell_guest.python import pictures
from warmcell_guest.shared import extensions

MAX_ROWS = MAX_COLUMNS = 100
MAX_TEXT = 500


def install(shell: Any) -> None:
    def wanted() -> object:
        return shell.kernel.get_parent().get("metadata", {}).get(extensions.WANTS_DATA)

    def is_wanted() -> bool:
        return wanted() is True

    def watch_for_e2b() -> None:
        if wanted() == "e2b":
            from warmcell_guest.python.e2b import forms

            shell.events.unregister("pre_execute", watch_for_e2b)
            forms.install(shell, lambda: wanted() == "e2b")

    tables = [("pandas", "DataFrame"), ("pandas", "Series"), ("pandas.io.formats.style", "Styler")]
    formatters = shell.display_formatter.formatters
    formatters[extensions.TABLE] = Formatter(shell, is_wanted, tables, _table)
    formatters[extensions.CHARTS] = Formatter(shell, is_wanted, [("matplotlib.figure", "Figure")], _charts)
    pictures.install(shell, lambda: bool(wanted()))
    shell.events.register("pre_execute", watch_for_e2b)


class Formatter(BaseFormatter):
    """`classes` are named with their modules, which are not imported until the user does so."""

    def __init__(
        self,
        shell: Any,
        is_wanted: Callable[[], bool],
        classes: list[tuple[str, str]],
        describe: Callable[[Any], object],
    ) -> None:
        super().__init__(parent=shell.display_formatter)
        self._is_wanted, self._classes, self._describe = is_wanted, classes, describe

    def __call__(self, value: object) -> object:
        kinds = tuple(getattr(sys.modules.get(module), name, ()) for module, name in self._classes)
        if isinstance(value, kinds) and self._is_wanted():
            with contextlib.suppress(Exception):  # the usual forms must come through, whatever the value
                return self._describe(value)
        return None


def plain(value: Any, max_text: int = MAX_TEXT) -> object:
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
    return text[:max_text].encode(errors="replace").decode() + "…" * (len(text) > max_text)


def _charts(figure: Any) -> object:
    from warmcell_guest.python import charts

    return charts.of(figure)


def _unstyled(styler: Any) -> Any:
    """The values of the rows and columns that a Styler does not hide."""
    hidden = set(styler.hidden_rows), set(styler.hidden_columns)
    rows, columns = ([at for at in range(styler.data.shape[n]) if at not in hidden[n]] for n in (0, 1))
    frame = styler.data.iloc[rows, columns]
    return frame.reset_index(drop=True) if all(styler.hide_index_) else frame


def _table(frame: Any) -> dict[str, object]:
    frame = frame if hasattr(type(frame), "iloc") else _unstyled(frame)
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
