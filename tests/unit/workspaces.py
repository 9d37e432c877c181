"""Random things to do to a folder, for the tests of what follows one."""

import contextlib
import os
import shutil
import stat

from hypothesis import strategies as st

from warmcell_guest.gvisor.archive_format import CHUNK


def _write_in_place(path, _, data):
    with path.open("r+b") as file:
        file.write(data)


NAMES = st.sampled_from(["a", "b", "d", "e", "d/a", "d/e", "e/a", "e/d", "d/e/a", "d/e/é\udcff"])
CONTENTS = st.sampled_from(
    [b"", b"1", b"2" * 5000, bytes(CHUNK + 9000) + b"3" + bytes(9000) + b"3", b"4" * CHUNK + bytes(CHUNK)]
)
ACTIONS = {
    "write": lambda path, _, data: (path.parent.mkdir(parents=True, exist_ok=True), path.write_bytes(data)),
    "overwrite": _write_in_place,
    "folder": lambda path, *_: path.mkdir(parents=True),
    "link": lambda path, other, _: path.symlink_to("nowhere/" + other.name),
    "hard link": lambda path, other, _: os.link(other, path, follow_symlinks=False),
    "pipe": lambda path, *_: (os.mkfifo(pipe := path.with_name("pipe")), pipe.chmod(0o600)),
    "mode": lambda path, *_: path.chmod(0o751),
    "move": lambda path, other, _: path.rename(other),
    "remove": lambda path, *_: shutil.rmtree(path) if path.is_dir() else path.unlink(),
}
STEPS = st.lists(st.tuples(st.sampled_from(sorted(ACTIONS)), NAMES, NAMES, CONTENTS), max_size=12)
# So that most steps find something to work on.
FURNITURE = [("write", name, name, b"0") for name in ("a", "d/a", "d/e/a")]


def apply(root, steps):
    for action, name, other, data in steps:
        with contextlib.suppress(OSError):
            ACTIONS[action](root / name, root / other, data)


def describe(root):
    def one(path):
        found = path.lstat()
        if stat.S_ISREG(found.st_mode):
            return found.st_mode, found.st_mtime_ns, found.st_nlink, path.read_bytes()
        return found.st_mode, found.st_mtime_ns, os.readlink(path) if path.is_symlink() else None

    return {str(path.relative_to(root)): one(path) for path in root.rglob("*")}


@contextlib.contextmanager
def at_depth(root, depth, name="d"):
    """A descriptor of the folder that far down, which is made if need be."""
    folder = os.open(root, os.O_RDONLY)
    try:
        for _ in range(depth):
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, dir_fd=folder)
            parent, folder = folder, os.open(name, os.O_RDONLY, dir_fd=folder)
            os.close(parent)
        yield folder
    finally:
        os.close(folder)


@contextlib.contextmanager
def counting(*functions):
    """Yields a list that gets the arguments of each call to those functions of `os`."""
    calls, originals = [], {name: getattr(os, name) for name in functions}

    def counted(function):
        return lambda *arguments, **options: calls.append(arguments) or function(*arguments, **options)

    vars(os).update({name: counted(function) for name, function in originals.items()})
    try:
        yield calls
    finally:
        vars(os).update(originals)
