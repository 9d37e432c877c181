"""Finds every step of I/O that the host takes, so that a test can make any one of them fail."""

import builtins
import contextlib
import io
import os
import sys

from warmcell.storage.database import Database

_AUDITED = {
    "open",
    "os.link",
    "os.listdir",
    "os.mkdir",
    "os.remove",
    "os.rename",
    "os.rmdir",
    "os.scandir",
    "os.utime",
}
_OF_THE_MACHINE = {"restore", "proceed", "open_link", "snapshot"}
_listeners = []


def _audit(event, arguments):
    if _listeners and event in _AUDITED and not isinstance(arguments[0], int):
        path = os.fsdecode(arguments[0])
        if (
            not path.startswith((sys.prefix, sys.base_prefix)) and "/gateway/warmcell" not in path
        ):  # an import
            _listeners[-1](event.removeprefix("os."), path)


sys.addaudithook(_audit)


@contextlib.contextmanager
def each_step(backend, monkeypatch, listener):
    """Call `listener(kind, detail)` before each step. What it raises, the step raises."""
    is_listening, real_open, real_mknod, real_run = True, io.open, os.mknod, Database._run

    def step(kind, detail=""):
        nonlocal is_listening
        if is_listening:
            is_listening = False  # the listener may do I/O of its own
            try:
                listener(kind, detail)
            finally:
                is_listening = True

    class Writer(io.BufferedWriter):
        def write(self, data):
            step("write")
            return super().write(data)

    def opener(file, mode="r", *arguments, **options):
        if mode in ("wb", "xb"):
            return Writer(real_open(file, mode, 0))
        return real_open(file, mode, *arguments, **options)

    def run(database, statement, values):
        step("database", statement)
        return real_run(database, statement, values)

    with monkeypatch.context() as patch:
        patch.setattr(io, "open", opener)
        patch.setattr(builtins, "open", opener)
        patch.setattr(os, "fsync", lambda _: step("fsync"))
        patch.setattr(os, "mknod", lambda path: step("mknod") or real_mknod(path))
        patch.setattr(Database, "_run", run)
        patch.setattr(
            backend, "on_step", lambda name: step("machine" if name in _OF_THE_MACHINE else "agent", name)
        )
        _listeners.append(step)
        try:
            yield
        finally:
            _listeners.pop()
