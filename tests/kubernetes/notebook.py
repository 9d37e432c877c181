"""A front end with a cell that counts aloud until it is told to stop."""

import contextlib

from release import eventually
from websockets.exceptions import ConnectionClosed, InvalidHandshake

_COUNT = """
import os, time
count = 0
while not os.path.exists("stop"):
    print(count, flush=True)
    count += 1
    time.sleep(0.05)
"""


class Notebook(contextlib.ExitStack):
    """When its WebSocket closes, it connects again as the same session, as JupyterLab does."""

    def __init__(self, server, kernel):
        super().__init__()
        self._server, self._kernel = server, kernel
        self._printed = ""
        self.connections = 0
        self._connect()

    @property
    def numbers(self):
        return list(map(int, self._printed.split()))

    def run(self, code):
        return self._channels.printed(self._channels.execute(code))

    def start_counting(self):
        self._request = self._channels.execute(_COUNT)
        self.read_more()

    def read_more(self):
        """Until the cell has printed something."""
        before = len(self._printed)
        while len(self._printed) == before:
            assert self._read().get("execution_state") != "idle", "the cell has ended"

    def stop_counting(self):
        """Gives the status of the cell's reply."""
        self._server.http.put(f"{self._kernel}/files/stop", content=b"").raise_for_status()
        seen = {}
        while "status" not in seen or seen.get("execution_state") != "idle":
            seen |= self._read()
        return seen["status"]

    def _read(self):
        """The content of the next message that follows from the cell."""
        while True:
            try:
                message = self._channels.receive()
            except ConnectionClosed:
                eventually(self._connect)
                continue
            if message["parent_header"].get("msg_id") == self._request:
                self._printed += message["content"].get("text", "")
                return message["content"]

    def _connect(self):
        with contextlib.suppress(OSError, InvalidHandshake):
            self._channels = self.enter_context(self._server.channels(self._kernel, session="notebook"))
            self.connections += 1
            return True
        return False
