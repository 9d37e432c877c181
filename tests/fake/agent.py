"""The fake guest's agent. Pickled, it is the guest's memory."""

import asyncio
import errno
import io
import json
import os
import pickle
import signal
import tarfile
import time

from fake.processes import Processes
from fake.python import Python
from warmcell_guest.shared import calls, wire
from warmcell_guest.shared.wire import FILE_CHUNK, Capability, Lane

QUICK_CALLS = ("wake", "signal", "interrupt_cell", "cpu_seconds")


def _files_in(disk):
    return pickle.loads(disk) if disk else {}


class Agent:
    def __init__(self, *, is_old):
        self.is_old = is_old
        self.link = wire.Endpoint(host=False, capabilities=[] if is_old else Capability)
        self.python = Python(self)
        self.processes = Processes()
        self.files = {}
        self.packages = {}
        self.hostname = None
        self.calls = []
        self._disk = 0  # the one that it has mounted
        self._synced = {}  # what it last wrote there
        self._open = {}
        self._targets = {}
        self._folders = set()
        self._seen = {}

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "machine"}

    async def run(self, machine):
        self.machine = machine
        if self.hostname:
            assert _files_in(machine.read_disk(self._disk)) == self._synced, "old memory has met a newer disk"
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._serve_slow_calls())
            while True:
                await machine.changes.until(self._step)
                await asyncio.sleep(self.python.pause)

    def _step(self):
        """Do what can be done now, and say whether there may be more."""
        machine, link = self.machine, self.link
        if machine.disk_error or (self.calls and self.is_old):
            return False
        while link.has_message(Lane.AGENT):
            header, *data = link.pop(Lane.AGENT)
            self.calls.append((json.loads(header), data))
            machine.changes.notify()
        for call in [call for call in self.calls if call[0]["call"] in QUICK_CALLS]:
            self.calls.remove(call)
            if not machine.backend.is_silent_on(call[0]["call"]):
                self._answer(*call)
        self.processes.serve(link.streams.incoming)
        has_worked = self.python.step()
        self._write()
        return has_worked

    async def _serve_slow_calls(self):
        while True:
            await self.machine.changes.until(lambda: self.calls and not self.machine.disk_error)
            request, data = self.calls[0]
            try:
                await self.machine.backend.take(request["call"])
            except OSError as error:
                self._send({"id": request["id"], "error": error.strerror or "failed", "errno": error.errno})
            else:
                self._answer(request, data)
            self.calls.pop(0)
            self._write()
            self.machine.changes.notify()

    def _write(self):
        while self.machine.writer and (data := self.link.data_to_send()):
            self.machine.writer.write(data)

    def _answer(self, request, data):
        try:
            name = "on_" + request["call"]
            result = getattr(self if hasattr(self, name) else self.processes, name)(*data, **request["args"])
        except OSError as error:
            self._send({"id": request["id"], "error": error.strerror, "errno": error.errno})
        else:
            parts = [result] if isinstance(result, bytes) else []
            self._send({"id": request["id"], "result": None if parts else result}, *parts)

    def _send(self, message, *data):
        self.link.send(Lane.AGENT, [json.dumps(message).encode(), *data])

    def exit(self, code):
        self.on_flush()
        self._send({"exit": {"code": code, "out_of_memory": False}})

    def on_identify(self, _entropy, *, names, session, env=None, used_disk=False, **_):
        self.hostname, self.python.session = names["hostname"], session
        self._open.clear()
        if env is not None:
            self.python.names["env"] = env
        if used_disk:
            self._disk = 1
            self._synced = _files_in(self.machine.read_disk(1))
            self.files.update(self._synced)

    def on_wake(self, now_ns):
        self.woken_at_ns = now_ns

    def on_flush(self):
        if self.files != self._synced:
            self._synced = dict(self.files)
            self.machine.write_disk(self._disk, pickle.dumps(self._synced))

    def on_drop_cache(self):
        pass

    def on_find_hazards(self):
        return {"generators": [], "secrets": []}

    def on_mount_datasets(self, names):
        self.python.names["datasets"] = dict(
            zip(names, map(str, self.machine.hardware.datasets), strict=True)
        )

    def on_halt(self, grace):
        self.on_flush()

    def on_signal(self, number):
        if number == signal.SIGINT:
            self.python.interrupt()

    def on_interrupt_cell(self):
        self.python.interrupt()

    def on_cpu_seconds(self):
        return time.monotonic() if self.python.names.get("spinning") else 0.0

    def on_open_project(self, **_):
        pass

    def on_listen(self, doors):
        return dict.fromkeys(doors, 1024)

    def on_set_variables(self, env):
        self.python.names["doors"] = env

    def on_refresh(self, **_):
        pass

    def on_changed_files(self, since="cell"):
        seen, self._seen[since] = self._seen.get(since, {}), dict(self.files)
        return [(name, len(data), 0) for name, data in self.files.items() if seen.get(name) != data]

    def on_track_changes(self, since):
        self._seen[since] = dict(self.files)

    def on_untrack_changes(self, since):
        del self._seen[since]

    def on_list_files(self, path, after):
        names = sorted(name for name in self.files if name > after)
        return [
            {"name": name, "type": "file", "size": len(self.files[name]), "modified": 0} for name in names
        ]

    def on_open_file(self, handle, path):
        if path:
            self._keep_open(handle, self._file(path))
            return len(self._open[handle])
        return None

    def on_open_path(self, handle, path, offset):
        size = self.on_open_file(handle, path)
        if size is not None:
            self._open[handle] = self._open[handle][calls.start_of(offset, size) :]
        return size

    def on_stat_path(self, path, follow_links):
        if not path or path in self._folders:
            return {"name": os.path.basename(path), "type": "folder", "size": 0, "modified": 0}
        return {"name": os.path.basename(path), "type": "file", "size": len(self._file(path)), "modified": 0}

    def on_make_folder(self, path):
        if path in self.files:
            raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
        self._folders.add(path)
        return True

    def on_move_path(self, source, target):
        self._file(source)
        self.files[target] = self.files.pop(source)
        return True

    def on_create_path(self, handle, path):
        self.on_create_file(handle)
        self._targets[handle] = path

    def on_publish_path(self, handle):
        self.files[self._targets.pop(handle)] = self._open[handle]
        return True

    def on_remove_path(self, path):
        self.on_remove_file(path)
        return True

    def on_read_file(self, handle):
        chunk, self._open[handle] = self._open[handle][:FILE_CHUNK], self._open[handle][FILE_CHUNK:]
        return chunk

    def on_create_file(self, handle):
        self._keep_open(handle, b"")

    def on_write_file(self, data, handle):
        self._open[handle] += data

    def on_publish_file(self, handle, path):
        self.files[path] = self._open[handle]
        self._sync_if_new()

    def on_close_file(self, handle):
        self._open.pop(handle, None)

    def on_remove_file(self, path):
        self._file(path)
        del self.files[path]
        self._sync_if_new()

    def on_list_packages(self):
        return self.packages

    def on_install_packages(self, handle):
        if handle not in self._open:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        with tarfile.open(fileobj=io.BytesIO(self._open[handle])) as tar:
            names = [
                name.removesuffix(".dist-info") for name in tar.getnames() if name.endswith(".dist-info")
            ]
        self.packages |= dict(name.split("-") for name in names)
        return {"preloaded": [], "imported": []}

    def _sync_if_new(self):
        if not self.is_old:
            self.on_flush()

    def _keep_open(self, handle, content):
        if len(self._open) >= 64:
            raise OSError(errno.EMFILE, "64 files are already in transit")
        self._open[handle] = content

    def _file(self, path):
        if path not in self.files:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        return self.files[path]
