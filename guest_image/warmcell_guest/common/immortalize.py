"""A template's last step in each Python process, so that its clones write to few of its pages.

Left alone, Python writes all over its heap: the collector marks what it scans, every use of an object
counts a reference, and new objects go into the gaps between old ones.
"""

import ctypes
import gc
import sys
from types import CodeType

_POOL, _SIZE_CLASSES = 16 * 1024, range(16, 513, 16)  # pymalloc's
_IMMORTAL = 0xFFFF_FFFF  # in the low half of a reference count; see PEP 683


def freeze() -> None:
    gc.collect()
    if sys.version_info[:2] == (3, 13) and not sys.abiflags:  # these two know its layout of memory
        _make_immortal()
        _fill_gaps()
    gc.freeze()


def _make_immortal() -> None:
    """All that exists now, but for objects whose going matters."""
    memory = memoryview((ctypes.c_char * (1 << 47)).from_address(0)).cast("B").cast("I")
    mortal_types: dict[type, bool] = {}
    found = gc.get_objects()
    found = [one for one in found if one is not mortal_types and one is not memory]
    while found:
        fresh = []
        for one in found:
            at = id(one) >> 2
            if memory[at] >> 31:
                continue
            kind = type(one)
            if kind not in mortal_types:
                mortal_types[kind] = any(map(_must_be_able_to_go, kind.__mro__))
            if not mortal_types[kind]:
                memory[at] = _IMMORTAL
                fresh.append(one)
        found = gc.get_referents(*fresh)
        for one in fresh:  # what the collector has no need to know of
            if type(one) is CodeType:
                found += (one.co_consts, one.co_names, one.co_name, one.co_qualname, one.co_filename)
            elif type(one) is dict:
                found += one


def _must_be_able_to_go(kind: type) -> bool:
    """It may close a file as it does. Or it is a generator, which a build would find once replaced."""
    return "__del__" in vars(kind) or str(kind.__module__).startswith(("random", "numpy.random"))


def _fill_gaps() -> None:
    """Take blocks of each size for good, until they come from a pool that is new."""
    allocate = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(("PyObject_Malloc", ctypes.pythonapi))
    for size in _SIZE_CLASSES:
        last = in_a_row = 0
        while in_a_row < _POOL // size // 2:
            block = allocate(size)
            last, in_a_row = block, in_a_row + 1 if block == last + size else 0
