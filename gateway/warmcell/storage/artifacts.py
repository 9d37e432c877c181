"""Immutable, authenticated folders, named by their content: the tools, root file systems, images, templates.

    home/KIND/ID/                the files, and manifest.json with the digest of each
    home/KIND/by-input/DIGEST    a link to the ID that these inputs last gave

An artifact is built in a scratch folder and renamed into place, so it is there whole or not at all.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import hmac
import os
import shutil
import stat
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, Protocol

import msgspec

from warmcell._util import aio, scratch, sparse
from warmcell.errors import IntegrityError, is_shortage
from warmcell.storage import hostkey

FORMAT = 1
SIGNATURE, NOTE = "signature", "verified"  # the two files that depend on the host

Metadata = dict[str, Any]
Progress = Callable[[str], None]  # is told each step of a build as it begins

_in_use: dict[Path, int] = {}


class Mirror(Protocol):
    """Shares artifacts among hosts, so that only one of them builds each."""

    kinds: tuple[str, ...]

    async def obtain(
        self,
        store: "ArtifactStore",
        inputs: object,
        find_or_build: Callable[[], Awaitable["Artifact"]],
        progress: Progress,
        *,
        fresh: bool,
    ) -> "Artifact": ...


mirrors: dict[Path, Mirror] = {}  # by `home`


class Manifest(msgspec.Struct):
    format: int
    files: dict[str, str]
    metadata: Metadata = msgspec.field(name="facts")


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:24]


def _file_digest(path: Path) -> str:
    """Skips zeros, so it is quick on a sparse file and the same however the file was copied."""
    hasher = hashlib.sha256(path.stat().st_size.to_bytes(8))
    for offset, page in sparse.nonzero_pages(sparse.read(path)):
        hasher.update(offset.to_bytes(8) + page)
    return hasher.hexdigest()


class Artifact:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = path.name
        self.kind = path.parent.name
        self.home = path.parent.parent
        try:
            manifest = msgspec.json.decode((path / "manifest.json").read_bytes(), type=Manifest)
            signature = (path / SIGNATURE).read_bytes()
        except (OSError, msgspec.DecodeError) as error:
            if is_shortage(error):
                raise
            raise self._refusal(f"its manifest cannot be read ({error})") from error
        if not any(
            hmac.compare_digest(signature, one) for one in _sign(self.home, self.kind, self.id, manifest)
        ):
            raise self._refusal("its manifest has changed, or was not written for it with this host's key")
        if manifest.format != FORMAT:
            raise self._refusal(f"it is in format {manifest.format}, from a later warmcell")
        self.metadata = manifest.metadata
        self._files = manifest.files

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    async def verify(self) -> None:
        """Refuse a file that has changed.

        Reading half a gigabyte for every clone would be slow. So a signed note keeps each file's inode
        and change time, which its owner cannot set, and the files are read only when those differ.
        """
        note = self._note()
        with contextlib.suppress(OSError):
            if hmac.compare_digest((self / NOTE).read_bytes(), note):
                return
        for name, expected in self._files.items():
            if await aio.in_thread(_file_digest, self / name) != expected:
                raise self._refusal(f"its file {name!r} has changed")
        with contextlib.suppress(OSError):
            (self / NOTE).write_bytes(note)

    def hold(self) -> None:
        """Keep `prune` away from this artifact for as long as this process lives."""
        if self.path not in _in_use:
            _in_use[self.path] = os.open(self.path, os.O_RDONLY)
            fcntl.flock(_in_use[self.path], fcntl.LOCK_SH)

    def _note(self) -> bytes:
        try:
            found = [(self / name).stat() for name in self._files]
        except OSError as error:
            raise self._refusal(f"{error.filename} is missing") from error
        return _sign(self.home, "verified", self.id, [(s.st_ino, s.st_size, s.st_ctime_ns) for s in found])[0]

    def _refusal(self, cause: str) -> IntegrityError:
        name = f"{self.kind.removesuffix('s')} {self.id}"
        return IntegrityError(f"{name} is refused: {cause}. Remove {self.path}, and it will be built again")


class ArtifactStore:
    def __init__(self, home: Path, kind: str) -> None:
        self._home = home
        self.kind = kind
        self._folder = home / kind

    def find(self, inputs: object) -> Artifact | None:
        link = self._link(inputs)
        return self.get(link.readlink().name) if link.exists() else None

    def get(self, id: str) -> Artifact:
        return Artifact(self._folder / id)

    def paths(self) -> list[Path]:
        return sorted(path for path in self._folder.glob("*") if path.name != "by-input")

    async def obtain(
        self,
        inputs: object,
        build: Callable[[Path], Awaitable[Metadata]],
        progress: Progress,
        *,
        fresh: bool = False,
    ) -> Artifact:
        """The artifact for `inputs`, from `build` if need be. A second builder waits for the first."""

        async def find_or_build() -> Artifact:
            if fresh or not (artifact := self.find(inputs)):
                async with self._turn(progress):
                    if fresh or not (artifact := self.find(inputs)):
                        with scratch.folder(self._home) as staging:
                            metadata = await build(staging)
                            artifact = await aio.in_thread(self._publish, staging, metadata, inputs)
            return artifact

        mirror = mirrors.get(self._home)
        if mirror and self.kind in mirror.kinds:
            artifact = await mirror.obtain(self, inputs, find_or_build, progress, fresh=fresh)
        else:
            artifact = await find_or_build()
        artifact.hold()
        return artifact

    def install(self, staging: Path, id: str) -> Artifact:
        """Sign a folder whose content is trusted, and move it into place unless it is there. Blocking."""
        manifest = msgspec.json.decode((staging / "manifest.json").read_bytes(), type=Manifest)
        (staging / SIGNATURE).write_bytes(_sign(self._home, self.kind, id, manifest)[0])
        os.sync()
        if not (target := scratch.private_folder(self._folder) / id).exists():
            staging.rename(target)
        shutil.rmtree(staging, ignore_errors=True)
        return Artifact(target)

    def remember(self, inputs: object, artifact: Artifact) -> None:
        """Have `find` give this artifact for these inputs."""
        link = self._link(inputs)
        with scratch.folder(self._home) as staging:
            (staging / "link").symlink_to(Path("..", artifact.id))
            (staging / "link").replace(scratch.private_folder(link.parent) / link.name)

    def discard(self, path: Path) -> bool:
        """Remove an artifact, unless a process holds it."""
        with (
            contextlib.suppress(BlockingIOError),
            scratch.locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB),
            scratch.folder(self._home) as bin,
        ):
            path.rename(bin / path.name)
        for link in scratch.private_folder(self._folder / "by-input").iterdir():
            if not link.exists():
                link.unlink(missing_ok=True)
        return not path.exists()

    def _link(self, inputs: object) -> Path:
        return self._folder / "by-input" / digest(inputs)

    @contextlib.asynccontextmanager
    async def _turn(self, progress: Progress) -> AsyncIterator[None]:
        scratch.private_folder(self._folder)
        links, told = scratch.private_folder(self._folder / "by-input"), False
        with contextlib.ExitStack() as stack:
            while True:
                try:
                    stack.enter_context(scratch.locked(links, fcntl.LOCK_EX | fcntl.LOCK_NB))
                    break
                except BlockingIOError:
                    if not told:
                        progress("Waiting for another build")
                    told = True
                    await asyncio.sleep(0.2)  # a thread blocked in flock could not be cancelled
            yield

    def _publish(self, staging: Path, metadata: Metadata, inputs: object) -> Artifact:
        files = [path for path in staging.iterdir() if path.is_file() and not path.is_symlink()]
        manifest = Manifest(FORMAT, {path.name: _file_digest(path) for path in sorted(files)}, metadata)
        target = self._folder / digest(manifest)
        for path in files:
            # For the jail's user. The folder keeps everyone else out.
            path.chmod(0o555 if path.stat().st_mode & stat.S_IXUSR else 0o444)
        (staging / "manifest.json").write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
        artifact = self.install(staging, target.name)
        self.remember(inputs, artifact)
        return artifact


def _sign(home: Path, *subject: object) -> list[bytes]:
    """With each host key."""
    keys = hostkey.derive_all(home, b"shelf")  # stored signatures depend on this word
    signed = msgspec.json.encode(subject, order="sorted")
    return [hmac.digest(key, signed, "sha256").hex().encode() for key in keys]
