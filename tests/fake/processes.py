"""The fake guest's processes. Each prints its own command and ends at once, and its stdin takes anything."""

import errno
import json

from warmcell_guest.shared.calls import EXIT, OUTPUT_RECORD, STDOUT


class Processes:
    def __init__(self):
        self._commands = {}
        self._inputs = []

    def serve(self, incoming):
        while incoming:
            stream = incoming.popleft()
            request = json.loads(stream.request)
            if request["call"] == "write_input":
                self._inputs.append(stream)
                continue
            output = self._commands[request["args"]["id"]].encode()
            for channel, offset, data in ((STDOUT, 0, output), (EXIT, len(output), b"0")):
                stream.write(OUTPUT_RECORD.pack(channel, offset, len(data)) + data)
            stream.close()
        for stream in list(self._inputs):
            stream.read()
            if stream.at_eof or stream.reset:
                stream.write_eof()
                stream.close()
                self._inputs.remove(stream)

    def on_start_process(self, id, command, **_):
        self._commands[id] = command
        return self.on_get_process(id)

    def on_list_processes(self):
        return list(map(self.on_get_process, self._commands))

    def on_get_process(self, id, **_):
        if id not in self._commands:
            raise OSError(errno.ESRCH, "No such process")
        known = {"id": id, "command": self._commands[id], "output_bytes": len(self._commands[id])}
        return {**known, "pid": 2, "pty": False, "started": 0, "returncode": 0}

    def on_signal_process(self, id, **_):
        self.on_get_process(id)

    on_resize_terminal = on_signal_process

    def on_remove_process(self, id):
        self.on_get_process(id)
        del self._commands[id]
