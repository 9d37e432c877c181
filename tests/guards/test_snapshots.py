"""A suspended kernel's memory is secret, and runs only as it was written."""

import ctypes
import dataclasses
import mmap
import os
import shutil

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from helpers import run, value, vmms
from warmcell.errors import IntegrityError
from warmcell.image.shelf import Artifact
from warmcell.kernel.kernel import Kernel
from warmcell.kernel.lifecycle import State as KernelState
from warmcell.kernel.snapshot import Snapshot
from warmcell.machine import scratch, sparse
from warmcell.machine.base import State

PAGES = [(n << 20, bytes([n]) * (1 << 19)) for n in range(5)]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    snapshot = Snapshot(home / "snapshot", home, "kernel", "template", os.urandom(32))
    snapshot.write(State(b"devices", PAGES))
    return snapshot


def test_it_is_small_private_and_reads_back(written):
    state = written.read()
    assert (state.devices, list(state.pages)) == (b"devices", PAGES)
    assert (written.path.stat().st_size < 2000, written.path.stat().st_mode & 0o777) == (True, 0o600)
    assert zstandard.FRAME_HEADER not in written.path.read_bytes()


def test_a_large_one_reads_back_and_does_not_fill_the_page_cache(written):
    large = dataclasses.replace(written, path=written.home / "large")
    pages = [(n << 20, os.urandom(1 << 20)) for n in range(80)]
    size = large.write(State(b"devices", pages))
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


@pytest.mark.parametrize("field", ["kernel_id", "template_id", "home"])
def test_it_is_bound_to_its_kernel_template_and_host(written, tmp_path, field):
    with pytest.raises(IntegrityError):
        dataclasses.replace(written, **{field: tmp_path if field == "home" else "other"}).read()


def snapshot_of(kernel):
    return kernel.life.memento.path(kernel.folder)


async def test_a_changed_swapped_or_old_snapshot_never_runs_and_the_original_still_does(start):
    kernel, other, secret = await start(), await start(), os.urandom(32).hex()
    await kernel.suspend()
    old = snapshot_of(kernel).read_bytes()
    await run(kernel, f"secret = {secret!r}")
    await kernel.suspend()
    await other.suspend()
    good = (path := snapshot_of(kernel)).read_bytes()
    assert secret.encode() not in good
    for bad in (
        good[:-99] + b"!" * 9 + good[-90:],
        good[:-20],
        old,
        snapshot_of(other).read_bytes(),
    ):
        path.write_bytes(bad)
        with pytest.raises(IntegrityError, match=f"snapshot of kernel {kernel.id} is refused"):
            await kernel.resume()
        assert (kernel.state, vmms()) == (KernelState.SUSPENDED, [])
    path.write_bytes(good)
    assert await value(kernel, "secret") == secret


async def test_a_changed_template_never_runs(template):
    with scratch.folder(template.home) as home:
        shutil.copy(template.home / "key", home)
        copy = shutil.copytree(
            template.artifact.path,
            home / "templates" / template.id,
            copy_function=lambda *paths: sparse.copy(*map(type(home), paths)),
        )
        twin = dataclasses.replace(template, artifact=Artifact(copy))
        async with Kernel(twin) as kernel:
            await kernel.suspend()
            with (copy / "memory").open("r+b") as memory:
                memory.write(b"changed")
            for action in (kernel.resume, Kernel(twin).start):
                with pytest.raises(IntegrityError, match=f"template {template.id} is refused"):
                    await action()
            assert vmms() == []
