"""The releases that today's code must stay compatible with, and how each is installed from git's history."""

import dataclasses
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import uv

from helpers import ROOT

RELEASES = [
    "e38898d",
]

RECIPE = Path(__file__).with_name("small.toml")


@dataclasses.dataclass(frozen=True)
class Installation:
    """One version of warmcell: its virtual environment, and the source that was installed there."""

    environment: Path
    source: Path

    @property
    def python(self):
        """The command that runs its interpreter, blind to PYTHONPATH and to the current folder."""
        return [self.environment / "bin/python", "-I"]

    @property
    def warmcell(self):
        return [*self.python, "-m", "warmcell"]


@dataclasses.dataclass(frozen=True)
class Release(Installation):
    home: Path  # with the image of RECIPE, as this release built it. Tests work on copies


TODAY = Installation(Path(sys.prefix), ROOT)


def install(commit):
    """Install a release and have it build its home, unless an earlier run or another worker has."""
    folder = Path(sys.prefix, "releases", commit)
    release = Release(folder / "environment", folder / "source", folder / "home")
    stamp = folder / f"built-{hashlib.sha256(bytes(folder) + RECIPE.read_bytes()).hexdigest()[:16]}"
    folder.parent.mkdir(exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists():
            shutil.rmtree(folder, ignore_errors=True)
            _extract(commit, release.source)
            _make_environment(release)
            build = [*release.warmcell, "image", "build", "--recipe", RECIPE]
            output(*build, env=environment(home=release.home, backend="gvisor"))
            stamp.touch()
    return release


def environment(**settings):
    """This process's environment, with these settings of warmcell's in the place of the developer's."""
    others = {name: value for name, value in os.environ.items() if not name.startswith("WARMCELL_")}
    ours = {f"WARMCELL_{name.upper()}": str(value) for name, value in settings.items()}
    return others | ours | {"WARMCELL_CONFIG": os.environ["WARMCELL_CONFIG"]}


def output(*command, **options):
    """What a command prints. It must succeed."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}"
    return result.stdout.strip()


def _extract(commit, folder):
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        pytest.fail(
            f"the release {commit} is not in git's history ({archive.stderr.decode().strip()}); "
            "if this clone is shallow, run: git fetch --unshallow",
            pytrace=False,
        )
    folder.mkdir(parents=True)
    subprocess.run(["tar", "--extract", "--directory", folder], input=archive.stdout, check=True)


def _make_environment(release):
    """The development lock is the one that has every extra."""
    output(uv.find_uv_bin(), "venv", "--python", sys.executable, release.environment)
    pip_install = [uv.find_uv_bin(), "pip", "install", "--python", release.environment]
    output(*pip_install, "--require-hashes", "--requirements", release.source / "requirements/dev.txt")
    output(*pip_install, "--no-deps", release.source)
