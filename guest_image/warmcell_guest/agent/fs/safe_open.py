"""Opens and removes paths without leaving a folder, as Linux's RESOLVE_BENEATH does. gVisor lacks that.

Each step is from a descriptor, so none can be raced. Only one is held at a time, so any depth will do.
"""

import contextlib
import errno
import os
from typing import Self

_MAX_LINKS = 40


class _Position:
    """A folder at or beneath a root, which knows its way back up."""

    def __init__(self, root: int, flags: int) -> None:
        self.descriptor = os.dup(root)
        self._flags = flags | os.O_DIRECTORY | os.O_NOFOLLOW
        self._ancestors: list[os.stat_result] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)

    def down(self, name: str) -> None:
        here = os.fstat(self.descriptor)
        self._step(name, self._flags)
        self._ancestors.append(here)

    def up(self) -> None:
        if not self._ancestors:
            raise _error(errno.EXDEV)
        self._step("..", os.O_PATH)
        if not os.path.samestat(os.fstat(self.descriptor), self._ancestors.pop()):
            raise OSError(errno.EAGAIN, "A folder was moved meanwhile")

    def _step(self, name: str, flags: int) -> None:
        old, self.descriptor = self.descriptor, os.open(name, flags, dir_fd=self.descriptor)
        os.close(old)


def open_beneath(root: int, path: str, flags: int, *, make_folders: bool = False) -> int:
    """Fails with EXDEV if `..` or a link leads out. With `make_folders`, each missing step becomes one."""
    own_steps, links = path.split("/")[::-1], 0
    link_steps: list[str] = []
    with _Position(root, os.O_PATH) as position:
        while link_steps or own_steps:
            may_make = make_folders and not link_steps
            name = (link_steps or own_steps).pop()
            if name == "..":
                position.up()
            elif name not in ("", "."):
                if may_make:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(name, dir_fd=position.descriptor)
                target = _target_of(name, position.descriptor)
                if target is not None:
                    links += 1
                    if target.startswith("/") or links > _MAX_LINKS:
                        raise _error(errno.EXDEV if target.startswith("/") else errno.ELOOP)
                    link_steps += target.split("/")[::-1]
                elif link_steps or own_steps:
                    position.down(name)
                else:
                    return os.open(name, flags | os.O_NOFOLLOW, dir_fd=position.descriptor)
        return os.open(".", flags, dir_fd=position.descriptor)


def remove_tree(parent: int, name: str) -> None:
    """Remove a name in `parent`, with all that is in it if it is a folder. No link is followed."""
    with _Position(parent, os.O_RDONLY) as position:
        levels = [[name]]  # what is left in each folder from `parent` down. The last of each is in hand
        while levels[0]:
            if not levels[-1]:
                levels.pop()
                position.up()
                os.rmdir(levels[-1].pop(), dir_fd=position.descriptor)
                continue
            try:
                os.unlink(levels[-1][-1], dir_fd=position.descriptor)
            except IsADirectoryError:
                position.down(levels[-1][-1])
                levels.append(os.listdir(position.descriptor))
                continue
            except FileNotFoundError:
                if len(levels) == 1:
                    raise
            levels[-1].pop()


def _target_of(name: str, folder: int) -> str | None:
    try:
        return os.readlink(name, dir_fd=folder)
    except OSError as error:
        if error.errno == errno.EINVAL:  # which says that it is no link
            return None
        raise


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
