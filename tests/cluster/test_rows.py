"""The statements on which the fence and the sweep rest, and builds that hosts share."""

import asyncio
import math
import uuid

import pytest

from warmcell.cluster import batches, placements
from warmcell.cluster.packs import Listing
from warmcell.cluster.placements import Claim, Columns, Contents, Placements
from warmcell.errors import Unavailable
from warmcell.storage.artifacts import ArtifactStore


def contents(model):
    return Contents(Columns(None, "", model, None, 0, None, 0, 0, 0, 0), None, None, None, None)


def test_only_the_holder_of_the_latest_epoch_can_write_and_only_forwards(join, tmp_path):
    database = join(tmp_path / "home").database
    rows, first = Placements(database), Claim(str(uuid.uuid4()), "a", 1, 2)
    for worker in "ab":
        database.run("INSERT INTO workers VALUES (?, '', ?, '')", worker, math.inf)
    rows.write(first, contents("written"), lambda run: placements.insert(run, first, "ada", "", ""))
    held = rows.get(first.kernel)

    def refused(action, *arguments):
        with pytest.raises(Unavailable):
            action(*arguments)
        assert rows.get(first.kernel).model == "written"

    refused(rows.claim, held, "b")
    refused(rows.write, first._replace(revision=1), contents("late"))
    database.run("DELETE FROM workers WHERE id = 'a'")
    refused(rows.write, first._replace(revision=3), contents("with no lease"))
    refused(rows.claim, held, "a")
    second = rows.claim(held, "b")
    refused(rows.claim, held, "b")
    third = rows.claim(rows.get(first.kernel), "b")
    refused(rows.write, second._replace(revision=9), contents("of an earlier epoch"))
    assert [rows.delete(*claim[:3]) for claim in (first, second, third)] == [False, False, True]


def test_an_upload_that_has_been_swept_cannot_be_committed(join, tmp_path):
    shared = join(tmp_path / "home")
    prefix = batches.begin(shared.database, "kernels/a")
    shared.bucket.put(f"{prefix}/0", b"x")
    batches.sweep(shared.database, shared.bucket, 0)
    with pytest.raises(Unavailable, match="was swept"):
        batches.keep(shared.database.run, "kernels/a", Listing("", {}, {prefix: 1}))


async def test_of_hosts_that_need_an_artifact_at_once_one_builds_it(join, tmp_path):
    async def build(staging):
        builds.append(staging)
        (staging / "rootfs").write_text(staging.name)
        return {}

    homes, builds = [tmp_path / name for name in "abc"], []
    for home in homes:
        join(home)
    found = await asyncio.gather(
        *(ArtifactStore(home, "roots").obtain("inputs", build, print) for home in homes)
    )
    assert [(one / "rootfs").read_text() for one in found] == [builds[0].name] * 3
    assert (len(builds), [ArtifactStore(home, "roots").find("inputs").id for home in homes]) == (
        1,
        [found[0].id] * 3,
    )
