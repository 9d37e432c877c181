"""Starts a script that tidies up after this process, however that ends."""

import os
import subprocess
import sys


def start(script: str) -> subprocess.Popen[bytes]:
    """Its stdin is a pipe that only we write to, and so closes when we end."""
    survivor = subprocess.Popen(
        [sys.executable, "-I", "-S", script],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,  # a signal to our process group must not reach it
    )
    if survivor.stdin and hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(after_in_child=survivor.stdin.close)  # or it would wait for our children too
    return survivor
