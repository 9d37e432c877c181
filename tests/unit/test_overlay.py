"""The union of a shared folder and a kernel's own files, against one plain folder."""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
from pathlib import Path

from hypothesis import example, given
from hypothesis import strategies as st

from warmcell_guest.gvisor.overlay import Overlay

SHARED = ["a", "d/a", "d/e/a", "f/e/b"]
NAMES = st.sampled_from([*SHARED, "b", "d", "d/e", "f", "f/e", "g", "g/e", "g/e/a"])
ACTIONS = ["append", "create", "link", "mkdir", "move", "remove", "remove tree"]


class Plain:
    """Does what `Overlay` does, with one layer."""

    def __init__(self, folder):
        self.upper = folder

    def find(self, path):
        return self.upper, os.lstat(path, dir_fd=self.upper)

    def entries(self, folder):
        names = os.listdir(f"/proc/self/fd/{self.upper}/{folder}")
        return {name: stat.S_IFMT(self.find(f"{folder}/{name}")[1].st_mode) for name in names}

    def open(self, path, flags):
        return os.open(path, flags | os.O_NOFOLLOW, dir_fd=self.upper)

    def making(self, path):
        return contextlib.nullcontext()

    def remove(self, path):
        (os.rmdir if stat.S_ISDIR(self.find(path)[1].st_mode) else os.unlink)(path, dir_fd=self.upper)

    def rename(self, old, new):
        os.rename(old, new, src_dir_fd=self.upper, dst_dir_fd=self.upper)


def describe(layers, folder="."):
    def one(path, kind):
        if kind == stat.S_IFREG:
            with open(layers.open(path, os.O_RDONLY), "rb") as file:
                return file.read()
        return describe(layers, path) if kind == stat.S_IFDIR else kind

    return {name: one(f"{folder}/{name}", kind) for name, kind in layers.entries(folder).items()}


def is_reachable(tree, path):
    """The kernel finds a name's folder before it asks about the name."""
    return all(isinstance(tree := tree.get(name), dict) for name in Path(path).parts[:-1])


def act(layers, action, path, other):
    match action:
        case "append":
            with open(layers.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
                file.write(b"+")
        case "create":
            with layers.making(path):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o644, dir_fd=layers.upper))
        case "link":
            with layers.making(path):
                os.symlink(Path(path).name, path, dir_fd=layers.upper)  # a loop
        case "mkdir":
            with layers.making(path):
                os.mkdir(path, dir_fd=layers.upper)
        case "move":
            layers.rename(path, other)
        case "remove":
            layers.remove(path)
        case "remove tree":
            for name in layers.entries(path) if stat.S_ISDIR(layers.find(path)[1].st_mode) else ():
                act(layers, action, f"{path}/{name}", other)
            layers.remove(path)


def error_of(layers, step):
    try:
        act(layers, *step)
    except OSError as error:
        return error.errno
    return None


@given(st.lists(st.tuples(st.sampled_from(ACTIONS), NAMES, NAMES), max_size=12))
@example([("remove tree", "d", "a"), ("mkdir", "g", "a"), ("mkdir", "g/e", "a"), ("move", "g", "d")])
@example([("move", "a", "d"), ("mkdir", "g", "a"), ("move", "g", "a"), ("create", "a", "b")])
def test_it_behaves_as_a_copy_would_and_leaves_the_shared_folder_alone(steps):
    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as stack:
        folders = {name: Path(temporary, name) for name in ("upper", "lower", "scratch", "copy")}
        for name in SHARED:
            (path := folders["lower"] / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(name)
        shutil.copytree(folders["lower"], folders["copy"])
        for name, folder in folders.items():
            folder.mkdir(exist_ok=True)
            folders[name] = os.open(folder, os.O_PATH)
            stack.callback(os.close, folders[name])
        copy, lower = Plain(folders.pop("copy")), Plain(folders["lower"])
        layers, shared = Overlay(**folders), describe(lower)

        for step in steps:
            action, path, other = step
            is_nested = f"{other}/".startswith(f"{path}/") or path.startswith(f"{other}/")
            if action == "move" and (is_nested or not is_reachable(describe(copy), other)):
                continue
            if is_reachable(describe(copy), path) and (error := error_of(layers, step)) != errno.EXDEV:
                assert error == error_of(copy, step)
            assert describe(layers) == describe(copy)
        assert describe(lower) == shared
