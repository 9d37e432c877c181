"""The forms of a result that E2B's clients expect, beside the usual ones."""

import contextlib
import functools
import itertools
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from IPython.display import display

from warmcell_guest.python.formatters import Formatter, plain
from warmcell_guest.shared import extensions

MAX_VALUES = (
    100_000  # that a DataFrame, a list or a dict may have. A much larger one has only its usual forms
)
MAX_JSON = 4 << 20

_JSON = "application/json"


def install(shell: Any, is_wanted: Callable[[], bool]) -> None:
    formatters, figures = shell.display_formatter.formatters, [("matplotlib.figure", "Figure")]
    formatters[extensions.E2B_DATA] = Formatter(shell, is_wanted, [("pandas", "DataFrame")], _columns)
    formatters[extensions.E2B_CHART] = Formatter(shell, is_wanted, figures, _chart)
    usual = shell.display_formatter.format

    @functools.wraps(usual)
    def with_json(obj: object, include: Any = None, exclude: Any = None) -> tuple[Any, Any]:
        data, metadata = usual(obj, include=include, exclude=exclude)
        if data and isinstance(obj, dict | list) and is_wanted():
            with contextlib.suppress(TypeError, ValueError, RecursionError):  # JSON cannot hold it
                pieces = json.JSONEncoder(allow_nan=False).iterencode(obj)
                # A dict's item has four pieces. If they are cut short, what is left does not parse.
                if len(text := "".join(itertools.islice(pieces, 4 * MAX_VALUES))) <= MAX_JSON:
                    data = {_JSON: json.loads(text), **data}
        return data, metadata

    shell.display_formatter.format = with_json
    with contextlib.suppress(ImportError):
        _show_saved_images(is_wanted)


def _columns(frame: Any) -> dict[str, list[object]] | None:
    if frame.size > MAX_VALUES:
        return None
    return {
        str(plain(name)): [plain(value, sys.maxsize) for value in column.tolist()]
        for name, column in frame.items()
    }


def _chart(figure: Any) -> object:
    from warmcell_guest.python.e2b import charts

    return charts.of(figure)


def _show_saved_images(is_wanted: Callable[[], bool]) -> None:
    """An image that is saved under a name is a result too."""
    from PIL.Image import Image

    usual = Image.save

    @functools.wraps(usual)
    def save(image: Any, fp: Any, *arguments: Any, **options: Any) -> None:
        usual(image, fp, *arguments, **options)
        if isinstance(fp, str | os.PathLike) and is_wanted():
            display(image)

    Image.save = save  # type: ignore[method-assign,assignment]
