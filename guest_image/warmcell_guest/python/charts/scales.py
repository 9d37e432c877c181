"""What the positions on an axis stand for: numbers, dates, periods or names."""

import datetime
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from matplotlib import category, dates, ticker

from warmcell_guest.python.charts.series import floats, listed, picked, tidy

_EXACT = 1e-6  # of the space between two ticks
_ORNAMENTS = str.maketrans("\N{MINUS SIGN}", "-", "$€£¥%, ")


def _reads_as(number: float, label: str) -> bool:
    try:
        return math.isclose(float(label.translate(_ORNAMENTS)), number, rel_tol=1e-3, abs_tol=1e-12)
    except ValueError:
        return False


class Scale:
    """One axis. Its notes are complete once every series has been through `meanings`."""

    def __init__(self, axis: Any) -> None:
        self._axis = axis
        self._formatter = axis.get_major_formatter()
        self._converter = type(axis.get_converter()).__name__
        self._is_used = self._has_unnamed = False
        self.is_categorical = isinstance(axis.get_converter(), category.StrCategoryConverter)
        self.is_periodic = "Period" in self._converter
        self.is_time = "Date" in self._converter or self.is_periodic

    def meanings(self, positions: Any, kind: str, picks: slice | list[int] = slice(None)) -> Any:
        """What the picked positions of a series of this kind stand for."""
        positions = floats(positions)
        if not len(positions):
            return []
        self._is_used = True
        if "Date" not in self._converter and (names := self.names(positions, kind)):
            return picked(names, picks)
        self._has_unnamed = True
        return self.quantities((self._regrouped(positions) if kind == "bar" else positions)[picks])

    def quantities(self, positions: Any) -> Any:
        """Times on an axis of time, and otherwise the numbers as they are."""
        convert: Callable[[float], object]
        if self.is_periodic:
            convert = self._period
        elif "Date" in self._converter:
            convert = self._date
        elif "Timedelta" in type(self._formatter).__name__:
            convert = self._formatter
        else:
            return positions
        return [convert(at) if math.isfinite(at) else None for at in positions]

    def names(self, positions: Any, kind: str) -> list[Any] | None:
        """The label under each position, if there is no doubt about any."""
        if kind == "histogram" or not np.isfinite(positions).all():
            return None
        places, labels = self._ticks
        gap = np.diff(places).min() if len(places) > 1 else 1.0
        if isinstance(self._formatter, category.StrCategoryFormatter):  # it knows those with no tick too
            places, gap = np.unique(np.round(positions)), 1.0
            labels = self._formatter.format_ticks(places)
        if not labels or "" in labels:
            return None
        may_be_offset = kind in ("bar", "box") or (self.is_categorical and kind != "heatmap")
        if may_be_offset and len(places) == len(positions) > 1:
            offsets = positions - places
            if np.ptp(offsets) < _EXACT * gap and abs(offsets[0]) < (1 - _EXACT) * gap:
                return labels
        nearest = np.searchsorted((places[1:] + places[:-1]) / 2, positions)
        offsets = (positions - places[nearest]) / gap
        furthest = np.abs(offsets).max()
        is_jittered = self.is_categorical and kind == "scatter"
        is_beside = may_be_offset and (np.ptp(offsets) < _EXACT or kind == "box" or is_jittered)
        if furthest < _EXACT or (is_beside and furthest < 0.5 - _EXACT):
            return [labels[at] for at in nearest]
        return None

    def hides(self, positions: Any) -> bool:
        low, high = sorted(self._axis.get_view_interval())
        margin = (high - low) * _EXACT
        return bool(np.any((positions < low - margin) | (positions > high + margin)))

    def notes(self) -> Iterator[str]:
        name = self._axis.axis_name
        if (scale := self._axis.get_scale()) != "linear":
            yield f"the {name} axis has a {scale} scale"
        places, labels = self._ticks
        if labels and not self.is_time and (self._has_unnamed or not self._is_used):
            ticks = [tick for tick in zip(places.tolist(), labels, strict=True) if not self.hides(tick[0])]
            yield f"positions on the {name} axis are labelled {listed(ticks)}"
        elif not labels and not self.is_time and (ticks := self._rescaled_ticks()):
            yield f"{name} values are as plotted, but the axis shows them as {listed(ticks)}"

    def _rescaled_ticks(self) -> list[tuple[float, str]]:
        """The ticks that can be seen, if a formatter has any of them read as other than its number."""
        is_faithful = type(self._formatter) is ticker.ScalarFormatter or isinstance(
            self._formatter, ticker.LogFormatter | ticker.LogitFormatter | category.StrCategoryFormatter
        )
        if is_faithful or "Timedelta" in type(self._formatter).__name__:
            return []
        places = floats(self._axis.get_majorticklocs())
        ticks = zip(places.tolist(), self._formatter.format_ticks(places), strict=True)
        seen = [(tidy(at), str(label)) for at, label in ticks if label and not self.hides(at)]
        return [] if all(_reads_as(*tick) for tick in seen) else seen

    def _regrouped(self, positions: Any) -> Any:
        """Bars that stand side by side, with a tick set for each group, belong to the ticks."""
        if (
            len(self._axis.axes.containers) < 2
            or type(self._axis.get_major_locator()) is not ticker.FixedLocator
        ):
            return positions
        places = floats(self._axis.get_majorticklocs())
        if len(places) != len(positions) or len(places) < 2:
            return positions
        offsets = (positions - places) / np.abs(np.diff(places)).min()
        return places if np.ptp(offsets) < _EXACT and abs(offsets[0]) < 0.5 else positions

    @functools.cached_property
    def _ticks(self) -> tuple[Any, list[str]]:
        """The ticks that were given words, in order."""
        worded = category.StrCategoryFormatter | ticker.FixedFormatter | ticker.FuncFormatter
        fixed = category.StrCategoryLocator | ticker.FixedLocator
        if not isinstance(self._formatter, worded) or not isinstance(self._axis.get_major_locator(), fixed):
            return np.empty(0), []
        places = self._axis.get_majorticklocs()
        labels = self._formatter.format_ticks(places)
        ticks = {float(at): str(label) for at, label in zip(places, labels, strict=True) if label != ""}
        return np.array(sorted(ticks)), [ticks[at] for at in sorted(ticks)]

    def _date(self, position: float) -> datetime.datetime:
        """With its offset, if the data had a time zone."""
        zone = self._axis.get_units()
        is_aware = isinstance(zone, datetime.tzinfo)
        moment: datetime.datetime = dates.num2date(position, datetime.UTC)
        error = (moment.microsecond + 500) % 1000 - 500
        if abs(error) <= 10:  # a float of days is good to a few microseconds
            moment -= datetime.timedelta(microseconds=error)
        return moment.astimezone(zone) if is_aware else moment.replace(tzinfo=None)

    def _period(self, position: float) -> str:
        """pandas counts in periods, by the clock of the data's own zone."""
        frequency = getattr(self._formatter, "freq", None) or self._frequency
        return str(sys.modules["pandas"].Period(ordinal=round(position), freq=frequency))

    @functools.cached_property
    def _frequency(self) -> object:
        axes = self._axis.axes
        owners = [self._axis, *axes.get_shared_x_axes().get_siblings(axes)]
        return next(owner.freq for owner in owners if getattr(owner, "freq", None))
