"""The half of a clone's identity that lives in the kernel process.

A snapshot keeps the process id, so none of Python's at-fork reseeding runs in a clone.
"""

import json
import multiprocessing
import os
import random
import socket
import ssl
import sys
import tempfile
import threading

from jupyter_client.session import Session

from warmcell_guest import workspace


def serve(hook: socket.socket, session: Session) -> None:
    """Take identities from the agent. A thread of its own costs far less than a Jupyter request."""

    def run() -> None:
        for line in hook.makefile("rb"):
            try:
                identity = json.loads(line)
                _renew(session, identity["session"], identity["env"])
            except Exception as error:  # whatever it is, the clone must not be used
                hook.sendall(repr(error).encode())
            else:
                hook.sendall(b"ok")

    hook.set_inheritable(False)
    threading.Thread(target=run, name="Identity", daemon=True).start()


def _renew(session: Session, session_id: str, env: dict[str, str]) -> None:
    """Called after the guest's own generator has been reseeded."""
    random.seed(os.urandom(32))
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(memoryview(os.urandom(32)).cast("I").tolist())
    tempfile._name_sequence = None  # type: ignore[attr-defined]
    ssl.RAND_add(os.urandom(48), 48)  # reseeds OpenSSL's primary generator, and so each thread's
    multiprocessing.current_process().authkey = os.urandom(32)
    session.session = session_id
    os.environ.update(env)
    os.chdir(workspace.PATH)
