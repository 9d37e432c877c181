"""Builds a wheel from source, in a jail with no network that has the guest's Python and a compiler."""

import asyncio
import dataclasses
import os
import re
import shutil
import stat
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from warmcell._util import aio, scratch, text
from warmcell._util.units import MIB
from warmcell.errors import BuildError, InvalidInput, on_host
from warmcell.image import fetch, uv_install
from warmcell.image.requirements import is_by_name, project_files
from warmcell.machine import jail
from warmcell.machine.cgroup import Limits
from warmcell.storage.artifacts import Artifact, ArtifactStore, Metadata, Progress

TIMEOUT = 1800  # seconds, for each of a build's two steps
MAX_MEMORY = 4096 * MIB  # which its files count towards

_DEBIAN = (
    *("base-files", "bash", "coreutils", "dash", "findutils", "grep", "mawk", "sed", "util-linux"),
    *("g++", "git", "make", "pkgconf", "python3-build", "python3-dev"),
)
_LINKS = {"awk": "mawk", "cc": "gcc", "c++": "g++"}  # which the packages' scripts would make
_WHEEL = re.compile(r"[\w.+!-]{1,240}\.whl", re.ASCII)
_ENVIRONMENT = {"PATH": f"/{fetch.SITE}/bin:/usr/bin", "HOME": "/tmp", "LC_ALL": "C.UTF-8"}
_STEP = """
import build, json, os, shutil, sys
shutil.copytree("/source", "/tmp/source", symlinks=True)
try:
    builder = build.ProjectBuilder("/tmp/source")
    if sys.argv[1] == "requires":
        answer = sorted(builder.get_requires_for_build("wheel"))
    else:
        wheel = builder.build("wheel", "/tmp/out")
        shutil.copyfile(wheel, "/out/wheel")
        answer = [os.path.basename(wheel)]
except (build.BuildException, build.BuildBackendException) as error:
    sys.exit(str(error))
with open("/out/answer", "w") as file:
    json.dump(answer, file)
"""
_ADVICE = (
    "It was built from source, with no network. Choose a version that has a wheel; or, if it lacks a "
    "library's headers, add them: warmcell image add --debian NAME-dev"
)


@dataclasses.dataclass(frozen=True)
class Builder:
    """For an image that has the Debian packages `debian`. Its -dev packages are in the jail too."""

    home: Path
    debian: Iterable[str]
    progress: Progress

    async def build(self, source: Path, wheels: Path) -> str:
        """Leave a wheel in the folder `wheels`, and return its name. `source` is only read."""
        is_fetched = source.is_relative_to((self.home / uv_install.CACHE).resolve())
        root = await self._root()
        with scratch.folder(self.home) as work:
            with on_host(f"copy {source} to build it"):
                await aio.in_thread(_copy, source, work / "source", is_fetched)
            label = _label(work / "source", source)
            self.progress(f"Building {label} from source")
            try:
                requires = _declared_requirements(work / "source")
                await self._install(requires, work / "site")
                if more := await _run_step("requires", root, work):
                    await self._install([*requires, *more], work / "site")
                name = "".join(await _run_step("wheel", root, work))
                if not _WHEEL.fullmatch(name):
                    raise BuildError(f"{name[:100]!r} is not the name of a wheel")
            except (BuildError, InvalidInput) as error:
                raise BuildError(f"cannot build {label}: {error}\n{_ADVICE}") from error
            await aio.in_thread(shutil.copyfile, work / "wheel", wheels / name)
        return name

    async def _install(self, requirements: list[str], site: Path) -> None:
        for requirement in requirements:
            if not is_by_name(requirement):
                raise BuildError(f"its build needs {requirement[:200]!r}, which is not a package's name")
        site.mkdir(exist_ok=True)
        site.chmod(0o755)
        if requirements:
            await uv_install.run(["--", *requirements], site, self.home, build=None)

    async def _root(self) -> Artifact:
        packages = _packages(self.debian)

        async def build(staging: Path) -> Metadata:
            self.progress("Fetching a compiler, for source packages")
            versions = await fetch.debian_usr(packages, staging)
            for name, target in _LINKS.items():
                (staging / "usr/bin" / name).symlink_to(target)
            (staging / fetch.SITE).mkdir(parents=True, exist_ok=True)
            return {"debian": versions}

        return await ArtifactStore(self.home, "builders").obtain(
            [fetch.SUITE, packages, _LINKS], build, self.progress
        )


def _packages(debian: Iterable[str]) -> list[str]:
    names = {name.partition("=")[0] for name in debian}
    return sorted({*_DEBIAN, *(name for name in names if name.endswith("-dev"))})


async def _run_step(step: str, root: Artifact, work: Path) -> list[str]:
    """The jail can write only to its memory and to two files, so we follow no link that it has made."""
    outputs = {f"/out/{name}": work / name for name in ("answer", "wheel")}
    for path in outputs.values():
        path.write_bytes(b"")
    confinement = jail.Confinement(
        root / "usr",
        read_only={"/source": work / "source", f"/{fetch.SITE}": work / "site"},
        writable=outputs,
        env=_ENVIRONMENT,
        tmpfs={"/tmp": MAX_MEMORY},
        limits=Limits(cpus=os.cpu_count() or 1, memory_bytes=MAX_MEMORY, processes=1024),
    )
    argv = ["/usr/bin/prlimit", f"--fsize={MAX_MEMORY}", "/usr/bin/python3", "-c", _STEP, step]
    try:
        async with asyncio.timeout(TIMEOUT):
            await jail.run(argv, confinement, "its build")
        with (work / "answer").open("rb") as answer:
            return msgspec.json.decode(answer.read(MIB), type=list[str])
    except TimeoutError:
        raise BuildError(f"its build took over {TIMEOUT // 60} minutes") from None
    except msgspec.DecodeError:
        raise BuildError("its build ended with no result") from None


def _declared_requirements(source: Path) -> list[str]:
    try:
        system = tomllib.loads(_text_of(source / "pyproject.toml")).get("build-system")
        return msgspec.convert(system["requires"], list[str]) if system else ["setuptools"]
    except (KeyError, TypeError, ValueError, msgspec.ValidationError):
        raise BuildError("its pyproject.toml has no list of `requires` in [build-system]") from None


def _label(copy: Path, source: Path) -> str:
    """What to call it in a message. uv unpacks every download into a folder named `src`."""
    fields = re.findall(r"(?m)^(?:Name|Version): *(\S+)", _text_of(copy / "PKG-INFO"))
    return text.one_line(" ".join(fields[:2]) or str(source), 200)


def _text_of(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace") if path.is_file() and not path.is_symlink() else ""


def _all_files(path: Path) -> Iterator[Path]:
    if path.is_symlink() or path.is_file():
        yield path
    elif path.is_dir():
        for child in path.iterdir():
            yield from _all_files(child)


def _copy(source: Path, copy: Path, is_fetched: bool) -> None:
    """For the jail's user to read."""
    copy.mkdir()
    # Many projects take their version from git.
    for path in _all_files(source) if is_fetched else [*project_files(source), *_all_files(source / ".git")]:
        target = copy / path.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, target, follow_symlinks=False)
        if not target.is_symlink():
            target.chmod(0o755 if target.stat().st_mode & stat.S_IXUSR else 0o644)
    for folder, _, _ in os.walk(copy):
        os.chmod(folder, 0o755)
