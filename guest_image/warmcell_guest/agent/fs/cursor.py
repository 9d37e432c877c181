"""Opens folders at any depth, beyond PATH_MAX too, with one descriptor."""

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Self

from warmcell_guest.agent.fs.nodes import Folder, Node

_STEPS_AT_ONCE = 15  # names of 255 bytes that fit in one path
_MISSING = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL, errno.ENXIO)
_DAMAGED = (errno.EIO, errno.EUCLEAN, errno.EBADMSG)


class Gone(Exception):
    """The user's code has moved, removed or replaced something since we looked, or it is damaged."""


@contextlib.contextmanager
def gone_if_missing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_missing(error):
            raise Gone from error
        raise


def is_missing(error: OSError) -> bool:
    return error.errno in _MISSING or error.errno in _DAMAGED


class Cursor:
    """A position in a tree. A move costs the distance, so a depth-first walk is linear.

    What it opens is checked to be the inode that was meant, since a link may have taken a folder's place.
    """

    def __init__(self, descriptor: int, root: Folder) -> None:
        """`descriptor` is the root's, and stays the caller's."""
        self._root, self._root_descriptor = root, descriptor
        self._device = os.fstat(descriptor).st_dev
        self._descriptor = descriptor
        self._depths = {root: 0}  # of the folders from the root to here

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._go_home()

    def move_to(self, folder: Folder) -> int:
        """Returns its descriptor, which is good until the next move. Raises Gone."""
        if self._depths.get(folder) != len(self._depths) - 1:
            try:
                self._move(folder)
            except Gone:  # perhaps only because the folder that we were in has moved
                self._go_home()
                self._move(folder)
        return self._descriptor

    @contextlib.contextmanager
    def reading(self, node: Node) -> Iterator[int]:
        """Open a plain file. Raises Gone."""
        folder, name = node.places[0]
        parent = self.move_to(folder)
        with gone_if_missing():
            file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        try:
            self._check(file, node)
            yield file
        finally:
            os.close(file)

    def _move(self, target: Folder) -> None:
        descent, ancestor = [], target
        while ancestor not in self._depths:
            descent.append(ancestor)
            if not ancestor.parent:
                raise Gone
            ancestor = ancestor.parent
        descent.reverse()
        if ancestor is self._root:
            self._go_home()
        ascent = len(self._depths) - 1 - self._depths[ancestor]
        steps = [".."] * ascent + [folder.name for folder in descent]
        try:
            for start in range(0, len(steps), _STEPS_AT_ONCE):
                path = "/".join(steps[start : start + _STEPS_AT_ONCE])
                with gone_if_missing():
                    self._hold(os.open(path, os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._descriptor))
            self._check(self._descriptor, target)
        except Exception:
            self._go_home()
            raise
        for _ in range(ascent):
            self._depths.popitem()
        for folder in descent:
            self._depths[folder] = len(self._depths)

    def _check(self, descriptor: int, node: Node) -> None:
        found = os.fstat(descriptor)
        if (found.st_dev, found.st_ino) != (self._device, node.inode):
            raise Gone

    def _go_home(self) -> None:
        self._hold(self._root_descriptor)
        self._depths = {self._root: 0}

    def _hold(self, descriptor: int) -> None:
        old, self._descriptor = self._descriptor, descriptor
        if old != self._root_descriptor:
            os.close(old)
