"""Runs `uv pip install` for the guest's Python.

uv resolves, downloads, unpacks and caches. It has no interpreter but `standin.py`, so whatever it wants
built comes back here. Its cache is our own, since a wheel built for the guest must not be taken for one
built for the host, nor the reverse.
"""

import ast
import asyncio
import contextlib
import json
import os
import re
import shlex
import socket
import sys
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path

from warmcell._util import scratch
from warmcell.errors import BuildError
from warmcell.image import distributions, fetch, fetch_errors, pip_config, standin
from warmcell.image.distributions import Distribution
from warmcell.storage.artifacts import digest

# Builds the source in the first folder, leaves the wheel in the second, and returns its name.
Build = Callable[[Path, Path], Awaitable[str]]

CACHE = "cache/1"  # beneath `home`

_PLATFORM = "x86_64-manylinux_2_40"
_MAX_SCRIPT = 1 << 20
_NOT_FOR_US = ("UV_NO_CACHE", "UV_SYSTEM_PYTHON", "UV_MANAGED_PYTHON", "UV_WORKING_DIR", "UV_PROJECT")

# How uv's calls of a backend end. Only their start has text from the package.
_STRING = r'(?:__import__\("os"\)\.fsdecode\(b)?(?P<{}>"(?:[^"\\\n]|\\.)*")\)?'
_ANSWER = rf'with open\({_STRING.format("answer")}, "w"\) as fp:\s+fp\.write'
_BUILD = re.compile(
    rf"\nwheel_filename = backend\.build_\w+\({_STRING.format('folder')}.*\s+{_ANSWER}\(wheel_filename\)\s*\Z"
)
_METADATA = re.compile(rf'\n{_ANSWER}\(dirname or ""\)\s*\Z')


async def run(
    arguments: Sequence[str],
    target: Path,
    home: Path,
    *,
    build: Build | None,
    present: Iterable[Distribution] = (),
    cwd: Path = Path("/"),  # a project in the user's folder must not configure uv
) -> dict[str, Distribution]:
    """Unpack into `target` what `arguments` ask for and is not `present`, and return it.

    With no `build`, only wheels will do.
    """
    import uv

    cache = scratch.private_folder(home.absolute() / CACHE)
    argv = [uv.find_uv_bin(), "pip", "install", "--quiet", "--color=never", "--link-mode=copy"]
    argv += [f"--python={_interpreter(home)}", f"--python-version={fetch.PYTHON}"]
    argv += [f"--python-platform={_PLATFORM}", f"--cache-dir={cache / 'uv'}", f"--target={target.absolute()}"]
    argv += ["--no-build-isolation", "--no-compile-bytecode", *([] if build else ["--only-binary=:all:"])]
    target.mkdir(exist_ok=True)
    with scratch.folder(home) as config, distributions.stubs(present, target):
        env = {
            name: value for name, value in pip_config.environment(config).items() if name not in _NOT_FOR_US
        }
        env["UV_NO_WRAP"] = "1"  # or a long path would break the lines that `fetch_errors` reads
        await _run_with_builds([*argv, *arguments], env, cwd, build)
    (target / ".lock").unlink(missing_ok=True)
    for script in target.glob("bin/*"):
        _point_at_guest_python(script)
    return distributions.installed_in(target)


async def _run_with_builds(argv: list[str], env: dict[str, str], cwd: Path, build: Build | None) -> None:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        # One at a time, because they share the socket.
        env = env | {standin.CHANNEL: str(theirs.fileno()), "UV_CONCURRENT_BUILDS": "1"}
        reader, writer = await asyncio.open_connection(sock=ours, limit=_MAX_SCRIPT)
        with contextlib.closing(writer):
            running = asyncio.create_task(fetch.run(argv, env=env, cwd=cwd, descriptors=[theirs.fileno()]))
            serving = asyncio.create_task(_serve(reader, writer, build))
            try:
                done, _ = await asyncio.wait([running, serving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                running.cancel()
                serving.cancel()
                await asyncio.gather(running, serving, return_exceptions=True)
    finished = serving if serving in done else running
    try:
        finished.result()
    except BuildError as error:
        if finished is serving:  # a source build, which has explained itself
            raise
        raise fetch_errors.from_uv(error) from None


async def _serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, build: Build | None) -> None:
    """Do what the stand-in is asked to do. This ends only by raising."""
    while True:
        source, script = json.loads(await reader.readline())
        if call := _METADATA.search(script):
            answer = ""  # as from a backend without that hook, so uv asks for the wheel
        elif build and (call := _BUILD.search(script)):
            answer = await build(Path(source), _path(call["folder"]))
        else:
            raise BuildError(
                "uv wants to run Python in a way that warmcell does not know, so nothing was run; "
                "install the version of uv that is in warmcell's requirements/run.txt"
            )
        _path(call["answer"]).write_text(answer)
        writer.write(b"y")


def _path(literal: str) -> Path:
    """Newer versions of uv write a path as bytes, which they escape."""
    return Path(os.fsdecode(ast.literal_eval(f"b{literal}" if literal.isascii() else literal)))


def _interpreter(home: Path) -> Path:
    """It stays in one place, so that uv remembers its answer."""
    command = shlex.join([sys.executable, "-I", "-S", standin.__file__])
    script = f'#!/bin/sh\nexec {command} "$0" {fetch.PYTHON} "$@"\n'
    path = home.absolute() / CACHE / f"python-{digest(script)}"
    if not path.exists():
        with scratch.folder(home) as staging:
            (staging / "script").write_text(script)
            (staging / "script").chmod(0o700)
            (staging / "script").replace(path)
    return path


def _point_at_guest_python(script: Path) -> None:
    """uv starts a script with its own interpreter: on one line, or on three if its path is awkward."""
    shebang = re.compile(rb"\A#!(/bin/sh\n'''exec'.*\n' '''|.*python.*)\n")
    if script.is_file() and not script.is_symlink():
        script.write_bytes(shebang.sub(b"#!/usr/bin/python3\n", script.read_bytes()))
