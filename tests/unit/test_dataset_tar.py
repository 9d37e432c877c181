"""A folder to a tar and back, and tars that nobody has checked."""

import asyncio
import contextlib
import io
import os
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import files_in, write_files
from warmcell._util.sparse import PAGE
from warmcell.bundle import bases
from warmcell.catalog import tar
from warmcell.errors import InvalidInput, LimitExceeded
from warmcell.sdk import folder_tar


def tar_of(*members):
    """Each is a name, a type and a link's target."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as writer:
        for name, kind, target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.size = kind, target, int(kind == tarfile.REGTYPE)
            writer.addfile(member, io.BytesIO(b"x"))
    return archive.getvalue()


def with_headers(own, content, of_all=None):
    archive, member = io.BytesIO(), tarfile.TarInfo("a")
    member.pax_headers, member.size = own, len(content)
    with tarfile.open(fileobj=archive, mode="w", pax_headers=of_all) as writer:
        writer.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def unpacked(content, folder):
    (folder / "tar").write_bytes(content)
    totals = tar.measure(folder / "tar")
    tar.unpack(folder / "tar", folder / "tree")
    return totals


def packed(folder):
    async def read():
        return b"".join([chunk async for chunk in folder_tar.stream(folder)])

    return asyncio.run(read())


def test_a_folder_comes_back_and_anyone_can_read_it(tmp_path):
    files = {"a/b/" + "c" * 200: "long", "ü ñ.csv": "x" * 3_000_000, os.fsdecode(b"\xe9"): "", ".hidden": "h"}
    write_files(tmp_path / "in", files)
    before = os.umask(0o077)
    try:
        totals = unpacked(packed(tmp_path / "in"), tmp_path)
    finally:
        os.umask(before)
    assert files_in(tmp_path / "tree") == files
    assert totals[:2] == (4, 3_000_005)
    assert all(path.stat().st_mode & 0o004 for path in (tmp_path / "tree").rglob("*"))


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda path: path.symlink_to("../outside"), "leads out of the folder; put a copy"),
        (os.mkfifo, "not a plain file"),
        (lambda path: path.parent.rmdir(), "cannot read .*No such file"),
    ],
)
def test_what_a_folder_may_not_have(tmp_path, make, complaint):
    (tmp_path / "in").mkdir()
    make(tmp_path / "in/odd")
    with pytest.raises(InvalidInput, match=complaint):
        packed(tmp_path / "in")


FILE, LINK, HARD = tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE
SPARSE = {"GNU.sparse.major": "1", "GNU.sparse.minor": "0"}
TWO = tar_of(("a", FILE, ""), ("b", FILE, ""))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "plain tar"),
        (b"\x1f\x8b" + os.urandom(2000), "no compression"),
        (TWO[:1024], "cut short"),
        (TWO[:1024] + b"junk" * 1000, "damaged"),
        (tar_of(("a" * (2 << 20), FILE, "")), "header that is too large"),
        (with_headers(SPARSE, b"100000\n" + b"1\n" * 200_000), "header that is too large"),
        (with_headers({}, b"", {f"key{n}": "" for n in range(100)}), "too many global headers"),
        (tar_of(("../a", FILE, "")), "outside the dataset"),
        (tar_of(("/a", FILE, "")), "outside the dataset"),
        (tar_of(("a", HARD, "../tar")), "outside the dataset"),
        (tar_of(("a", HARD, "b")), "hard link to no file"),
        (tar_of(("a", tarfile.CHRTYPE, "")), "not a plain file"),
        (tar_of(("a", LINK, ".."), ("a/b", FILE, "")), "twice"),
        (tar_of(("a/" * 65, FILE, "")), "too long"),
        (tar_of(("a" * 256, FILE, "")), "too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_tar_may_not_have(tmp_path, content, complaint):
    with pytest.raises((InvalidInput, LimitExceeded), match=complaint):
        unpacked(content, tmp_path)


def test_the_limit_on_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(tar, "MAX_DATASET_ENTRIES", 3)
    with pytest.raises(LimitExceeded, match="may have 3 files and folders"):
        unpacked(tar_of(("a/b/c/d", FILE, "")), tmp_path)


PATHS = st.lists(st.sampled_from(["a", "b", "..", ".", ""]), max_size=3).map("/".join)


@given(st.lists(st.tuples(PATHS, st.sampled_from([FILE, LINK, HARD, tarfile.DIRTYPE]), PATHS), max_size=5))
def test_no_tar_writes_outside_its_tree(members):
    with tempfile.TemporaryDirectory() as top:
        (folder := Path(top, "entry")).mkdir()
        with contextlib.suppress(InvalidInput):
            unpacked(tar_of(*members), folder)
        assert os.listdir(top) == ["entry"]
        assert set(os.listdir(folder)) <= {"tar", "tree"}


@given(*[st.dictionaries(st.sampled_from(range(0, 32, 4)), st.integers(1, 4))] * 2)
def test_a_merged_base_has_each_page_once_and_the_upper_wins(upper, lower):
    def extents(runs, byte, shift):
        return [((start + shift) * PAGE, byte * count * PAGE) for start, count in runs.items()]

    def pages(found):
        return [(at + n, data[n]) for at, data in found for n in range(0, len(data), PAGE)]

    upper, lower = extents(upper, b"u", 1), extents(lower, b"l", 0)
    expected = dict(pages(lower)) | dict(pages(upper))
    assert sorted(pages(bases.merged(upper, lower, 40 * PAGE))) == sorted(expected.items())
