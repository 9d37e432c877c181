"""Keeps account of which parts of a file are in use, with no I/O."""

import bisect
from collections.abc import Iterable

Span = tuple[int, int]  # an offset and a length


class Space:
    """The gaps between spans that are in use, and the `end` of the last."""

    def __init__(self, start: int, used: Iterable[Span]) -> None:
        """Nothing before `start` is ever given out."""
        self.end = start
        self._by_size: list[tuple[int, int]] = []  # each gap's length and offset, in order
        self._ends: dict[int, int] = {}  # by offset
        self._offsets: dict[int, int] = {}  # by end
        for offset, length in sorted(used):
            if length and offset > self.end:
                self._add_gap(self.end, offset)
            self.end = max(self.end, offset + length)

    def take(self, length: int, *, lowest: bool = False) -> int:
        """Returns an offset in the smallest gap that fits. Finding the `lowest` instead looks at them all."""
        first = bisect.bisect_left(self._by_size, (length, 0))
        if first == len(self._by_size):
            self.end += length
            return self.end - length
        offset = min(at for _, at in self._by_size[first:]) if lowest else self._by_size[first][1]
        end = self._remove_gap(offset)
        if offset + length < end:
            self._add_gap(offset + length, end)
        return offset

    def release(self, spans: Iterable[Span]) -> None:
        for offset, length in spans:
            if not length:
                continue
            start, end = self._offsets.get(offset, offset), offset + length
            if start != offset:
                self._remove_gap(start)
            if end in self._ends:
                end = self._remove_gap(end)
            if end == self.end:
                self.end = start
            else:
                self._add_gap(start, end)

    def _add_gap(self, offset: int, end: int) -> None:
        self._ends[offset], self._offsets[end] = end, offset
        bisect.insort(self._by_size, (end - offset, offset))

    def _remove_gap(self, offset: int) -> int:
        """Returns where it ended."""
        end = self._ends.pop(offset)
        del self._offsets[end]
        del self._by_size[bisect.bisect_left(self._by_size, (end - offset, offset))]
        return end
