"""What the SDK calls in the kernel process, from cells that leave no name and no history behind."""

import codecs
import contextlib
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell

from warmcell_guest.shared import arrow
from warmcell_guest.shared.extensions import EXIT_CODE
from warmcell_guest.shared.paths import WORKSPACE
from warmcell_guest.shared.wire import CHUNK


def shell(command: str) -> None:
    """Run a command for an SDK of release e38898d. It ends when the shell does, or at an interrupt."""
    with subprocess.Popen(
        ["bash", "-c", command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd=WORKSPACE,
        start_new_session=True,
    ) as process:
        try:
            _relay(process)
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    code = process.returncode
    InteractiveShell.instance().display_pub.publish({EXIT_CODE: code if code >= 0 else 128 - code})


def _relay(process: subprocess.Popen[bytes]) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")
    pipes = {
        pipe.fileno(): (stream, decoder("replace"))
        for pipe, stream in ((process.stdout, sys.stdout), (process.stderr, sys.stderr))
        if pipe
    }
    ended = False
    while pipes and not ended:
        # A job in the background may hold the pipes open. Once the shell has gone, one read empties them.
        ended = process.poll() is not None
        for pipe in select.select(list(pipes), [], [], 0 if ended else 0.05)[0]:
            data, (stream, text) = os.read(pipe, CHUNK), pipes[pipe]
            stream.write(text.decode(data, final=ended or not data))
            if not data:
                del pipes[pipe]
    process.wait()


def load_frame(name: str, file: str) -> None:
    InteractiveShell.instance().user_ns[name] = arrow.from_arrow(Path(WORKSPACE, file).read_bytes())


def dump_frame(expression: str, file: str) -> None:
    import pandas

    value = eval(expression, InteractiveShell.instance().user_ns)
    if not isinstance(value, pandas.DataFrame | pandas.Series):
        raise TypeError(f"{expression} is a {type(value).__name__}, not a DataFrame")
    Path(WORKSPACE, file).write_bytes(arrow.to_arrow(pandas.DataFrame(value)))
