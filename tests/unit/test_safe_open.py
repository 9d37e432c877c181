"""`open_beneath`, against the host kernel's own RESOLVE_BENEATH."""

import ctypes
import errno
import os
import resource
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from workspaces import at_depth, counting

from warmcell_guest.agent.fs.safe_open import open_beneath, remove_tree

LINKS = {
    "up": "..",
    "d/up": "..",
    "d/out": "../..",
    "root": "/",
    "loop": "loop",
    "to": "d/file",
    "lost": "no",
}
STEPS = st.sampled_from([".", "..", "d", "file", "no", *map(os.path.basename, LINKS)])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("beneath") / "root").mkdir()
    (folder / "d").mkdir()
    (folder / "d/file").touch()
    for name, target in LINKS.items():
        (folder / name).symlink_to(target)
    yield (descriptor := os.open(folder, os.O_PATH))
    os.close(descriptor)


def as_linux_does(root, path, flags):
    how = struct.pack("QQQ", flags, 0, 8)
    file = ctypes.CDLL(None, use_errno=True).syscall(437, root, path.encode(), how, ctypes.c_size_t(len(how)))
    if file < 0:
        raise OSError(ctypes.get_errno(), "")
    return file


def outcome(opener, root, path):
    try:
        file = opener(root, path, os.O_RDONLY)
    except OSError as error:
        return errno.errorcode[error.errno]
    try:
        return os.fstat(file).st_ino
    finally:
        os.close(file)


@settings(max_examples=600)
@given(st.lists(STEPS, min_size=1, max_size=5).map("/".join))
def test_it_opens_and_refuses_the_same(root, path):
    assert outcome(open_beneath, root, path) == outcome(as_linux_does, root, path)


def test_a_deep_path_is_made_and_removed_in_linear_time_with_few_descriptors(tmp_path):
    depth, (soft, hard) = 1900, resource.getrlimit(resource.RLIMIT_NOFILE)
    with at_depth(tmp_path, 0) as top, counting("open") as calls:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 20, hard))
        try:
            os.close(open_beneath(top, "d/" * depth, os.O_PATH, make_folders=True))
            assert os.path.isdir(tmp_path / ("d/" * depth))
            remove_tree(top, "d")
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert (os.listdir(tmp_path), len(calls) < 4 * depth) == ([], True)


def test_no_folder_is_made_where_a_link_points(root):
    with pytest.raises(FileNotFoundError):
        open_beneath(root, "lost/new", os.O_PATH, make_folders=True)
    assert not os.access("no", os.F_OK, dir_fd=root)


def test_a_removal_follows_no_link(tmp_path):
    for name in ("kept/file", "doomed/a/b/file", "doomed/c/file"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    (tmp_path / "doomed/a/link").symlink_to("../../kept")
    with at_depth(tmp_path, 0) as top:
        remove_tree(top, "doomed")
        with pytest.raises(FileNotFoundError):
            remove_tree(top, "doomed")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "kept"]
