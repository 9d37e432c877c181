"""Adds a tree of files to a folder and removes others, whole or not at all.

Every step is a rename, and the list of them is written first. While that journal exists the change does
not count, and `clean_up` undoes whatever steps were taken, even in a guest that was killed between two.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator


class Transaction:
    def __init__(self, root: str) -> None:
        self._root = root
        self._folder = f"{root}/.install"
        self._journal = f"{self._folder}/journal"
        self._renames: list[tuple[str, str]] = []
        self.new = f"{self._folder}/new"  # for the caller to fill, laid out as `root` is

    def prepare(self, removed: Iterable[str]) -> None:
        """Write the journal. Of the paths to be `removed`, those that are not in `root` are left alone."""
        old = [path for path in removed if path.startswith(f"{self._root}/") and os.path.lexists(path)]
        added = list(_merge(self.new, self._root, set(old)))
        old += [target for _, target in added if os.path.lexists(target)]
        self._renames = [(path, f"{self._folder}/{number}") for number, path in enumerate(dict.fromkeys(old))]
        self._renames += added
        with open(f"{self._journal}.new", "w", encoding="ascii") as journal:
            json.dump(self._renames, journal)
            journal.flush()
            os.fsync(journal.fileno())
        os.rename(journal.name, self._journal)

    def commit(self) -> None:
        for source, target in self._renames:
            os.rename(source, target)
        os.unlink(self._journal)
        # Python would import an empty folder, as a namespace.
        for folder in {os.path.dirname(source) for source, _ in self._renames}:
            with contextlib.suppress(OSError):
                os.removedirs(folder)

    def clean_up(self) -> None:
        """Undo a change that was not committed, and remove what is left of any."""
        if os.path.isfile(self._journal):
            with open(self._journal, encoding="ascii") as journal:
                renames = json.load(journal)
            for source, target in reversed(renames):
                if os.path.lexists(target) and not os.path.lexists(source):
                    os.rename(target, source)
            os.unlink(self._journal)
        shutil.rmtree(self._folder, ignore_errors=True)


def _merge(new: str, existing: str, removed: set[str]) -> Iterator[tuple[str, str]]:
    """The fewest renames that move all that is in one folder into another."""
    for name in os.listdir(new):
        source, target = f"{new}/{name}", f"{existing}/{name}"
        if os.path.isdir(source) and os.path.isdir(target) and target not in removed:
            yield from _merge(source, target, removed)
        else:
            yield source, target
