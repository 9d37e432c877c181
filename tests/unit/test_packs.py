"""Files go into a bucket's objects and come back as they were, and only their changes are sent again."""

import os
import random
import stat
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmcell._util import sparse
from warmcell.bundle.keys import DataKey
from warmcell.cluster import packs
from warmcell.cluster.packs import CHUNK, Listing, Packer
from warmcell.errors import IntegrityError

KEY = DataKey("kernel")


class Bucket(dict):
    def put(self, name, content):
        assert name not in self, "an object was overwritten"
        self[name] = content

    def get(self, name, span=None):
        return self[name][span.start : span.stop] if span else self[name]


def upload(bucket, folder, earlier=None):
    packer = Packer(bucket, KEY, earlier or Listing(), ())
    packer.add(batch := f"batch-{len(bucket)}", packs.everything_in(folder))
    return packer.finish(batch)


def download(bucket, listing, folder, key=KEY):
    folder.mkdir()
    packs.unpack(bucket, key, packs.read_listing(bucket, key, listing.name).nodes, folder)
    return described(folder)


def described(folder):
    def content(path):
        return os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()

    paths = packs.everything_in(folder).items()
    return {name: (path.lstat().st_mode, path.lstat().st_mtime_ns, content(path)) for name, path in paths}


writes = st.lists(st.tuples(st.integers(0, 5 * CHUNK), st.integers(0, CHUNK + 9), st.booleans()), max_size=4)


@settings(max_examples=30)
@given(st.lists(st.tuples(writes, st.integers(0, 6 * CHUNK)), min_size=1, max_size=4))
def test_each_version_of_a_sparse_file_comes_back_from_only_the_batches_that_it_names(versions):
    bucket, listing, noise = Bucket(), None, random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        (source := Path(name, "source")).mkdir()
        (source / "disk").touch()
        for number, (changes, size) in enumerate(versions):
            with (source / "disk").open("r+b") as file:
                sparse.write(
                    file, [(at, bytes(n) if zeros else noise.randbytes(n)) for at, n, zeros in changes]
                )
                file.truncate(size)
            listing = upload(bucket, source, listing)
            swept = Bucket({key: one for key, one in bucket.items() if key.split("/")[0] in listing.batches})
            assert download(swept, listing, Path(name, str(number))) == described(source)


def test_a_tree_keeps_its_links_modes_times_and_odd_names_and_follows_no_link(tmp_path):
    (source := tmp_path / "source" / "a b").mkdir(parents=True)
    (tmp_path / "outside").write_text("not to be read")
    (source / os.fsdecode(b"\xff\n")).write_bytes(b"x")
    (source / "program").touch(0o755)
    (source / "empty").mkdir(0o555)
    (source / "link").symlink_to(tmp_path / "outside")
    (source / "loop").symlink_to("..")
    bucket = Bucket()
    listing = upload(bucket, source.parent)
    assert download(bucket, listing, tmp_path / "copy") == described(source.parent)
    assert [node.chunks for node in listing.nodes.values() if stat.S_ISLNK(node.mode)] == [{}, {}]
    with pytest.raises(IntegrityError, match="has been changed"):
        download(bucket, listing, tmp_path / "other", DataKey("kernel"))


def test_one_changed_byte_sends_one_chunk_and_holes_stay_holes(tmp_path):
    (source := tmp_path / "source").mkdir()
    sparse.create(source / "disk", 1 << 40, [(1 << 30, random.Random(0).randbytes(40 * CHUNK))])
    first = upload(bucket := Bucket(), source)
    with (source / "disk").open("r+b") as file:
        sparse.write(file, [((1 << 30) + 5, b"changed")])
    second = upload(bucket, source, first)
    assert [round(size / CHUNK) for size in second.batches.values()] == [40, 1]
    packs.unpack(bucket, KEY, second.nodes, tmp_path / "copy")
    assert list(sparse.read(tmp_path / "copy/disk")) == list(sparse.read(source / "disk"))


def test_a_batch_that_is_mostly_unused_is_let_go(tmp_path):
    (tmp_path / "disk").write_bytes(random.Random(0).randbytes(10 * CHUNK))
    first = upload(bucket := Bucket(), tmp_path)
    os.truncate(tmp_path / "disk", CHUNK)
    second = upload(bucket, tmp_path, first)
    assert (set(first.batches) < set(second.batches), len(upload(bucket, tmp_path, second).batches)) == (
        True,
        1,
    )
