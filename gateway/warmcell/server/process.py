"""What a process that holds many kernels needs of itself."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import resource

from warmcell._util.units import MIB

_THREADS = 128  # so that a start never waits for a thread behind others' large snapshots
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # their numbers, for mallopt
_TRIM_INTERVAL = 2.0


def tune() -> None:
    """Call this on the loop that will serve."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with contextlib.suppress(AttributeError):  # it is not glibc
        _reuse_buffers(ctypes.CDLL(None))
    asyncio.get_running_loop().set_default_executor(concurrent.futures.ThreadPoolExecutor(_THREADS))


def _reuse_buffers(libc: ctypes.CDLL) -> None:
    """Files and snapshots pass through in pieces of a MiB. Fresh memory for each costs more than the copy.

    So they stay in one heap, whose free pages are given back every few seconds.
    """

    def trim() -> None:
        libc.malloc_trim(0)
        asyncio.get_running_loop().call_later(_TRIM_INTERVAL, trim)

    trim()
    for option, value in ((_ARENA_MAX, 1), (_MMAP_THRESHOLD, 4 * MIB), (_TRIM_THRESHOLD, 32 * MIB)):
        libc.mallopt(option, value)
