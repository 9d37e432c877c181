"""The copy of /workspace that a guest under gVisor keeps on its disk."""

import contextlib
import errno
import itertools
import os
import shutil
import stat
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmcell_guest import archive
from warmcell_guest.archive import CHUNK, Archive

NAMES = st.sampled_from(["a", "b", "d", "d/a", "d/e", "d/e/é\udcff"])
CONTENTS = st.sampled_from(
    [b"", b"1", b"2" * 5000, bytes(CHUNK + 9000) + b"3" + bytes(9000) + b"3", b"4" * CHUNK + bytes(CHUNK)]
)
ACTIONS = {
    "write": lambda path, _, data: path.write_bytes(data),
    "append": lambda path, _, data: path.write_bytes(path.read_bytes() + data),
    "folder": lambda path, *_: path.mkdir(),
    "link": lambda path, other, _: path.symlink_to("nowhere/" + other.name),
    "hard link": lambda path, other, _: other.is_symlink() or path.hardlink_to(other),
    "pipe": lambda path, *_: (os.mkfifo(pipe := path.with_name("pipe")), pipe.chmod(0o600)),
    "mode": lambda path, *_: path.chmod(0o751),
    "move": lambda path, other, _: path.rename(other),
    "remove": lambda path, *_: shutil.rmtree(path) if path.is_dir() else path.unlink(),
}
STEPS = st.lists(st.tuples(st.sampled_from(sorted(ACTIONS)), NAMES, NAMES, CONTENTS), max_size=8)


def apply(root, steps):
    for action, name, other, data in steps:
        with contextlib.suppress(OSError):
            ACTIONS[action](root / name, root / other, data)


def describe(root):
    def one(path):
        found = path.lstat()
        if stat.S_ISREG(found.st_mode):
            return found.st_mode, found.st_mtime_ns, found.st_nlink, path.read_bytes()
        return found.st_mode, os.readlink(path) if path.is_symlink() else None

    return {str(path.relative_to(root)): one(path) for path in root.rglob("*")}


def unpacked(disk):
    with tempfile.TemporaryDirectory() as folder:
        Archive.unpack(disk.fileno(), Path(folder))
        return describe(Path(folder))


@pytest.fixture(autouse=True, scope="module")
def _no_waiting_for_the_disk():
    with mock.patch.object(os, "fdatasync"):
        yield


@contextlib.contextmanager
def empty():
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as disk:
        yield Path(folder), disk, Archive.new(disk.fileno(), Path(folder))


@given(st.lists(STEPS, max_size=4))
def test_what_is_unpacked_is_what_was_there(rounds):
    with empty() as (root, disk, kept):
        for steps in rounds:
            apply(root, steps)
            kept.update()
            assert unpacked(disk) == describe(root)


@given(STEPS, STEPS, st.integers(0, 4))
def test_an_update_that_is_cut_short_leaves_the_one_before(first, second, allowed):
    with empty() as (root, disk, kept):
        apply(root, first)
        kept.update()
        expected, writes, write = describe(root), itertools.count(), archive._write_all
        apply(root, second)

        def until_full(*arguments):
            if next(writes) == allowed:
                raise OSError("the disk is full")
            write(*arguments)

        with mock.patch.object(archive, "_write_all", until_full), contextlib.suppress(OSError):
            kept.update()
            expected = describe(root)
        assert unpacked(disk) == expected
        kept.update()
        assert unpacked(disk) == describe(root)


def test_a_file_that_is_replaced_as_we_look_is_not_lost():
    with empty() as (root, disk, kept):
        (root / "a").write_bytes(b"old")
        kept.update()
        (root / "a").write_bytes(b"newer")
        (root / "b").write_bytes(b"newest")
        with mock.patch.object(archive, "_walk", return_value=list(archive._walk(root))):
            (root / "b").replace(root / "a")
            kept.update()
        assert {name: found[-1] for name, found in unpacked(disk).items()} == {"a": b"old"}
        kept.update()
        assert unpacked(disk) == describe(root)


def test_a_file_that_cannot_be_opened_is_an_error_and_not_a_removal():
    with empty() as (root, disk, kept):
        (root / "a").write_bytes(b"1")
        kept.update()
        refusal = OSError(errno.EMFILE, "Too many open files")
        with mock.patch.object(os, "open", side_effect=refusal), pytest.raises(OSError, match="Too many"):
            kept.update()
        assert unpacked(disk) == describe(root)


def test_space_is_used_again_and_given_back():
    with empty() as (root, disk, kept):
        for _ in range(6):
            (root / "a").write_bytes(os.urandom(3 * CHUNK))
            kept.update()
            assert os.fstat(disk.fileno()).st_size < 7.1 * CHUNK
        for name in "bc":
            (root / "a").unlink(missing_ok=True)
            (root / name).touch()
            kept.update()
        assert os.fstat(disk.fileno()).st_size < CHUNK


def test_holes_take_no_space():
    with empty() as (root, disk, kept):
        with (root / "a").open("wb") as file:
            for number in range(20):
                os.pwrite(file.fileno(), b"1", number * CHUNK)
        kept.update()
        assert os.fstat(disk.fileno()).st_size < 2 * 20 * 4096


@pytest.mark.parametrize("offset", [0, -2])
def test_a_disk_that_is_not_whole_is_refused_and_left_alone(offset):
    with empty() as (root, disk, kept):
        (root / "a").write_bytes(b"1" * 100)
        kept.update()
        os.pwrite(disk.fileno(), b"?", offset % os.fstat(disk.fileno()).st_size)
        before = os.pread(disk.fileno(), CHUNK, 0)
        with pytest.raises(OSError, match="damaged, or was written by another backend"):
            unpacked(disk)
        assert os.pread(disk.fileno(), CHUNK, 0) == before
