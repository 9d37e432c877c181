"""The kernel process: a stock ipykernel, but for back-pressure, hooks and results as data."""

import atexit
import gc
import os
import socket
import sys

import zmq
from ipykernel.iostream import OutStream
from ipykernel.kernelapp import IPKernelApp
from traitlets.config import Config

from warmcell_guest import as_data, hooks, installer, services  # noqa: F401 (so that clones find it imported)
from warmcell_guest.wire import KIB


class BoundedStream(OutStream):
    """Makes a cell wait while its output is not being read, as a program writing to a pipe does."""

    flush_timeout = 365 * 86_400
    _unflushed = 0

    def write(self, string: str) -> int | None:  # type: ignore[override]
        written = super().write(string)
        self._unflushed += len(string)
        if self._unflushed > 256 * KIB:
            self._unflushed = 0
            self.flush()
        return written


class App(IPKernelApp):
    def init_iopub(self, context: zmq.Context[zmq.Socket[bytes]]) -> None:
        # By default ZMQ drops what a slow reader has no room for, `idle` included.
        context.setsockopt(zmq.XPUB_NODROP, 1)
        context.setsockopt(zmq.SNDHWM, 8)
        super().init_iopub(context)
        context.sockopts.clear()


def forget_warm_up(recipe_hooks: dict[str, list[str]]) -> None:
    """Run as the template's last cell: what the user meets must look like a new kernel."""
    shell = App.instance().shell
    assert shell is not None
    hooks.install(recipe_hooks, shell.user_ns)
    shell.reset(new_session=True)
    history = shell.history_manager
    assert history is not None
    with history.db:
        history.db.execute("DELETE FROM history")
    history.session_number = 0  # the only one, and what IPython calls the current one in a range
    for name in ("last_exc", "last_type", "last_value", "last_traceback"):
        vars(sys).pop(name, None)
    # A stock kernel imports from its folder, after the standard library. Ours had none until now.
    sys.path.insert(next(at for at, path in enumerate(sys.path) if path.endswith("-packages")), "")
    # Frozen objects are never scanned, so a clone's collector does not dirty the template's pages.
    gc.collect()
    gc.freeze()


def main(connection_file: str, hook: int) -> None:
    config = Config()
    config.HistoryManager.hist_file = ":memory:"
    config.IPKernelApp.connection_file = connection_file
    config.IPKernelApp.outstream_class = f"{__name__}.BoundedStream"
    # Start-up errors went to the console. From here on ipykernel echoes its output to descriptor 2.
    os.dup2(1, 2)
    app = App.instance(config=config)
    app.initialize([])
    assert app.shell is not None
    as_data.install(app.shell)
    installer.install_magic(app.shell)
    hooks.serve(socket.socket(fileno=hook), app.session)
    app.start()
    # These close the user's files. Taking every module apart afterwards would only cost seconds.
    atexit._run_exitfuncs()
    os._exit(0)


if __name__ == "__main__":
    from warmcell_guest import kernel  # under its own name: IPython takes over `__main__`

    kernel.main(sys.argv[1], int(sys.argv[2]))
