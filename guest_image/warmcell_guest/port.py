"""The guest's end of the Link's byte stream."""

import os
import time
from pathlib import Path


class SerialPort:
    """A virtio-serial port, which only root can open. It stays connected across snapshots."""

    def __init__(self) -> None:
        while not (ports := list(Path("/dev").glob("vport*"))):
            time.sleep(0.01)  # the device announces its ports some time after its driver has loaded
        self._descriptor = os.open(ports[0], os.O_RDWR | os.O_NONBLOCK)

    def fileno(self) -> int:
        return self._descriptor

    def read(self) -> bytes:
        """What has arrived, which may be nothing."""
        try:
            return os.read(self._descriptor, 1 << 18)
        except BlockingIOError:
            return b""

    def write(self, data: bytes) -> int:
        """Write what there is room for, and say how much that was."""
        try:
            return os.write(self._descriptor, data)
        except BlockingIOError:
            return 0
