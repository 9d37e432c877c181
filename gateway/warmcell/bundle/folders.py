"""Makes and removes kernels' folders so that a kill at any step leaves a folder either whole or disposable.

The functions here block.
"""

import contextlib
import os
import re
import shutil
from pathlib import Path

from warmcell.bundle import layout, manifest

KERNEL_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
DISPOSABLE = "disposable"  # a file whose name is all that counts. Making it with mknod takes no descriptor


def make(folder: Path) -> None:
    folder.mkdir(mode=0o700)
    try:
        os.mknod(folder / DISPOSABLE)
    except OSError:
        folder.rmdir()
        raise


def commit(folder: Path) -> None:
    """Make its names last, and if it is new, make it no longer disposable."""
    with contextlib.suppress(FileNotFoundError):
        (folder / DISPOSABLE).unlink()
        layout.sync(folder.parent)
    layout.sync(folder)


def condemn(folder: Path) -> None:
    """Mark the folder as disposable. On a disk too full for one more name, the manifest gives up its own."""
    try:
        os.mknod(folder / DISPOSABLE)
    except OSError:
        with contextlib.suppress(FileNotFoundError):
            os.replace(folder / manifest.NAME, folder / DISPOSABLE)
    layout.sync(folder)


def is_disposable(folder: Path) -> bool:
    names = os.listdir(folder)
    return DISPOSABLE in names or not names


def remove(folder: Path) -> None:
    """Remove a disposable folder, its mark last."""
    with contextlib.suppress(FileNotFoundError):
        for name in sorted(os.listdir(folder), key=DISPOSABLE.__eq__):
            remove_entry(folder / name)
        folder.rmdir()


def remove_entry(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
