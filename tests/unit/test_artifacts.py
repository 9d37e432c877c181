"""Builds are atomic, shared and authenticated."""

import asyncio
import shutil

import pytest

from warmcell.errors import IntegrityError
from warmcell.storage.artifacts import ArtifactStore


@pytest.fixture
def store(tmp_path):
    return ArtifactStore(tmp_path, "templates")


def writes(content):
    async def build(staging):
        (staging / "memory").write_bytes(content)
        return {}

    return build


async def test_two_builds_at_once_build_once(store):
    steps, builds = [], []

    async def build(staging):
        builds.append(staging)
        while not steps:
            await asyncio.sleep(0)
        return await writes(b"a")(staging)

    first, second = await asyncio.gather(*(store.obtain("same", build, steps.append) for _ in range(2)))
    assert (len(builds), first.id, steps) == (1, second.id, ["Waiting for another build"])


@pytest.mark.parametrize("failure", [RuntimeError, asyncio.CancelledError])
async def test_a_failed_build_leaves_nothing_and_keeps_the_last_good_one(store, tmp_path, failure):
    async def fail(staging):
        await writes(b"half")(staging)
        raise failure

    good = await store.obtain("inputs", writes(b"a"), print)
    with pytest.raises(failure):
        await store.obtain("inputs", fail, print, fresh=True)
    assert (store.paths(), store.find("inputs").id) == ([good.path], good.id)
    assert list(tmp_path.glob("run/*/*")) == []


@pytest.mark.parametrize("damage", [b"b" * 8192, b"a" * 4096, b"a" * 8192 + b"\0"], ids=len)
async def test_a_changed_or_cut_file_is_refused_by_name(store, damage):
    artifact = await store.obtain("inputs", writes(b"a" * 8192), print)
    await artifact.verify()
    (artifact / "memory").chmod(0o644)
    (artifact / "memory").write_bytes(damage)
    with pytest.raises(IntegrityError, match=f"template {artifact.id} is refused: its file 'memory'"):
        await artifact.verify()


async def test_a_swapped_artifact_is_refused(store):
    ours, other = [await store.obtain(content, writes(content), print) for content in (b"a", b"b")]
    shutil.rmtree(ours.path)
    shutil.copytree(other.path, ours.path)
    with pytest.raises(IntegrityError, match=f"template {ours.id} is refused"):
        store.find(b"a")


async def test_the_host_key_must_be_private(store, tmp_path):
    await store.obtain("inputs", writes(b"a"), print)
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600
    (tmp_path / "key").chmod(0o640)
    with pytest.raises(IntegrityError, match="chmod 600"):
        store.find("inputs")


async def test_what_a_process_uses_is_not_discarded(store):
    artifact = await store.obtain("inputs", writes(b"a"), print)
    assert not store.discard(artifact.path)
    await artifact.verify()
