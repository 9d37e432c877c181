"""Gives a Sentry a file to map, or a folder to read, in the place of gVisor's file server, the gofer.

gVisor cannot checkpoint a mapping of a descriptor that it was simply handed, only of a file that it has
mounted. It mounts a file with two requests of its LISAFS protocol, whether in a boot or a restore. So we
say that no others are supported, answer those two ahead of time, and never read what it sends.
"""

import os
import socket
import stat
import struct

# runsc passes on the first option, and so the second: this mount alone then uses descriptors directly,
# and the Sentry keeps the stricter filter that it has without `--directfs`.
MOUNT_OPTIONS = ["ro", "overlayfs_stale_read=,directfs"]

_MOUNT, _OPEN = 1, 7
_HEADER = struct.Struct("<IH2x")  # the payload's length, and its kind
_MOUNTED = struct.pack("<Q144xIH2H", 1, 4096, 2, _MOUNT, _OPEN)  # a handle, the largest message, two kinds
_OPENED = struct.pack("<Q", 2)  # another handle


def offer(connection: socket.socket, file: int) -> None:
    """A folder's own entries are never listed, so it is only mounted."""
    is_folder = stat.S_ISDIR(os.fstat(file).st_mode)
    for kind, payload in [(_MOUNT, _MOUNTED), *([] if is_folder else [(_OPEN, _OPENED)])]:
        socket.send_fds(connection, [_HEADER.pack(len(payload), kind) + payload], [file])
