"""Ids in the order of their keys."""

import bisect
import operator
from collections.abc import Iterator
from typing import Generic, TypeVar

Key = TypeVar("Key", str, float)


class Ordered(Generic[Key]):
    def __init__(self) -> None:
        self._keys: dict[str, Key] = {}
        self._sorted: list[tuple[Key, str]] = []

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def least(self) -> Key | None:
        return self._sorted[0][0] if self._sorted else None

    def put(self, id: str, key: Key) -> None:
        self.drop(id)
        self._keys[id] = key
        bisect.insort(self._sorted, (key, id))

    def drop(self, id: str) -> None:
        if id in self._keys:
            del self._sorted[bisect.bisect_left(self._sorted, (self._keys.pop(id), id))]

    def after(self, key: Key | None, *, descending: bool = False) -> Iterator[str]:
        """Those beyond a key, or else all. Change nothing while you go through them."""
        pairs, first = self._sorted, operator.itemgetter(0)
        if descending:
            places = range(
                (len(pairs) if key is None else bisect.bisect_left(pairs, key, key=first)) - 1, -1, -1
            )
        else:
            places = range(0 if key is None else bisect.bisect_right(pairs, key, key=first), len(pairs))
        return (pairs[place][1] for place in places)
