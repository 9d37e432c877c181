"""How fast data goes in and out of a kernel, and what it costs asleep."""

import io
import os
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy
import zstandard
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

import races
import servers
from report import Row, Side
from servers import Server
from warmcell_guest.shared.wire import MIB

SIZE, LARGE = 64, 1024  # MiB

_ROUNDS, _LARGE_ROUNDS = 5, 3
# Each cell gives its own milliseconds. A read begins with nothing in the guest's cache.
_WRITE = """
import os, time
piece, began = os.urandom(1 << 20), time.perf_counter()
with open({path!r}, "wb") as file:
    for number in range({mib}):
        file.write(piece)
    os.fsync(file.fileno())
1000 * (time.perf_counter() - began)
"""
_READ = """
import os, time
with open({path!r}, "rb", buffering=0) as file:
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    began = time.perf_counter()
    while file.read(1 << 20):
        pass
    took = 1000 * (time.perf_counter() - began)
took
"""
_WRITE_NOISE = f"""
import os, numpy
bits = numpy.random.PCG64(0)
with open("noise", "wb") as file:
    for _ in range({LARGE}):
        file.write(bits.random_raw(1 << 17))
"""
_NUMBERS = f"numpy.tile(numpy.random.default_rng(0).integers(0, 10**6, 1 << 20), {LARGE // 8})"


def measure(flags: list[str], options: Mapping[str, str]) -> Iterator[Row]:
    content = os.urandom(SIZE * MIB)
    with servers.warmcell(*flags) as server:
        yield from _transfers(server, content)
        yield _from_the_notebooks_folder(options, content)
        yield from _suspend_and_resume(server)
        yield _stored_file(server)


def _transfers(server: Server, content: bytes) -> Iterator[Row]:
    server.http.put("/api/datasets/noise", content=_tar("file", content)).raise_for_status()
    kernel = server.create(datasets=["noise"])

    def in_a_cell(cell: str, path: str) -> Callable[[], float]:
        return lambda: float(server.execute(kernel, cell.format(path=path, mib=SIZE)) or "")

    def upload() -> None:
        server.http.put(f"{kernel}/files/file", content=content).raise_for_status()

    def download() -> None:
        with server.http.stream("GET", f"{kernel}/files/file") as answer:
            assert sum(map(len, answer.iter_raw())) == len(content)

    write, read = in_a_cell(_WRITE, "own"), in_a_cell(_READ, "own")
    yield _race(f"An upload of {SIZE} MiB", lambda: _milliseconds(upload), "its own write", write, 2)
    yield _race(f"A download of {SIZE} MiB", lambda: _milliseconds(download), "its own read", read, 2)
    yield _race(f"{SIZE} MiB from a dataset", in_a_cell(_READ, "/data/noise/file"), "its own disk", read, 1.2)
    server.delete(kernel)


def _from_the_notebooks_folder(options: Mapping[str, str], content: bytes) -> Row:
    """A notebook's own files go back to the host, so the baseline is a kernel that shares none."""
    with tempfile.TemporaryDirectory() as folder, races.settings_in_environment(options):
        Path(folder, "file").write_bytes(content)
        with races.local("warmcell", cwd=folder) as notebook, servers.warmcell("--pool=0") as server:
            server.execute(kernel := server.create(), _WRITE.format(path="own", mib=SIZE))
            row = _race(
                f"{SIZE} MiB from the notebook's folder",
                lambda: float(notebook(_READ.format(path="file"), "text/plain").text),
                "its own disk",
                lambda: float(server.execute(kernel, _READ.format(path="own")) or ""),
                2,
            )
            server.delete(kernel)
    return row


def _suspend_and_resume(server: Server) -> Iterator[Row]:
    """The baseline is one thread that does to the same bytes in memory what a snapshot's format does."""
    server.execute(kernel := server.create(), f"import numpy; numbers = {_NUMBERS}")
    numbers, cipher = memoryview(eval(_NUMBERS, {"numpy": numpy})).cast("B"), AESGCM(bytes(32))
    records: list[bytes] = []

    def seal() -> None:
        compress = zstandard.ZstdCompressor(level=1).compress
        pieces = (numbers[at : at + MIB] for at in range(0, len(numbers), MIB))
        records[:] = (cipher.encrypt(bytes(12), compress(piece), None) for piece in pieces)

    def unseal() -> None:
        decompress = zstandard.ZstdDecompressor().decompress
        for record in records:
            decompress(cipher.decrypt(bytes(12), record, None))

    steps = {
        "suspend": lambda: server.suspend(kernel),
        "compressing and encrypting": seal,
        "resume": lambda: server.http.post(f"{kernel}/resume").raise_for_status(),
        "decrypting and decompressing": unseal,
    }
    sides = [Side(name, []) for name in steps]
    for _ in range(_LARGE_ROUNDS):
        for side, step in zip(sides, steps.values(), strict=True):
            side.samples.append(_milliseconds(step))
    server.delete(kernel)
    for ours, theirs in (sides[:2], sides[2:]):
        yield Row.ratio(f"A {ours.name} of {LARGE} MiB", ours, theirs, 1.5)


def _stored_file(server: Server) -> Row:
    server.execute(kernel := server.create(), _WRITE_NOISE)
    server.suspend(kernel)
    stored = server.http.get(kernel).json()["warmcell"]["usage"]["disk_bytes"] / MIB
    server.delete(kernel)
    return Row(
        f"Stored asleep, against a cell's file of {LARGE} MiB", stored / LARGE, 1.1, f"{stored:.0f} MiB"
    )


def _race(name: str, ours: Callable[[], float], peer: str, theirs: Callable[[], float], target: float) -> Row:
    sides = Side("warmcell", []), Side(peer, [])
    for _ in range(_ROUNDS):
        sides[1].samples.append(theirs())
        sides[0].samples.append(ours())
    return Row.ratio(name, *sides, target)


def _milliseconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - start)


def _tar(name: str, content: bytes) -> bytes:
    member, archive = tarfile.TarInfo(name), io.BytesIO()
    member.size = len(content)
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()
