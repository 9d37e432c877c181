"""The half of a clone's identity that lives in the kernel process.

A snapshot keeps the process id, so none of Python's at-fork reseeding runs in a clone.
"""

import multiprocessing
import os
import random
import ssl
import sys
import tempfile
from types import ModuleType
from typing import TYPE_CHECKING

from warmcell_guest.python import doors, startup
from warmcell_guest.shared.paths import CACHE

if TYPE_CHECKING:
    from jupyter_client.session import Session


def renew(
    jupyter: "Session",
    *,
    session: str,
    env: dict[str, str] | None,
    keep_random_state: bool,
    folder: str | None,
    moved_cache: bool,
) -> None:
    """Called after the guest's own generator has been reseeded."""
    reseed(keep_random_state=keep_random_state)
    jupyter.session = session
    if env is not None:
        if folder:
            os.chdir(folder)
        if moved_cache:
            os.environ.setdefault("XDG_CACHE_HOME", CACHE)
        doors.forget()
        startup.apply(env)


def reseed(*, keep_random_state: bool) -> None:
    if not keep_random_state:
        random.seed(int.from_bytes(os.urandom(32)))
        if "numpy.random" in sys.modules:
            _reseed_numpy(sys.modules["numpy"])
    tempfile._name_sequence = None  # type: ignore[attr-defined]
    ssl.RAND_add(os.urandom(48), 48)  # reseeds OpenSSL's primary generator, and so each thread's
    multiprocessing.current_process().authkey = os.urandom(32)


def _reseed_numpy(numpy: ModuleType) -> None:
    try:
        # Far less code to emulate than `seed`, which checks its argument with ufuncs.
        numpy.random.set_state(("MT19937", memoryview(os.urandom(4 * 624)).cast("I"), 624))
    except ValueError:  # a hook has installed another bit generator
        numpy.random.seed()
