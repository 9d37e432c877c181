"""A host's kernels by id, with indexes, so that no request has to look at all of them."""

import collections
import math
from collections.abc import Iterator, Mapping, ValuesView

from warmcell._util import aio
from warmcell._util.ordered import Ordered
from warmcell.manager.managed import ManagedKernel


class Roster(Mapping[str, ManagedKernel]):
    def __init__(self) -> None:
        self.changes = aio.Notifier()  # of `next_expiry`
        self._by_id: dict[str, ManagedKernel] = {}
        self._by_alias: dict[tuple[str, str | None], ManagedKernel] = {}
        self._by_age = Ordered[str]()
        self._by_owner: dict[str, Ordered[str]] = collections.defaultdict(Ordered)
        self._by_expiry = Ordered[float]()

    def __getitem__(self, id: str) -> ManagedKernel:
        return self._by_id[id]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_id)

    def __len__(self) -> int:
        return len(self._by_id)

    def values(self) -> ValuesView[ManagedKernel]:
        return self._by_id.values()

    @property
    def next_expiry(self) -> float:
        return math.inf if self._by_expiry.least is None else self._by_expiry.least

    def first_to_expire(self) -> ManagedKernel:
        return self[next(self._by_expiry.after(None))]

    def count(self, owner: str) -> int:
        return len(self._by_owner.get(owner, ()))

    def named(self, owner: str, alias: str | None) -> ManagedKernel | None:
        return self._by_alias.get((owner, alias))

    def by_age(self, owner: str | None, after: str | None, *, newest_first: bool) -> Iterator[ManagedKernel]:
        """One owner's or everyone's, from a cursor on."""
        ids = self._by_age if owner is None else self._by_owner.get(owner, Ordered[str]())
        return map(self.__getitem__, ids.after(after, descending=newest_first))

    def add(self, managed: ManagedKernel) -> None:
        record = managed.record
        self._by_id[record.id] = managed
        for ids in (self._by_age, self._by_owner[record.owner]):
            ids.put(record.id, managed.cursor)
        self.note_alias(managed, None)
        self.note_expiry(managed)

    def discard(self, managed: ManagedKernel) -> bool:
        """Say whether it was there."""
        record = managed.record
        if self.get(record.id) is not managed:
            return False
        del self._by_id[record.id]
        for ids in (self._by_age, self._by_owner[record.owner], self._by_expiry):
            ids.drop(record.id)
        if not self._by_owner[record.owner]:
            del self._by_owner[record.owner]
        self.note_alias(managed, record.alias)
        return True

    def note_alias(self, managed: ManagedKernel, before: str | None) -> None:
        record = managed.record
        if self._by_alias.get((record.owner, before)) is managed:
            del self._by_alias[record.owner, before]
        if record.alias and self.get(record.id) is managed:
            self._by_alias[record.owner, record.alias] = managed

    def note_expiry(self, managed: ManagedKernel) -> None:
        """Call this whenever it may have come nearer."""
        if self.get(managed.record.id) is managed:
            self._by_expiry.put(managed.record.id, managed.expiry)
            self.changes.notify()
