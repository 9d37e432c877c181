"""Starts a script that tidies up after this process, however that ends."""

import subprocess
import sys


def start(script: str) -> subprocess.Popen[bytes]:
    """Its stdin is a pipe that only we write to, and so closes when we end."""
    return subprocess.Popen(
        [sys.executable, "-I", "-S", script],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,  # a signal to our process group must not reach it
    )
