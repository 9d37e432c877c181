"""Temporary folders, and process groups, that never outlive this process."""

import atexit
import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from warmcell._util import cleanup, cleanup_local, this_process
from warmcell.errors import HostError, is_shortage, on_host


@this_process.cache
def _cleaner() -> subprocess.Popen[bytes]:
    return cleanup.start(cleanup_local.__file__)


def _tell_cleaner(order: bytes) -> None:
    pipe = _cleaner().stdin
    assert pipe is not None
    with contextlib.suppress(BrokenPipeError):  # the next process's sweep is the fallback
        pipe.write(order + b"\0")


def start_cleaner() -> None:
    """Now, so that a later order reaches it at once, and cannot fail."""
    _cleaner()


def kill_after_exit(group: int) -> None:
    _tell_cleaner(b"+%d" % group)


def spare_after_exit(group: int) -> None:
    _tell_cleaner(b"-%d" % group)


def kill_groups_at(boot_time: float) -> None:
    """Even if this process is frozen then. It takes the place of any earlier time."""
    _tell_cleaner(b"@%f" % boot_time)


def remove_after_exit(path: Path) -> None:
    owner = os.getpid()
    _tell_cleaner(bytes(path.absolute()))

    @atexit.register
    def remove_now() -> None:
        if os.getpid() == owner:
            with contextlib.suppress(OSError):
                cleanup_local.remove(str(path))


def private_folder(path: Path, setting: str = "home") -> Path:
    with on_host(f"make {path}"):
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            if is_shortage(error):
                raise
            raise HostError(
                f"cannot make {path}: {error.strerror}; set `{setting}` to a folder of yours"
            ) from error
    return path


@contextlib.contextmanager
def locked(path: Path, operation: int = fcntl.LOCK_EX) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child of `os.fork` may have a copy
        os.close(descriptor)


@this_process.cache
def _own_folder(home: Path) -> Path:
    """This process's folder in `home/run`. It is locked while we live; unlocked ones are swept."""
    run = private_folder(home / "run")
    with locked(run):
        for other in run.iterdir():
            with contextlib.suppress(OSError), locked(other, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(other)
        folder = Path(tempfile.mkdtemp(dir=run, prefix=f"{os.getpid()}-"))
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    remove_after_exit(folder)
    return folder


def new_folder(home: Path) -> Path:
    """A private folder on the same file system as the rest of `home`."""
    return Path(tempfile.mkdtemp(dir=_own_folder(home)))


@contextlib.contextmanager
def folder(home: Path) -> Iterator[Path]:
    path = new_folder(home)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def write_whole(home: Path, path: Path, content: bytes) -> None:
    """Write a file beneath `home`, so that no reader ever finds a part of it."""
    with folder(home) as staging:
        with (staging / "file").open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(staging / "file", private_folder(path.parent) / path.name)
