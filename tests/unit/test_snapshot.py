"""The snapshot file: small, secret, and read only as it was written."""

import ctypes
import dataclasses
import mmap
import os

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from warmcell._util import sparse
from warmcell.bundle.keys import DataKey
from warmcell.bundle.snapshot_file import SnapshotFile
from warmcell.errors import IntegrityError
from warmcell.machine.base import MachineState

PAGES = [(n << 20, bytes([n]) * (1 << 19)) for n in range(5)]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    snapshot = SnapshotFile(home / "snapshot", DataKey("kernel").derive, "kernel", "template", os.urandom(32))
    snapshot.write(MachineState(b"devices", PAGES))
    return snapshot


def test_it_is_small_private_and_reads_back(written):
    state = written.read()
    assert (state.devices, list(state.pages)) == (b"devices", PAGES)
    assert (written.path.stat().st_size < 2000, written.path.stat().st_mode & 0o777) == (True, 0o600)
    assert zstandard.FRAME_HEADER not in written.path.read_bytes()


def test_a_large_one_reads_back_and_does_not_fill_the_page_cache(written):
    large = dataclasses.replace(written, path=written.path.with_name("large"))
    pages = [(n << 20, os.urandom(1 << 20)) for n in range(80)]
    size = large.write(MachineState(b"devices", pages))
    cached = ctypes.create_string_buffer(size // sparse.PAGE + 1)
    with large.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
        assert ctypes.CDLL(None).mincore(ctypes.byref(ctypes.c_char.from_buffer(mapped)), size, cached) == 0
    assert sum(cached.raw) < len(cached) / 2 or sparse.is_in_memory(large.path)
    assert list(large.read().pages) == pages


@given(st.data(), st.sampled_from(["change", "cut", "insert"]))
def test_any_damage_is_refused(written, data, how):
    whole = written.path.read_bytes()
    at = data.draw(st.integers(0, len(whole) - 1))
    rest = {"change": bytes([whole[at] ^ 1]) + whole[at + 1 :], "cut": b"", "insert": b"\0" + whole[at:]}[how]
    damaged = dataclasses.replace(written, path=written.path.with_name("damaged"))
    damaged.path.write_bytes(whole[:at] + rest)
    with pytest.raises(IntegrityError, match="the snapshot of kernel kernel is refused"):
        list(damaged.read().pages)


@pytest.mark.parametrize("field", ["kernel_id", "template_id", "derive"])
def test_it_is_bound_to_its_kernel_template_and_key(written, field):
    with pytest.raises(IntegrityError):
        dataclasses.replace(
            written, **{field: DataKey("kernel").derive if field == "derive" else "other"}
        ).read()
