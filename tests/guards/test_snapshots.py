"""A suspended kernel's memory is secret, and runs only as it was written."""

import dataclasses
import os
import shutil

import pytest

from helpers import run, value, vmms
from warmcell._util import scratch, sparse
from warmcell.errors import IntegrityError
from warmcell.kernel.kernel import Kernel
from warmcell.kernel.lifecycle import State as KernelState
from warmcell.storage.artifacts import Artifact


def snapshot_of(kernel):
    return kernel.process.snapshot.path(kernel.folder)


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
