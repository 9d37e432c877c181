"""Files as objects: sparse, compressed, encrypted and authenticated. The functions here block.

    BATCH/0, BATCH/1, ...   packs: chunk*,  chunk = AES-256-GCM( zstd( up to 256 KiB of a file ) )
    BATCH/listing           "warmcell listing 1\\n"  AES-256-GCM( zstd( MessagePack( Listing ) ) )

A batch is what one upload writes. A listing may name chunks of earlier batches, so only what has changed is
sent again. Each chunk is bound to its digest and a listing to its own name, which the database holds. So the
bucket can neither change an object nor put an older one in its place.
"""

import collections
import contextlib
import hashlib
import itertools
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec
import zstandard

from warmcell._util import parallel, sparse
from warmcell._util.units import KIB, MIB
from warmcell.bundle import keys
from warmcell.bundle.keys import DataKey
from warmcell.cluster.bucket import Bucket
from warmcell.errors import IntegrityError

CHUNK = 256 * KIB
PACK = 8 * MIB
LEAST_USED = 0.25  # of a batch. With less, its chunks are sent again so that it can be swept

_FORMAT = b"warmcell listing 1\n"
_ZEROS = bytes(CHUNK)


class Chunk(msgspec.Struct, array_like=True, frozen=True):
    digest: bytes
    batch: str
    pack: int
    start: int
    length: int


class Node(msgspec.Struct, array_like=True, frozen=True):
    """A file, a folder or a symbolic link."""

    mode: int
    modified_ns: int
    size: int = 0
    target: bytes = b""
    chunks: dict[int, Chunk] = {}  # by offset. The rest is zeros


class Listing(msgspec.Struct, frozen=True):
    name: str = ""  # of its own object
    nodes: dict[bytes, Node] = {}  # by path
    batches: dict[str, int] = {}  # the size of each that it needs


class Packer:
    """Writes one listing, which begins with some of the nodes of an earlier one."""

    def __init__(self, bucket: Bucket, key: DataKey, earlier: Listing, kept: Iterable[bytes]) -> None:
        self._bucket = bucket
        self._key = key.derive(b"upload")
        self._nodes = {name: earlier.nodes[name] for name in kept}
        self._sizes = collections.Counter(earlier.batches)
        chunks, used = set(_chunks_of(earlier.nodes)), collections.Counter[str]()
        for chunk in chunks:
            used[chunk.batch] += chunk.length
        self._known = {
            chunk.digest: chunk
            for chunk in chunks
            if used[chunk.batch] >= LEAST_USED * self._sizes[chunk.batch]
        }

    def add(self, batch: str, paths: Mapping[bytes, Path]) -> None:
        """Upload whatever of these the bucket lacks, beneath the new prefix `batch`."""

        def put(numbered: tuple[int, bytes]) -> None:
            self._bucket.put(f"{batch}/{numbered[0]}", numbered[1])

        for _ in parallel.ordered_map(put, enumerate(self._packs(batch, paths))):
            pass

    def finish(self, batch: str) -> Listing:
        needed = {batch, *(chunk.batch for chunk in _chunks_of(self._nodes))}
        listing = Listing(f"{batch}/listing", self._nodes, {one: self._sizes[one] for one in sorted(needed)})
        plain = zstandard.compress(msgspec.msgpack.encode(listing))
        self._bucket.put(listing.name, _FORMAT + keys.seal(self._key, plain, listing.name))
        return listing

    def _packs(self, batch: str, paths: Mapping[bytes, Path]) -> Iterator[bytes]:
        def seal(piece: tuple[Node, int, bytes]) -> tuple[Node, int, bytes, bytes]:
            node, offset, data = piece
            digest = hashlib.sha256(data).digest()
            is_new = digest not in self._known
            sealed = keys.seal(self._key, zstandard.compress(data, level=1), digest.hex()) if is_new else b""
            return node, offset, digest, sealed

        number, pack = 0, bytearray()
        for node, offset, digest, sealed in parallel.ordered_map(seal, self._pieces(paths)):
            if digest not in self._known:
                self._known[digest] = Chunk(digest, batch, number, len(pack), len(sealed))
                self._sizes[batch] += len(sealed)
                pack += sealed
            node.chunks[offset] = self._known[digest]
            if len(pack) >= PACK:
                yield bytes(pack)
                number, pack = number + 1, bytearray()
        if pack:
            yield bytes(pack)

    def _pieces(self, paths: Mapping[bytes, Path]) -> Iterator[tuple[Node, int, bytes]]:
        for name, path in paths.items():
            found = path.lstat()
            target = os.fsencode(os.readlink(path)) if stat.S_ISLNK(found.st_mode) else b""
            self._nodes[name] = node = Node(found.st_mode, found.st_mtime_ns, found.st_size, target)
            if stat.S_ISREG(found.st_mode):
                for offset, data in sparse.read_aligned(path, CHUNK):
                    if data != _ZEROS:
                        yield node, offset, data


def read_listing(bucket: Bucket, key: DataKey, name: str) -> Listing:
    content = bucket.get(name)
    if not content.startswith(_FORMAT):
        raise IntegrityError(f"the object {name} is damaged, or is from a later warmcell")
    plain = _unseal(key.derive(b"upload"), content.removeprefix(_FORMAT), name, name)
    return msgspec.msgpack.decode(plain, type=Listing)


def unpack(bucket: Bucket, key: DataKey, nodes: Mapping[bytes, Node], folder: Path) -> None:
    """Make these in `folder`, where none of them is yet."""

    def fetch(pack: str) -> None:
        wanted = by_pack[pack]
        first = min(chunk.start for _, _, chunk in wanted)
        content = bucket.get(pack, range(first, max(chunk.start + chunk.length for _, _, chunk in wanted)))
        for path, pieces in itertools.groupby(wanted, key=lambda piece: piece[0]):
            with path.open("r+b") as file:
                for _, offset, chunk in pieces:
                    sealed = content[chunk.start - first : chunk.start - first + chunk.length]
                    data = _unseal(secret, sealed, chunk.digest.hex(), pack)
                    sparse.write(file, sparse.nonzero_runs(offset, data))

    secret, paths = key.derive(b"upload"), {folder / os.fsdecode(name): node for name, node in nodes.items()}
    by_pack: dict[str, list[tuple[Path, int, Chunk]]] = collections.defaultdict(list)
    for path, node in paths.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        if stat.S_ISDIR(node.mode):
            path.mkdir(exist_ok=True)
        elif stat.S_ISLNK(node.mode):
            path.symlink_to(os.fsdecode(node.target))
        else:
            sparse.create(path, node.size)
        for offset, chunk in node.chunks.items():
            by_pack[f"{chunk.batch}/{chunk.pack}"].append((path, offset, chunk))
    with contextlib.closing(parallel.ordered_map(fetch, by_pack)) as fetches:
        for _ in fetches:
            pass
    for path, node in paths.items():
        if not stat.S_ISLNK(node.mode):
            path.chmod(node.mode & 0o777)
        os.utime(path, ns=(node.modified_ns, node.modified_ns), follow_symlinks=False)


def everything_in(folder: Path, *, but: Iterable[str] = ()) -> dict[bytes, Path]:
    """By path, without following links. `but` has names at its top."""
    found = {}
    for entry in sorted(set(os.listdir(folder)).difference(but)):
        found[name := os.fsencode(entry)] = path = folder / entry
        if stat.S_ISDIR(path.lstat().st_mode):
            found |= {name + b"/" + inner: one for inner, one in everything_in(path).items()}
    return found


def _chunks_of(nodes: Mapping[bytes, Node]) -> Iterator[Chunk]:
    return (chunk for node in nodes.values() for chunk in node.chunks.values())


def _unseal(key: bytes, sealed: bytes, bound_to: str, name: str) -> bytes:
    try:
        return zstandard.decompress(keys.unseal(key, sealed, bound_to, "object"))
    except IntegrityError:
        raise IntegrityError(f"the object {name} has been changed; put it back from a backup") from None
