"""What a user does with the files that kernels have saved: list them, apply or discard them, and undo."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from warmcell._util.safe_write import DEFAULT_NAME, Draft, SafeWriter, free_name, is_hidden
from warmcell.errors import InvalidInput, NotFound, on_host
from warmcell.jupyter.share.history import History, Version
from warmcell.jupyter.share.layers import Found, Layers

_UNDONE = (-1, 0)  # as a saved copy's original, which it therefore never stands for


class Waiting(msgspec.Struct):
    """A saved copy. It is `outdated` if the user has since changed or removed its original."""

    path: str  # that the code used, from the project's root
    status: Literal["new", "changed", "outdated"]
    size: int
    saved_as: str


class Review:
    """Each method takes real paths of files or folders to keep to, or none for the whole project."""

    def __init__(self, layers: Layers, history: History, never: Sequence[Path]) -> None:
        self._layers = layers
        self._root = layers.project.root
        self._ledger = layers.ledger
        self._history = history
        self._never = never

    def waiting(self, paths: Sequence[Path] = ()) -> list[Waiting]:
        found = [self._describe(copy) for copy in self._copies()]
        for path in paths:
            if not any(self._is_in(one, path) for one in found):
                raise NotFound(f"nothing is waiting at {path}; `warmcell changes` lists what is")
        chosen = [one for one in found if not paths or any(self._is_in(one, path) for path in paths)]
        return sorted(chosen, key=lambda one: one.path)

    def is_named(self, waiting: Waiting, paths: Sequence[Path]) -> bool:
        return self._root / waiting.path in paths or self._root / waiting.saved_as in paths

    def apply(self, waiting: Waiting) -> None:
        """Put a saved copy in its original's place."""
        with self._ledger.locked(), on_host(f"apply {waiting.path}"):
            if any(map((self._root / waiting.path).is_relative_to, self._never)):
                raise InvalidInput(f"{waiting.path} is warmcell's own; discard the saved copy")
            target = SafeWriter(self._root, budget=2**63).make_way_to(waiting.path)
            original = self._layers.at(waiting.path)
            if os.path.lexists(target) and (not original or original.is_folder):
                raise InvalidInput(
                    f"{waiting.path} is a folder or a link; move it, or discard the saved copy"
                )
            saved = self._root / waiting.saved_as
            if original:
                self._keep(original)
                shutil.copymode(target, saved)
            else:
                self._history.note_new(target)
            self._ledger.forget(saved.stat())
            shutil.move(saved, target)
            self._prune(waiting.saved_as)

    def discard(self, waiting: Waiting) -> None:
        with self._ledger.locked(), on_host(f"discard {waiting.saved_as}"):
            if copy := self._layers.at(waiting.saved_as):
                self._keep(copy)
                (self._root / copy.name).unlink()
                self._prune(copy.name)

    def undoable(self, paths: Sequence[Path] = ()) -> list[Version]:
        """The last version that was kept of each of these files; or all that the last writer replaced."""
        versions = self._versions()
        if not paths:
            versions = [one for one in versions if one.replaced_by == versions[0].replaced_by]
        newest: dict[Path, Version] = {}
        for wanted in paths or [self._root]:
            kept = [one for one in versions if self._is_version_of(one, wanted)]
            if not kept:
                raise NotFound(f"no earlier version is kept of anything at {wanted}")
            for version in kept:
                newest.setdefault(version.path, version)
        return sorted(newest.values(), key=lambda version: version.path)

    def undo(self, version: Version) -> str | None:
        """Bring a version back. What is there now is moved to a `warmcell-out`, and that place returned."""
        name, writer = self._name(version.path), SafeWriter(self._root, budget=2**63)
        with (
            self._ledger.locked(),
            on_host(f"bring back {name}"),
            Draft.at(writer.make_way_to(name)) as draft,
        ):
            if version.existed:
                draft.copy_from(self._history.content_of(version.id))
            moved_to = None
            if os.path.lexists(version.path):
                if not (current := self._layers.at(name)) or current.is_folder:
                    raise InvalidInput(f"{name} is now a folder or a link; move it first")
                aside = free_name(writer.make_way_to(self._layers.place_for(name)))
                shutil.move(version.path, aside)
                self._ledger.record(aside.stat(), _UNDONE if version.existed else None)
                moved_to = self._name(aside)
            if version.existed:
                restored = draft.publish(version.path)
                if version.save:
                    self._ledger.record(restored, version.save.original)
            self._history.drop(version.id)
        return moved_to

    def _keep(self, file: Found) -> None:
        if obstacle := self._history.obstacle(file.status.st_size):
            raise InvalidInput(f"{file.name} is left as it is, since {obstacle}. To go on, give --undo-mib 0")
        self._history.keep(self._root / file.name, is_users=True)

    def _versions(self) -> list[Version]:
        """Those of this project, the newest first, each where its folder is now."""
        versions = self._history.versions()
        gone = {folder for folder in {version.folder for version in versions} if not folder.is_dir()}
        folders = {folder.stat().st_ino: folder for folder, _ in self._walk()} if gone else {}

        def followed(version: Version) -> Version:
            now = folders.get(version.folder_inode) if version.folder in gone else None
            # An inode is used again, so the name has to fit too.
            return version._replace(folder=now) if now and (now / version.name).exists() else version

        return [version for version in map(followed, versions) if version.path.is_relative_to(self._root)]

    def _walk(self) -> Iterator[tuple[Path, list[str]]]:
        for folder, subfolders, files in os.walk(self._root):
            subfolders[:] = [name for name in subfolders if not is_hidden(name)]
            yield Path(folder), files

    def _copies(self) -> list[Found]:
        copies = []
        for folder, files in self._walk():
            if DEFAULT_NAME in folder.relative_to(self._root).parts:
                copies += [self._layers.at(self._name(folder / file)) for file in files]
        return [copy for copy in copies if copy and not is_hidden(copy.name)]

    def _describe(self, copy: Found) -> Waiting:
        name = _original_of(copy.name)
        shown, size = self._layers.find(name), copy.status.st_size
        if not shown or shown.name != copy.name:
            return Waiting(name, "outdated", size, copy.name)
        return Waiting(name, "changed" if self._layers.at(name) else "new", size, copy.name)

    def _is_in(self, waiting: Waiting, path: Path) -> bool:
        return any((self._root / name).is_relative_to(path) for name in (waiting.path, waiting.saved_as))

    def _is_version_of(self, version: Version, path: Path) -> bool:
        name = self._name(version.path)
        return any((self._root / either).is_relative_to(path) for either in (name, _original_of(name)))

    def _prune(self, name: str) -> None:
        """Remove the folders of a saved copy that has gone, as far as they are empty."""
        with contextlib.suppress(OSError):
            for folder in Path(name).parents:
                if DEFAULT_NAME in folder.parts:
                    (self._root / folder).rmdir()

    def _name(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()


def _original_of(name: str) -> str:
    return f"/{name}".replace(f"/{DEFAULT_NAME}/", "/", 1)[1:]
