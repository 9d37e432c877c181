"""Opens a path without leaving a folder, as Linux's RESOLVE_BENEATH does. gVisor lacks that."""

import contextlib
import errno
import os

_MAX_LINKS = 40


def open_beneath(root: int, path: str, flags: int) -> int:
    """Fails with EXDEV if `..` or a link leads out. Each step is from a descriptor, so none can be raced."""
    steps, links = path.split("/")[::-1], 0
    with contextlib.ExitStack() as opened:
        folders = [root]
        while steps:
            name = steps.pop()
            if name == "..":
                if len(folders) == 1:
                    raise _error(errno.EXDEV)
                folders.pop()
            elif name not in ("", "."):
                try:
                    target = os.readlink(name, dir_fd=folders[-1])
                except OSError as error:
                    if error.errno != errno.EINVAL:  # which says that it is no link
                        raise
                    if not steps:
                        return os.open(name, flags | os.O_NOFOLLOW, dir_fd=folders[-1])
                    folders.append(
                        os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folders[-1])
                    )
                    opened.callback(os.close, folders[-1])
                else:
                    if target.startswith("/") or (links := links + 1) > _MAX_LINKS:
                        raise _error(errno.EXDEV if target.startswith("/") else errno.ELOOP)
                    steps += target.split("/")[::-1]
        return os.open(".", flags, dir_fd=folders[-1])


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
