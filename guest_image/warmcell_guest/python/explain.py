"""Adds a line to the traceback of an error that the sandbox has caused: why, and what to do next.

It goes by the error alone and asks nothing of the host, so it cannot tell whether an unshared file exists.
"""

import contextlib
import dataclasses
import errno
import os
import re
import socket
import sys
from collections.abc import Iterator
from pathlib import PurePath

from IPython.core.interactiveshell import InteractiveShell

from warmcell_guest.python import doors
from warmcell_guest.shared.paths import HOME, WORKSPACE, is_home_kept

_MAX_CAUSES = 20
_DOOR = re.compile(r"HTTPS_PROXY|WARMCELL_SERVICE_.*")
_RUSTS_ERRNO = re.compile(r"\(os error (\d+)\)")
# What libraries say of a missing path, when the error has no `filename`.
_MISSING = [
    re.compile(r"Cannot save file into a non-existent directory: '(.*)'"),  # pandas
    re.compile(r"(?:File )?(.*) (?:not found\.|does not exist)$"),  # NumPy, pandas
    re.compile(r"No such file or directory \(os error 2\): (.*)"),  # Polars
    re.compile(r'IO Error: (?:No files found that match the pattern|Cannot open file) "(.*?)"'),  # DuckDB
]


@dataclasses.dataclass
class Project:
    root: str
    can_map: bool  # its files, with `mmap`


project: Project | None = None


def install(shell: InteractiveShell) -> None:
    show = shell._showtraceback

    def show_explained(etype: type[BaseException], evalue: BaseException, stb: list[str]) -> None:
        with contextlib.suppress(Exception):  # the user's own error must come through, however odd it is
            refusal = doors.take_refusal()
            if line := f"{refusal}." if refusal else explanation(evalue):
                stb = [*stb, f"warmcell: {line}"]
        show(etype, evalue, stb)

    shell._showtraceback = show_explained  # type: ignore[method-assign]


def explanation(error: BaseException) -> str | None:
    explainers = (_of_network, _of_mapping, _of_rename, _of_path, _of_package)
    return next(filter(None, (explain(cause) for cause in _causes(error) for explain in explainers)), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MAX_CAUSES):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _errno(error: BaseException) -> int | None:
    if not isinstance(error, OSError):
        return None
    return int(found[1]) if not error.errno and (found := _RUSTS_ERRNO.search(str(error))) else error.errno


def _of_network(error: BaseException) -> str | None:
    if _errno(error) in (errno.ENETUNREACH, errno.EHOSTUNREACH) or isinstance(error, socket.gaierror):
        if doors.variables:
            names = ", ".join(f"${name}" for name in sorted(doors.variables) if _DOOR.fullmatch(name))
            return f"this kernel has no network and no DNS. It reaches the outside only through {names}."
        where = "the project" if project else WORKSPACE
        return f"this kernel has no network. Download the data outside it, and put the file in {where}."
    return None


def _of_mapping(error: BaseException) -> str | None:
    if not project or project.can_map:
        return None
    is_refused = _errno(error) in (errno.ENOSYS, errno.ENODEV)
    is_shared_library = isinstance(error, ImportError) and "failed to map segment" in str(error)
    if is_refused or is_shared_library:
        return "gVisor cannot map a project's files into memory. Copy the file to /tmp, and use it there."
    if isinstance(error, PermissionError) and error.filename and _is_projects_program(error.filename):
        return (
            "gVisor cannot execute a project's files. Name the script's interpreter, or run a copy in /tmp."
        )
    if str(getattr(error, "sqlite_errorname", "")).startswith("SQLITE_IOERR"):
        return (
            "gVisor cannot map a project's files into memory, as SQLite's WAL mode does. "
            "Run `PRAGMA locking_mode = EXCLUSIVE` first on each connection, or use a copy in /tmp."
        )
    return None


def _of_rename(error: BaseException) -> str | None:
    if project and _errno(error) == errno.EXDEV:
        return "a project's folders cannot be renamed in one step here. Use `shutil.move`."
    return None


def _is_projects_program(name: str) -> bool:
    return _shared_folder(PurePath(os.path.realpath(name))) is not None and os.access(name, os.X_OK)


def _shared_folder(path: PurePath) -> str | None:
    return next(filter(path.is_relative_to, (project.root, WORKSPACE) if project else ()), None)


def _of_path(error: BaseException) -> str | None:
    name = _missing_name(error)
    if name is None:
        return None
    path = PurePath(os.path.abspath(name))
    if not project:
        is_the_kernels = any(map(path.is_relative_to, [WORKSPACE, "/tmp", *[HOME] * is_home_kept()]))
        return (
            None
            if is_the_kernels
            else f"this kernel has none of its host's files. Put the file in {WORKSPACE}."
        )
    root = _shared_folder(path)
    if root is None and path.is_relative_to("/tmp") and not project.root.startswith("/tmp/"):
        return "this kernel has a /tmp of its own. If the file is in the host's, move it into the project."
    if root is None:
        return (
            f"only {project.root} is shared with this kernel. "
            "Move the file there, or set `project_root` to a folder that holds both."
        )
    if any(part.startswith(".") for part in path.relative_to(root).parts):
        return (
            "hidden files are never shared with a kernel. "
            "Copy the file to a name with no leading dot, or list the variables that you need in `pass_env`."
        )
    return None


def _missing_name(error: BaseException) -> str | None:
    if isinstance(error, OSError) and isinstance(error.filename, str | bytes | os.PathLike):
        name = os.fsdecode(error.filename)
        is_missing = error.errno in (errno.ENOENT, errno.EROFS, errno.EACCES) and not os.path.lexists(name)
        return name if is_missing else None
    if isinstance(error, OSError) or type(error).__name__ == "IOException":
        return next((found[1] for pattern in _MISSING if (found := pattern.match(str(error)))), None)
    return None


def _of_package(error: BaseException) -> str | None:
    if not isinstance(error, ModuleNotFoundError) or not error.name or not error.name.isidentifier():
        return None
    if error.name in sys.stdlib_module_names:
        return None
    return (
        f"this kernel has only its image's packages. If `{error.name}` comes from another, "
        "`%pip install` it, or add it to the image with `warmcell image add`."
    )
