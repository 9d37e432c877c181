"""Adding a small wheel that is in the cache, and importing it: in a running kernel, and on the host."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping

import uv

from report import Row, Side
from warmcell import Sandbox

MODULE, PACKAGE = "humanize", "humanize==4.12.3"  # which needs no other


def measure(settings: Mapping[str, str], rounds: int) -> Iterator[Row]:
    ours, theirs = Side("warmcell", []), Side("a local uv and Python", [])
    for _ in range(rounds + 1):
        ours.samples.append(_in_a_kernel(settings))
        theirs.samples.append(_locally())
    del ours.samples[0], theirs.samples[0]  # that round filled the caches
    target = 3 if settings["backend"] == "gvisor" else None
    yield Row.ratio("Install a small wheel, and import it", ours, theirs, target)


def _in_a_kernel(settings: Mapping[str, str]) -> float:
    with Sandbox(url=None, token=None, env=None, labels=None, pool=0, **settings) as box:
        box.run("1 + 1")
        start = time.perf_counter()
        installed, error = box.install(PACKAGE).installed, box.run(f"import {MODULE}").error
        if error or not installed:
            raise RuntimeError(error or f"the image has {PACKAGE} already")
        return 1000 * (time.perf_counter() - start)


def _locally() -> float:
    with tempfile.TemporaryDirectory() as folder:
        options = ["--quiet", f"--python={sys.executable}", f"--target={folder}"]
        start = time.perf_counter()
        subprocess.run([uv.find_uv_bin(), "pip", "install", *options, PACKAGE], cwd=folder, check=True)
        subprocess.run([sys.executable, "-c", f"import {MODULE}"], cwd=folder, check=True)
        return 1000 * (time.perf_counter() - start)
