"""Gives a clone its environment, as if Python had been started with it.

Python and the preloads read some variables once, and did so in the template. Each of those is either applied
here by other means, or named in a warning on the kernel's first cell.
"""

import faulthandler
import locale
import os
import site
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from warmcell_guest.python import environment
from warmcell_guest.shared.extensions import SERVICE_CALL

# What C code reads, where `watch` cannot see it: the interpreter's, and then by the module that loads it.
_READ_BY_PYTHON = """
    PYTHONHASHSEED PYTHONOPTIMIZE PYTHONDEVMODE PYTHONHOME PYTHONPLATLIBDIR PYTHONSAFEPATH PYTHONNOUSERSITE
    PYTHONUSERBASE PYTHONSTARTUP PYTHONMALLOC PYTHONMALLOCSTATS PYTHONVERBOSE PYTHONDEBUG PYTHONINSPECT
    PYTHONPROFILEIMPORTTIME PYTHONWARNDEFAULTENCODING PYTHONNODEBUGRANGES PYTHONPERFSUPPORT PYTHONASYNCIODEBUG
    PYTHON_CPU_COUNT PYTHON_FROZEN_MODULES PYTHON_GIL PYTHON_JIT PYTHON_PERF_JIT_SUPPORT
    LD_PRELOAD LD_LIBRARY_PATH LD_AUDIT LD_BIND_NOW GLIBC_TUNABLES MALLOC_* OPENSSL_CONF IPYTHONDIR
"""
_READ_BY_LIBRARIES = {
    "numpy": "NPY_* OPENBLAS_CORETYPE OPENBLAS_VERBOSE",
    "pyarrow": "ARROW_DEFAULT_MEMORY_POOL ARROW_IO_THREADS ARROW_USER_SIMD_LEVEL",
    "polars": "POLARS_MAX_THREADS",
}
_BLAS_THREADS = ("OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS")

_readers: dict[str, str] = {}  # the package that looked for each variable as it was imported
_replaced: dict[str, str | None] = {}  # what each variable of the last `apply` was before it
_Environ: Any = type(os.environ)


class _Watched(_Environ):  # type: ignore[misc]
    def __getitem__(self, name: str) -> Any:
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        importing = frame.f_globals.get("__name__", "__main__") if frame else "__main__"
        # One that is set is PATH or the like, which a mere copy of the environment reads too.
        if importing != "__main__" and os.fsencode(name) not in os.environb:
            _readers.setdefault(name, importing.partition(".")[0])
        return super().__getitem__(name)


def watch() -> None:
    """In the template: note the variables that modules look for as they are imported."""
    os.environ.__class__ = _Watched


def stop_watching() -> None:
    os.environ.__class__ = _Environ


def apply(env: Mapping[str, str]) -> None:
    """Set the variables, in the place of a saved state's. Relative paths are from the current folder."""
    environment.restore(_replaced)
    changed = {name: value for name, value in env.items() if os.environ.get(name) != value}
    _replaced.update({name: os.environ.get(name) for name in changed})
    os.environ.update(changed)
    environment.read_again(changed)
    problems = []
    for name, value in changed.items():
        if not value:  # which to Python is as if it were not set
            continue
        if name in _APPLIERS:
            try:
                _APPLIERS[name](value)
            except Exception as error:
                problems.append(f"{name} could not be applied to this kernel's Python: {error}")
        elif reader := _reader_of(name):
            problems.append(
                f"{name} came too late for {reader}, which read it when this kernel's template was made. "
                "It is set for all other code; if that one must heed it, start a new `python`."
            )
    if problems:
        _warn_in_first_cell(problems)


def _reader_of(name: str) -> str | None:
    tables = {"Python": _READ_BY_PYTHON} | {
        module: patterns for module, patterns in _READ_BY_LIBRARIES.items() if module in sys.modules
    }
    for reader, patterns in tables.items():
        for pattern in patterns.split():
            if name == pattern or (pattern.endswith("*") and name.startswith(pattern[:-1])):
                return reader
    return _readers.get(name)


def _warn_in_first_cell(problems: list[str]) -> None:
    events = InteractiveShell.instance().events

    def warn(cell: Any) -> None:
        if not cell.raw_cell.startswith(SERVICE_CALL):
            events.unregister("pre_run_cell", warn)
            sys.stderr.write("".join(f"warmcell: {problem}\n" for problem in problems))

    events.register("pre_run_cell", warn)


def _path(value: str) -> None:
    os.environ["PYTHONPATH"] = f"{value}{os.pathsep}{Path(__file__).parents[2]}"  # pip needs our installer
    folders = dict.fromkeys(map(os.path.abspath, value.split(os.pathsep)))
    sys.path[:] = [*folders, *(folder for folder in sys.path if folder not in folders)]


def _warnings(value: str) -> None:
    """The filters go where Python would have them: ahead of its own, and behind those of libraries."""
    filters: Any = warnings.filters
    own = ("default", None, DeprecationWarning, "__main__", 0)
    later = filters[: filters.index(own)] if own in filters else []
    del filters[: len(later)]
    try:
        for option in filter(None, value.split(",")):
            sys.warnoptions.append(option)
            warnings._setoption(option.strip())  # type: ignore[attr-defined]
    finally:
        filters[:0] = later


def _locale(_: str) -> None:
    """Given a locale that is missing, or plain C, Python goes on in UTF-8."""
    before = locale.setlocale(locale.LC_CTYPE)
    try:
        chosen = locale.setlocale(locale.LC_CTYPE, "")
    except locale.Error:
        return
    if chosen in ("C", "POSIX"):
        locale.setlocale(locale.LC_CTYPE, before)
    elif locale.getencoding().upper() != "UTF-8":
        raise ValueError(f"text files are now in {locale.getencoding()}, but file names stay in UTF-8")


def _utf8_mode(value: str) -> None:
    if value != "1" and os.environ.get("LC_ALL") in ("C", "POSIX"):
        raise ValueError("its encoding stays UTF-8")


def _home(value: str) -> None:
    InteractiveShell.instance().home_dir = value
    os.environ.setdefault(
        "PYTHONUSERBASE", site.getuserbase()
    )  # or subprocesses would miss what is installed


def _trace_memory(value: str) -> None:
    import tracemalloc

    if int(value):
        tracemalloc.start(int(value))


def _zone_folders(_: str) -> None:
    if zoneinfo := sys.modules.get("zoneinfo"):
        zoneinfo.reset_tzpath()
        zoneinfo.ZoneInfo.clear_cache()


def _matplotlib_backend(value: str) -> None:
    if matplotlib := sys.modules.get("matplotlib"):
        matplotlib.use(value)
        matplotlib.interactive("inline" in value)


def _plotly_renderer(value: str) -> None:
    if renderers := sys.modules.get("plotly.io._renderers"):
        renderers.renderers.default = value


def _blas_threads(_: str) -> None:
    """As OpenBLAS has it: the first variable that is set counts, up to the number of processors."""
    processors = len(os.sched_getaffinity(0))
    if "numpy" in sys.modules and processors > 1:
        wanted = _count(next(filter(None, map(os.environ.get, _BLAS_THREADS))))
        __import__("threadpoolctl").threadpool_limits(min(wanted or processors, processors), "blas")


def _openmp_threads(value: str) -> None:
    if _count(value) and (pyarrow := sys.modules.get("pyarrow")):
        pyarrow.set_cpu_count(_count(value))
    if _count(value) and any(module in sys.modules for module in ("sklearn", "torch")):
        __import__("threadpoolctl").threadpool_limits(_count(value), "openmp")
    _blas_threads(value)


def _count(threads: str) -> int:
    """OpenMP takes a number for each level of nesting."""
    return int(threads.partition(",")[0])


_APPLIERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("TZ", *environment.TEMPORARY_FOLDER), lambda _: None),  # see `read_again`
    **dict.fromkeys(("LANG", "LC_ALL", "LC_CTYPE"), _locale),
    **dict.fromkeys(_BLAS_THREADS, _blas_threads),
    "OMP_NUM_THREADS": _openmp_threads,
    "HOME": _home,
    "MPLBACKEND": _matplotlib_backend,
    "PLOTLY_RENDERER": _plotly_renderer,
    "PYTHONDONTWRITEBYTECODE": lambda value: setattr(sys, "dont_write_bytecode", value != "0"),
    "PYTHONFAULTHANDLER": lambda _: faulthandler.enable(),
    "PYTHONINTMAXSTRDIGITS": lambda value: sys.set_int_max_str_digits(int(value)),
    "PYTHONPATH": _path,
    "PYTHONPYCACHEPREFIX": lambda value: setattr(sys, "pycache_prefix", value),
    "PYTHONTRACEMALLOC": _trace_memory,
    "PYTHONTZPATH": _zone_folders,
    "PYTHONUTF8": _utf8_mode,
    "PYTHONWARNINGS": _warnings,
}
