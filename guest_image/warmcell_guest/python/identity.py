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

from jupyter_client.session import Session

from warmcell_guest.python import doors, startup
from warmcell_guest.shared.paths import WORKSPACE


def renew(
    jupyter: Session, *, session: str, env: dict[str, str] | None, keep_random_state: bool, keep_folder: bool
) -> None:
    """Called after the guest's own generator has been reseeded."""
    if not keep_random_state:
        random.seed(int.from_bytes(os.urandom(32)))
        if "numpy.random" in sys.modules:
            _reseed_numpy(sys.modules["numpy"])
    tempfile._name_sequence = None  # type: ignore[attr-defined]
    ssl.RAND_add(os.urandom(48), 48)  # reseeds OpenSSL's primary generator, and so each thread's
    multiprocessing.current_process().authkey = os.urandom(32)
    jupyter.session = session
    if env is not None:
        if not keep_folder:
            os.chdir(WORKSPACE)
        doors.forget()
        startup.apply(env)


def _reseed_numpy(numpy: ModuleType) -> None:
    try:
        # Far less code to emulate than `seed`, which checks its argument with ufuncs.
        numpy.random.set_state(("MT19937", memoryview(os.urandom(4 * 624)).cast("I"), 624))
    except ValueError:  # a hook has installed another bit generator
        numpy.random.seed()
