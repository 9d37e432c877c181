"""The copy of /workspace that a guest under gVisor keeps on its disk."""

import contextlib
import errno
import itertools
import mmap
import os
import stat
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from workspaces import FURNITURE, STEPS, apply, at_depth, counting, describe

from warmcell_guest.agent import linux
from warmcell_guest.gvisor import archive_disk
from warmcell_guest.gvisor.archive import Archive
from warmcell_guest.gvisor.archive_format import BLOCK, CHUNK, FORMAT, decode_chunk, encode_chunk
from warmcell_guest.gvisor.space import Space

VERSION_1 = Path(__file__).with_name("archive_version_1.bin")  # written by the release that had that format
FULL = OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture(autouse=True, scope="module")
def _no_waiting_for_the_disk():
    with mock.patch.object(os, "fdatasync"):
        yield


@contextlib.contextmanager
def opened(disk, how=Archive.unpack):
    folder = tempfile.mkdtemp()
    try:
        kept = how(disk.fileno(), folder)
        with contextlib.closing(kept.tree):
            yield Path(folder), kept
    finally:
        subprocess.run(["rm", "-rf", folder], check=True)  # at any depth


@contextlib.contextmanager
def empty():
    with tempfile.TemporaryFile() as disk, opened(disk, Archive.new) as (root, kept):
        yield root, disk, kept


def unpacked(disk):
    with opened(disk) as (root, _):
        return describe(root)


def contents(disk):
    return {name: found[-1] for name, found in unpacked(disk).items()}


def size_of(disk):
    return os.fstat(disk.fileno()).st_size


@settings(max_examples=40)
@given(st.lists(st.lists(STEPS, max_size=3), max_size=2), st.sampled_from([0, 1 << 16]))
def test_what_is_unpacked_is_what_was_there_through_restarts(lives, least_to_compact):
    limits = {"_LEAST_TO_COMPACT": least_to_compact, "_SEGMENT_ITEMS": 3}
    with empty() as (_, disk, _), mock.patch.multiple(archive_disk, **limits):
        for rounds in [[FURNITURE], *lives]:
            with opened(disk) as (root, kept):
                for steps in rounds:
                    apply(root, steps)
                    kept.update_thoroughly()
                    assert unpacked(disk) == describe(root)


@settings(max_examples=40)
@given(STEPS, STEPS, STEPS, st.integers(0, 5))
def test_an_update_that_is_cut_short_is_whole_or_nothing_and_heals(first, second, third, allowed):
    with empty() as (root, disk, kept), mock.patch.object(archive_disk, "_LEAST_TO_COMPACT", 0):
        apply(root, FURNITURE + first)
        kept.update_thoroughly()
        expected, writes, write = describe(root), itertools.count(), linux.write_all
        apply(root, second)

        def until_full(file, data, offset):
            if next(writes) >= allowed:
                write(file, data[: len(data) // 2 if offset else 0], offset)  # a sector is never torn
                raise FULL
            write(file, data, offset)

        with mock.patch.object(linux, "write_all", until_full), contextlib.suppress(OSError):
            kept.update_thoroughly()
            expected = describe(root)
        assert unpacked(disk) == expected
        apply(root, third)
        kept.update_thoroughly()
        assert unpacked(disk) == describe(root)


def test_a_header_that_may_have_been_written_keeps_what_it_leads_to():
    with empty() as (root, disk, kept):
        (root / "a").write_bytes(b"first")
        with mock.patch.object(os, "fdatasync", side_effect=[None, FULL]), pytest.raises(OSError, match="No"):
            kept.update()
        (root / "a").write_bytes(b"later")
        (root / "b").write_bytes(b"more")
        with mock.patch.object(os, "fdatasync", side_effect=FULL), pytest.raises(OSError, match="No space"):
            kept.update()
        assert contents(disk) == {"a": b"first"}


def test_a_disk_in_version_1_is_read_and_becomes_version_2_at_the_first_change():
    with tempfile.TemporaryFile(buffering=0) as disk:
        disk.write(VERSION_1.read_bytes())
        with opened(disk) as (root, kept):
            found = describe(root)
            assert {name: (one[0], *one[2:]) for name, one in found.items()} == {
                "d": (stat.S_IFDIR | 0o750, None),
                "d/empty": (stat.S_IFDIR | 0o755, None),
                "d/é\udcff": (stat.S_IFREG | 0o751, 2, b"text"),
                "same": (stat.S_IFREG | 0o751, 2, b"text"),
                "sparse": (stat.S_IFREG | 0o644, 1, bytes(2 * CHUNK + BLOCK) + b"end"),
                "link": (stat.S_IFLNK | 0o777, "d/nowhere"),
                "pipe": (stat.S_IFIFO | 0o600, None),
            }
            assert (found["same"][1], found["sparse"][1]) == (1, 2)
            kept.update()
            assert os.pread(disk.fileno(), len(FORMAT), 0) == b"warmcell files 1\n"
            (root / "same").write_bytes(b"changed")
            kept.update()
            assert os.pread(disk.fileno(), len(FORMAT), 0) == FORMAT
            assert unpacked(disk) == describe(root)


def test_an_update_costs_what_has_changed():
    def cost(others):
        with empty() as (root, disk, kept):
            (root / "d").mkdir()
            for number in range(others):
                (root / f"d/{number}").write_bytes(b"1")
            kept.update()
            kept.update_thoroughly()
            before = size_of(disk)
            (root / "d/new").write_bytes(b"2")
            (root / "d").rename(root / "e")
            with counting("open", "lstat", "listdir", "pread", "pwrite") as calls:
                kept.update_thoroughly()
            return len(calls), size_of(disk) - before < 500

    assert cost(1000) == cost(1) == (mock.ANY, True)


def test_a_write_through_a_mapping_is_found_while_it_lasts_and_after():
    with empty() as (root, disk, kept):
        (root / "a").write_bytes(b"1")
        with (root / "a").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
            mapped[:] = b"2"  # Linux sets the time only for this first write to the page
            kept.update()
            mapped[:] = b"3"
            kept.update_thoroughly([os.fstat(file.fileno()).st_ino])
            assert contents(disk) == {"a": b"3"}
            mapped[:] = b"4"
        kept.update_thoroughly()
        assert contents(disk) == {"a": b"4"}


def test_a_write_through_a_short_lived_link_is_found():
    with empty() as (root, disk, kept):
        (root / "a").write_bytes(b"old")
        kept.update_thoroughly()
        (root / "b").hardlink_to(root / "a")
        (root / "b").write_bytes(b"newer")
        (root / "b").unlink()
        kept.update()
        assert contents(disk) == {"a": b"newer"}


def test_a_tree_beyond_path_max_is_kept_and_unpacked_in_linear_time():
    depth = 2500
    with empty() as (root, disk, kept):
        (root / "top").write_bytes(b"data")
        with at_depth(root, depth) as bottom:
            os.link(root / "top", "bottom", dst_dir_fd=bottom)
        with counting("open") as calls:
            kept.update()
        with counting("open") as more, opened(disk) as (copy, _):
            assert len(calls) + len(more) < 6 * depth
            with at_depth(copy, depth) as bottom:
                assert os.path.samestat(os.stat("bottom", dir_fd=bottom), (copy / "top").stat())


def test_a_file_that_is_replaced_as_we_look_is_not_lost():
    with empty() as (root, disk, kept):
        (root / "a").write_bytes(b"old")
        kept.update()
        for data in (b"newer", b"newest"):
            kept.tree.refresh()
            (root / "b").write_bytes(data)
            (root / "b").replace(root / "a")
        with mock.patch.object(kept.tree, "refresh"):
            kept.update()
        assert contents(disk) == {"a": b"old"}
        kept.update()
        assert unpacked(disk) == describe(root)


def test_a_file_that_cannot_be_opened_is_an_error_and_not_a_removal():
    with empty() as (root, disk, kept):
        apply(root, FURNITURE)
        kept.update()
        before = describe(root)
        (root / "d/a").write_bytes(b"2")
        refusal = OSError(errno.EMFILE, "Too many open files")
        with mock.patch.object(os, "open", side_effect=refusal), pytest.raises(OSError, match="Too many"):
            kept.update()
        assert unpacked(disk) == before
        kept.update()
        assert unpacked(disk) == describe(root)


def test_space_is_used_again_and_given_back():
    with empty() as (root, disk, kept):
        for _ in range(6):
            (root / "a").write_bytes(os.urandom(3 * CHUNK))
            kept.update()
            assert size_of(disk) < 7.1 * CHUNK
        (root / "a").unlink()
        kept.update()
        assert size_of(disk) < CHUNK


def test_the_index_stays_small_however_many_lives_add_to_it():
    with empty() as (_, disk, _), mock.patch.object(archive_disk, "_LEAST_TO_COMPACT", 1000):
        for process in range(30):
            with opened(disk) as (root, kept):
                (root / "a").write_text(str(process))
                kept.update()
        assert size_of(disk) < BLOCK + 3000


def test_holes_take_no_space():
    with empty() as (root, disk, kept):
        with (root / "a").open("wb") as file:
            for number in range(20):
                os.pwrite(file.fileno(), b"1", number * CHUNK)
        kept.update()
        assert size_of(disk) < 2 * 20 * BLOCK


@pytest.mark.parametrize("offset", [0, len(FORMAT) - 2, len(FORMAT) + 8, BLOCK + 2, -2])
def test_a_disk_that_is_not_whole_is_refused_and_left_alone(offset):
    with empty() as (root, disk, kept):
        (root / "a").write_bytes(b"1" * 100)
        kept.update()
        os.pwrite(disk.fileno(), b"?", offset % size_of(disk))
        before = os.pread(disk.fileno(), CHUNK, 0)
        with pytest.raises(OSError, match="damaged, or was written by another backend"):
            unpacked(disk)
        assert os.pread(disk.fileno(), CHUNK, 0) == before


@given(st.lists(st.sampled_from([bytes(BLOCK), b"1" * BLOCK, bytes(100), b"2"]), max_size=9).map(b"".join))
def test_a_chunk_decodes_to_its_data(data):
    decoded = bytearray(len(data))
    for offset, run in decode_chunk(encode_chunk(data)):
        decoded[offset : offset + len(run)] = run
    assert decoded == data


@given(st.lists(st.tuples(st.integers(-9, 9), st.booleans()), max_size=40))
def test_space_is_never_given_out_twice_and_all_comes_back(steps):
    space, used = Space(10, [(15, 5)]), [(15, 5)]
    for number, lowest in steps:
        if number > 0:
            used.append((space.take(number, lowest=lowest), number))
        elif used:
            space.release([used.pop(number % len(used))])
        taken = [at for offset, length in used for at in range(offset, offset + length)]
        assert len({*range(10), *taken}) == 10 + len(taken)
        assert space.end == max(taken, default=9) + 1
