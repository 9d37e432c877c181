"""A matplotlib figure in the shapes of E2B's charts. `python.charts` does the reading."""

import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from matplotlib.patches import Wedge

from warmcell_guest.python import charts
from warmcell_guest.python.charts.legend import Legend
from warmcell_guest.python.charts.marks import Reader
from warmcell_guest.python.charts.scales import Scale
from warmcell_guest.python.charts.series import Series, floats
from warmcell_guest.python.formatters import plain

MAX_POINTS = 10_000  # of a line or a set of points. One with more is sampled evenly

Scales = dict[str, Scale]
Shape = dict[str, Any]

_UNIT = re.compile(r"\s\(([^()]*)\)|\[([^][]*)\]")
_TYPES = {
    "line": "line",
    "scatter": "scatter",
    "bar": "bar",
    "histogram": "bar",
    "pie": "pie",
    "box": "box_and_whisker",
}


def of(figure: Any) -> Shape | None:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        found = [_chart(axes) for axes in charts.plots_in(figure)[: charts.MAX_CHARTS]]
    if len(found) > 1:
        return {"type": "superchart", "title": _text(figure.get_suptitle()), "elements": found}
    return found[0] if found else None


def _chart(axes: Any) -> Shape:
    """Its type is that of its first series, and series of other types are left out."""
    unknown: Shape = {"type": "unknown", "title": _text(axes.get_title()), "elements": []}
    if axes.name != "rectilinear":
        return unknown
    scales = {"x": Scale(axes.xaxis), "y": Scale(axes.yaxis)}
    series = Reader(axes, scales, Legend(axes, [])).read()[: charts.MAX_SERIES]
    if not series or not (kind := _TYPES.get(series[0].kind)):
        return unknown
    chosen = [one for one in series if _TYPES.get(one.kind) == kind]
    return unknown | {"type": kind} | _READERS[kind](axes, chosen, scales)


def _points(axes: Any, series: list[Series], scales: Scales) -> Shape:
    elements = []
    for number, one in enumerate(series):
        picks = slice(None, None, math.ceil(len(one.x) / MAX_POINTS) or 1)
        x, y = (_values(scales[name].meanings(getattr(one, name), one.kind, picks)) for name in "xy")
        label = _text(one.label) or f"{'Line' if one.kind == 'line' else 'Group'} {number}"
        elements.append({"label": label, "points": list(zip(x, y, strict=True))})
    shape = _labels(axes) | {"elements": elements}
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        scale, places = scales[name], floats(axis.get_majorticklocs())
        shape |= {
            f"{name}_ticks": _values(scale.quantities(places)),
            f"{name}_tick_labels": _values(axis.get_major_formatter().format_ticks(places)),
            f"{name}_scale": "categorical" if scale.is_categorical else axis.get_scale(),
        }
        if scale.is_time:
            shape[f"{name}_scale"] = "datetime"
    return shape


def _bars(axes: Any, series: list[Series], scales: Scales) -> Shape:
    def elements() -> Iterator[Shape]:
        for number, one in enumerate(series):
            labels, group = _places(one, scales), _text(one.label) or f"Group {number}"
            if one.kind == "histogram":
                labels = [f"{low} to {high}" for low, high in itertools.pairwise(labels)]
            for label, value in zip(labels, _values(one.values()), strict=True):
                yield {"label": label, "group": group, "value": value}

    return _labels(axes, series[0].along) | {"elements": list(elements())}


def _boxes(axes: Any, series: list[Series], scales: Scales) -> Shape:
    names = {"min": "low", "first_quartile": "q1", "third_quartile": "q3", "max": "high"}
    elements = [
        {"label": label, "median": plain(one.values()[at]), "outliers": _values(one.extra["outliers"][at])}
        | {theirs: plain(one.extra[ours][at]) for theirs, ours in names.items()}
        for one in series
        for at, label in enumerate(_places(one, scales))
    ]
    return _labels(axes, series[0].along) | {"elements": elements}


def _slices(axes: Any, rings: list[Series], _: Scales) -> Shape:
    radii = dict.fromkeys(wedge.r for wedge in axes.patches if isinstance(wedge, Wedge))
    return {
        "elements": [
            {"label": plain(label), "angle": round(360 * share, 3), "radius": plain(radius)}
            for ring, radius in zip(rings, radii, strict=False)
            for label, share in zip(ring.x, ring.y, strict=True)
        ]
    }


def _places(series: Series, scales: Scales) -> list[str]:
    """Where each bar or box stands, in words."""
    places = _values(scales[series.along].meanings(getattr(series, series.along), series.kind))
    return [f"{place:.14g}" if isinstance(place, float) else str(place) for place in places]


def _labels(axes: Any, along: str = "x") -> Shape:
    """To E2B, bars and boxes always stand on x."""
    labels = [_text(axes.get_xlabel()), _text(axes.get_ylabel())]
    shape: Shape = {}
    for name, label in zip("xy", labels if along == "x" else reversed(labels), strict=True):
        unit = _UNIT.search(label or "")
        shape |= {f"{name}_label": label, f"{name}_unit": (unit[1] or unit[2]) if unit else None}
    return shape


def _values(values: Any) -> list[object]:
    return [plain(value) for value in (values.tolist() if isinstance(values, np.ndarray) else values)]


def _text(text: str | None) -> str | None:
    return str(plain(text)) if text else None


_READERS: dict[str, Callable[[Any, list[Series], Scales], Shape]] = {
    "line": _points,
    "scatter": _points,
    "bar": _bars,
    "pie": _slices,
    "box_and_whisker": _boxes,
}
