"""The C library, for what Python's own lacks."""

import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int, name: str | None = None) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), name)
    return result
