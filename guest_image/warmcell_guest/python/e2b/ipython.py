"""A context's Python: IPython, with no ZMQ around it."""

import importlib
import io
import os
import site
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from warmcell_guest import installer
from warmcell_guest.python import environment, explain, identity, pictures
from warmcell_guest.python.e2b import forms

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class _Shell(InteractiveShell):
    emit: Callable[[dict[str, Any]], None]

    def enable_gui(self, gui: object = None) -> None:
        """There is no event loop to join, and the inline backend needs none."""

    def ask_exit(self) -> None:
        self.emit({"type": "stdout", "text": ""})  # which sends what has been printed
        os._exit(0)

    def _showtraceback(self, etype: Any, evalue: Any, stb: list[str]) -> None:
        self.emit({"type": "error", "name": etype.__name__, "value": str(evalue), "traceback": stb})


class _Hook(DisplayHook):
    shell: Any

    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: Any, md_dict: Any = None) -> None:
        self.shell.emit({"type": "result", "data": format_dict, "main": True})

    def finish_displayhook(self) -> None:
        self._is_active = False


class _Publisher(DisplayPublisher):
    shell: Any

    def publish(self, data: Any, *_: Any, **__: Any) -> None:
        self.shell.emit({"type": "result", "data": data})

    def clear_output(self, wait: bool = False) -> None:
        pass


class IPython:
    def __init__(self, emit: Callable[[dict[str, Any]], None]) -> None:
        for stream in (sys.stdout, sys.stderr):
            assert isinstance(stream, io.TextIOWrapper)
            stream.reconfigure(line_buffering=True, write_through=False, errors="replace")
        config = Config()
        config.HistoryManager.enabled = False
        config.InteractiveShell.colors = "nocolor"
        profile = tempfile.mkdtemp(prefix="ipython-")  # or it would be among the user's files
        self._shell = _Shell.instance(
            config=config, ipython_dir=profile, displayhook_class=_Hook, display_pub_class=_Publisher
        )
        self._shell.emit = emit
        pictures.install(self._shell, lambda: True)
        forms.install(self._shell, lambda: True)
        explain.install(self._shell)
        installer.install_magic(self._shell)
        # As in the kernel. Python leaves the user's packages out if there are none when it starts.
        at = next(at for at, path in enumerate(sys.path) if path.endswith("-packages"))
        sys.path[at:at] = [path for path in ("", site.getusersitepackages()) if path not in sys.path]
        self._boot_id = _BOOT_ID.read_text()

    def run(self, code: str, env: dict[str, str]) -> None:
        if (boot_id := _BOOT_ID.read_text()) != self._boot_id:  # this is a fork's copy
            self._boot_id = boot_id
            identity.reseed(keep_random_state=False)
        importlib.invalidate_caches()  # only the kernel is told of an install
        with environment.for_cell(env):
            self._shell.run_cell(code, store_history=True)
