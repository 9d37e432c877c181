"""Reads a matplotlib figure back into the data that it shows."""

import datetime
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from warmcell_guest.python.formatters import plain

MAX_POINTS, MAX_SERIES, MAX_CHARTS = 1000, 50, 36

Series = dict[str, Any]


def of(figure: Any) -> list[dict[str, object]]:
    """One chart for each pair of axes. A chart's kind is that of its first series."""
    charts: list[dict[str, object]] = []
    for axes in [axes for axes in figure.axes if axes.get_label() != "<colorbar>"][:MAX_CHARTS]:
        found = itertools.chain(_pies(axes), _bars(axes), _points(axes), _lines(axes))
        series = list(itertools.islice(found, MAX_SERIES + 1))
        _name_from_legend(axes, series)
        titles = (*(axes.get_title(place) for place in ("center", "left", "right")), figure.get_suptitle())
        charts.append(
            {
                "kind": series[0]["kind"] if series else "other",
                "title": plain(next(filter(None, titles), "")),
                "x_label": plain(axes.get_xlabel()),
                "y_label": plain(axes.get_ylabel()),
                "series": series[:MAX_SERIES],
                "truncated": len(series) > MAX_SERIES or any(one["points"] > MAX_POINTS for one in series),
            }
        )
    return charts


def _series(
    kind: str, label: str | None, x: Sequence[Any], y: Sequence[Any], axes: Any, along: str
) -> Series:
    """`along` names the axes, of x and y, whose positions stand for dates or categories."""
    step = math.ceil(len(y) / MAX_POINTS) or 1
    values = {"x": x[::step], "y": y[::step]}
    for name in along:
        values[name] = _meanings(getattr(axes, f"{name}axis"), values[name])
    shown = plain(label) if label and not label.startswith("_") else None
    return {
        "kind": kind,
        "label": shown,
        "points": len(y),
        **{name: list(map(plain, values[name])) for name in "xy"},
    }


def _pies(axes: Any) -> Iterator[Series]:
    """y is each slice's share, since matplotlib keeps no more."""
    if wedges := [patch for patch in axes.patches if type(patch).__name__ == "Wedge"]:
        shares = [round((wedge.theta2 - wedge.theta1) / 360, 6) for wedge in wedges]
        yield _series("pie", None, [wedge.get_label() for wedge in wedges], shares, axes, "")


def _bars(axes: Any) -> Iterator[Series]:
    """A histogram has one more x than y: the edges of its bins. A chart on its side has the two swapped."""
    for bars in (found for found in axes.containers if type(found).__name__ == "BarContainer" and len(found)):
        across, up = "yx" if bars.orientation == "horizontal" else "xy"
        spans = [getattr(bar.get_bbox(), f"interval{across}").tolist() for bar in bars]
        touching = all(
            math.isclose(a[1], b[0], abs_tol=1e-6 * abs(a[1] - a[0])) for a, b in itertools.pairwise(spans)
        )
        if touching and len(spans) > 1 and not _categories(getattr(axes, f"{across}axis")):
            kind, places = "histogram", [spans[0][0], *(end for _, end in spans)]
        else:
            kind, places = "bar", [sum(span) / 2 for span in spans]
        values = {across: [float(f"{place:.12g}") for place in places], up: list(bars.datavalues)}
        labels = (bars.get_label(), bars[0].get_label())
        label = next((label for label in labels if label and not label.startswith("_")), None)
        yield _series(kind, label, values["x"], values["y"], axes, across)


def _points(axes: Any) -> Iterator[Series]:
    for dots in axes.collections:
        if type(dots).__name__ == "PathCollection" and len(offsets := dots.get_offsets()):
            yield _series("scatter", dots.get_label(), offsets[:, 0], offsets[:, 1], axes, "xy")


def _lines(axes: Any) -> Iterator[Series]:
    """Not a rule across the axes, nor the whiskers on bars."""
    has_bars = any(type(found).__name__ == "BarContainer" for found in axes.containers)
    for line in axes.lines:
        points = line.get_xydata()
        if len(points) > (2 if has_bars else 0) and line.get_transform() is axes.transData:
            kind = "scatter" if line.get_linestyle() == "None" else "line"
            yield _series(kind, line.get_label(), points[:, 0], points[:, 1], axes, "xy")


def _name_from_legend(axes: Any, series: list[Series]) -> None:
    """seaborn labels stand-ins in the legend, not what it draws."""
    names = [text.get_text() for text in legend.get_texts()] if (legend := axes.get_legend()) else []
    if len(names) == len(series) and not any(one["label"] or one["kind"] == "histogram" for one in series):
        for one, name in zip(series, names, strict=True):
            one["label"] = plain(name)


def _meanings(axis: Any, positions: Sequence[Any]) -> Sequence[Any]:
    from matplotlib import dates

    converter = type(axis.get_converter()).__name__
    if "Period" in converter and (frequency := getattr(axis, "freq", None)):  # pandas counts in periods
        return [str(sys.modules["pandas"].Period(ordinal=int(at), freq=frequency)) for at in positions]
    if "Date" in converter:
        return [
            dates.num2date(at, datetime.UTC).replace(tzinfo=None) if at == at else None for at in positions
        ]
    names = _categories(axis)
    if names and all(at == at and round(at) in names for at in positions):
        return [names[round(at)] for at in positions]
    return positions


def _categories(axis: Any) -> dict[int, str]:
    """The labels on whole positions, if the axis has labels that are not just those numbers."""
    from matplotlib import category, ticker

    formatter = axis.get_major_formatter()
    if not isinstance(
        formatter, category.StrCategoryFormatter | ticker.FixedFormatter | ticker.FuncFormatter
    ):
        return {}
    if not isinstance(axis.get_major_locator(), category.StrCategoryLocator | ticker.FixedLocator):
        return {}
    places = axis.get_majorticklocs()
    return {
        round(at): name
        for at, name in zip(places, formatter.format_ticks(places), strict=True)
        if name and abs(at - round(at)) < 1e-6
    }
