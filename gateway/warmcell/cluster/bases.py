"""Base snapshots in a cluster. The bucket has each once, as has a worker's disk. The methods block."""

import contextlib
import os
from pathlib import Path

from warmcell._util import scratch
from warmcell.bundle import bases, folders, layout
from warmcell.cluster.trees import Trees


class Bases:
    def __init__(self, trees: Trees, folder: Path) -> None:
        """`folder` gets a link to each base that some other folder on this disk has."""
        self._trees = trees
        self._folder = scratch.private_folder(folder, "state_dir")

    def push(self, id: str, holder: Path, owner: str) -> str:
        """Upload the base that is in `holder`, and give its tree's id."""
        tree, path = f"bases/{id}", layout.base_path(holder, id)
        if not self._trees.has(tree):
            size = path.stat().st_size
            self._trees.push(tree, lambda: {path.name.encode(): path}, owner=owner, stored_bytes=size)
            with contextlib.suppress(OSError):
                os.link(path, self._folder / path.name)
        return tree

    def fetch(self, id: str, holder: Path) -> None:
        path = layout.base_path(self._folder, id)
        with self._trees.alone_with(f"bases/{id}"):
            if not path.exists():
                folders.remove_entry(partial := path.with_suffix(".partial"))
                self._trees.fetch(f"bases/{id}", partial)
                layout.sync(partial / path.name)
                (partial / path.name).rename(path)
                partial.rmdir()
            bases.link(id, self._folder, holder)

    def sweep(self) -> None:
        for path in self._folder.iterdir():
            with (
                self._trees.alone_with(f"bases/{path.stem.removeprefix('base-')}"),
                contextlib.suppress(OSError),
            ):
                if path.is_dir() or path.stat().st_nlink == 1:
                    folders.remove_entry(path)
