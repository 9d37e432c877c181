"""`open_beneath`, against the host kernel's own RESOLVE_BENEATH."""

import ctypes
import errno
import os
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmcell_guest.beneath import open_beneath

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
