"""Reads a matplotlib figure back into the data that it shows. Importing this imports matplotlib.

Each thing that is drawn becomes a series or a note. What cannot be read for sure is a series of kind `other`,
with no numbers.
"""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from warmcell_guest.python.charts.legend import Legend
from warmcell_guest.python.charts.marks import Reader
from warmcell_guest.python.charts.scales import Scale
from warmcell_guest.python.charts.series import MAX_POINTS, Series, floats, listed, picked
from warmcell_guest.python.formatters import plain

MAX_SERIES, MAX_CHARTS, MAX_NOTES = 50, 36, 20
FEW_POINTS = 12  # that `render` shows. A longer series has its extremes

Chart = dict[str, Any]


def of(figure: Any) -> list[Chart]:
    """One chart for each pair of axes. A chart's kind is that of its first series."""
    panels, plots = list(_panels(figure.axes)), plots_in(figure)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        charts = {axes: _chart(axes) for axes in plots[:MAX_CHARTS]}
    if not charts:
        return []
    *_, last = charts.values()
    for bar in (axes._colorbar for axes in panels if hasattr(axes, "_colorbar")):
        label = bar.ax.get_ylabel() or bar.ax.get_xlabel()
        owner = charts.get(getattr(bar.mappable, "axes", None), last)
        owner["notes"].append(f"a colour bar {label!r}" if label else "a colour bar")
    titles = {chart["title"] for chart in charts.values()}
    if texts := [text for text in _texts(figure.texts) if text not in titles]:
        last["notes"].append(f"text on the figure: {listed(texts)}")
    if figure.images or figure.lines or figure.patches or figure.artists:
        last["notes"].append("not read: what is drawn outside the axes")
    for chart in charts.values():
        notes = list(dict.fromkeys(chart["notes"]))
        more = [f"{len(notes) - MAX_NOTES} more notes"] * (len(notes) > MAX_NOTES)
        chart["notes"] = [plain(note) for note in notes[:MAX_NOTES]] + more
    if len(plots) > MAX_CHARTS:
        last["truncated"] = True
        last["notes"].append(f"not read: {len(plots) - MAX_CHARTS} more charts")
    return list(charts.values())


def plots_in(figure: Any) -> list[Any]:
    return [axes for axes in _panels(figure.axes) if not hasattr(axes, "_colorbar")]


def _panels(candidates: list[Any]) -> Iterator[Any]:
    """The axes that can be seen, each followed by its insets."""
    for axes in candidates:
        if isinstance(axes, Axes) and axes.get_visible():
            yield axes
            yield from _panels(axes.child_axes)


def _texts(artists: Any) -> list[str]:
    return [text.get_text() for text in artists if text.get_visible() and text.get_text()]


def _twins(axes: Any) -> list[Any]:
    """The other axes in the same frame, as `twinx` makes them."""
    shared = {*axes.get_shared_x_axes().get_siblings(axes), *axes.get_shared_y_axes().get_siblings(axes)}
    place = axes.get_position(original=True).bounds
    others = (other for other in axes.figure.axes if other is not axes and other in shared)
    return [other for other in others if other.get_position(original=True).bounds == place]


def _chart(axes: Any) -> Chart:
    twins = _twins(axes)
    titles = [one.get_title(place) for one in (axes, *twins) for place in ("center", "left", "right")]
    chart: Chart = {
        "kind": "other",
        "title": plain(next(filter(None, [*titles, axes.figure.get_suptitle()]), "")),
        "series": [],
        "truncated": False,
        "notes": [],
    }
    for name in "xy":
        sharing = [one for one in twins if getattr(axes, f"get_shared_{name}_axes")().joined(axes, one)]
        labels = (getattr(one, f"get_{name}label")() for one in (axes, *sharing))
        chart[f"{name}_label"] = plain(next(filter(None, labels), ""))
        if sharing:
            own = axes.yaxis if name == "x" else axes.xaxis
            side = f"its own {own.axis_name} axis at the {own.get_label_position()}"
            chart["notes"].append(f"in one frame with another chart, with {side}")
    if axes.name != "rectilinear":
        chart["notes"].append(f"not read: {axes.name} axes")
        return chart
    try:
        _read(axes, twins, chart)
    except Exception:  # an artist of a kind, or a matplotlib of an age, that we do not know
        chart["notes"].append("not read: what is drawn on these axes")
    slices = {name for one in chart["series"] if one["kind"] == "pie" for name in one["x"]}
    if texts := [text for text in _texts(axes.texts) if text not in slices]:
        chart["notes"].append(f"text: {listed(texts)}")
    if not all(isinstance(child, Axes) for child in axes.child_axes):
        chart["notes"].append("not read: a secondary axis")
    return chart


def _read(axes: Any, twins: list[Any], chart: Chart) -> None:
    scales = {"x": Scale(axes.xaxis), "y": Scale(axes.yaxis)}
    legend = Legend(axes, twins)
    reader = Reader(axes, scales, legend)
    found = reader.read()
    series = [_as_data(one, scales) for one in found[:MAX_SERIES]]
    notes = [*reader.notes, *scales["x"].notes(), *scales["y"].notes(), *legend.notes()]
    if len(found) > MAX_SERIES:
        notes.append(f"not read: {len(found) - MAX_SERIES} more series")
    if any(_is_cut_off(one, scales) for one in found[:MAX_SERIES]):
        notes.append("some points are outside the axes' limits, and cannot be seen")
    if any(len(some) > MAX_POINTS + 1 for one in found for some in one.extra.get("outliers", ())):
        notes.append(f"not read: a box's outliers past the first {MAX_POINTS + 1}")
    chart["notes"] += notes
    chart["kind"], chart["series"] = found[0].kind if found else "other", series
    chart["truncated"] = len(found) > MAX_SERIES or any(one["points"] > MAX_POINTS for one in series)


def _is_cut_off(series: Series, scales: dict[str, Scale]) -> bool:
    if series.kind in ("pie", "other"):
        return False
    reach = {"x": floats(series.x), "y": floats(series.y)}
    if series.kind in ("line", "scatter"):
        is_drawn = np.isfinite(reach["x"]) & np.isfinite(reach["y"])
        reach = {name: values[is_drawn] for name, values in reach.items()}
    elif series.kind in ("bar", "histogram", "area"):
        places, lengths = reach[series.along], reach[series.value_axis]
        places = (places[1:] + places[:-1]) / 2 if series.kind == "histogram" else places
        tops, is_drawn = lengths + floats(series.extra.get("base", 0)), np.isfinite(lengths)
        reach = {series.along: places[is_drawn], series.value_axis: tops[is_drawn & (lengths != 0)]}
    ends = list(reach.items())
    for name, values in series.extra.items():
        if name[:2] in ("x_", "y_"):
            ends.append((name[0], floats(values)))
        elif series.kind == "box":
            ends.append((series.value_axis, floats(np.hstack(values))))
    return any(scales[name].hides(values) for name, values in ends)


def _as_data(series: Series, scales: dict[str, Scale]) -> dict[str, Any]:
    points = len(series.x) * len(series.y) if series.kind == "heatmap" else len(series.values())
    points = points or len(series.x)
    step = math.ceil(points / MAX_POINTS) or 1
    extra = _columns(series, scales, slice(None, None, step))
    data = {"kind": series.kind, "label": plain(series.label), "x": extra.pop("x"), "y": extra.pop("y")}
    extremes = _extremes(series, scales, points) if points > FEW_POINTS else {}
    return data | {"points": points, "extra": extra, "step": step, "extremes": extremes}


def _columns(series: Series, scales: dict[str, Scale], picks: slice | list[int]) -> dict[str, list[object]]:
    """x, y and each extra, at the picked points."""
    columns = {}
    for name in "xy":
        values = getattr(series, name)
        if series.kind in ("line", "scatter", "heatmap", "band") or name == series.along:
            values = scales[name].meanings(values, series.kind, picks)
        elif series.kind == "box":
            values = scales[name].quantities(picked(values, picks))
        else:
            values = picked(values, picks)
        columns[name] = _plain(values)
    for name, values in series.extra.items():
        axis = name[0] if name[:2] in ("x_", "y_") else series.value_axis if name == "base" else None
        values = picked(values, picks)
        columns[name] = _plain(scales[axis].quantities(values) if axis else values)
    return columns


def _extremes(series: Series, scales: dict[str, Scale], points: int) -> dict[str, dict[str, object]]:
    """The lowest, the highest and the last of all the points, which a sample may miss."""
    if series.kind == "heatmap":
        cells = series.extra["z"][np.isfinite(series.extra["z"])]
        ends = {"min z": cells.min(), "max z": cells.max()} if cells.size else {}
        return {name: {"z": plain(value)} for name, value in ends.items()}
    measured = {"line": "xy", "scatter": "xy", "band": ("y_low", "y_high")}.get(
        series.kind, series.value_axis
    )
    picks: dict[str, int] = {}
    for name in measured:
        values = floats(series.extra[name] if name in series.extra else getattr(series, name))
        is_in_order = name == "x" and series.kind == "line" and (np.diff(values) >= 0).all()
        is_named = name in scales and scales[name].is_categorical
        if np.isfinite(values).any() and not is_in_order and not is_named:
            values = np.where(np.isfinite(values), values, np.nan)
            picks |= {f"min {name}": int(np.nanargmin(values)), f"max {name}": int(np.nanargmax(values))}
    picks["last"] = points - 1
    columns = _columns(series, scales, list(picks.values()))
    if series.kind == "histogram":
        edges = _columns(series, scales, slice(None))[series.along]
        columns[series.along] = [edges[at : at + 2] for at in picks.values()]
    names = [name for name in dict.fromkeys(["x", "y", *measured]) if columns[name]]
    return {what: {name: columns[name][at] for name in names} for at, what in enumerate(picks)}


def _plain(values: Any) -> list[object]:
    values = values.tolist() if isinstance(values, np.ndarray) else values
    return [
        _plain(one) if isinstance(one, list | np.ndarray) else plain(one) for one in values[: MAX_POINTS + 1]
    ]
