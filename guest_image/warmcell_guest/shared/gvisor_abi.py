"""What the host gives a guest under gVisor. Both sides import it."""

import struct

FROM_HOST, TO_HOST = 3, 4  # the Link
MEMORY = 5  # the template's memory file, for a boot to write
DISKS = (6, 7)
INITRD = 8

MEMORY_TO_MAP = "/run/memory"  # the same file, read-only
SECOND_ROOT = "/run/mounts/image"  # in a boot: the image again. `remap_heaps` says why
IMPORTED_FROM = ("/usr/lib/python3.13/", "/usr/local/lib/python3.13/", "/usr/share/")  # the last has fonts
VOLUME = "/run/mounts/volume"  # a tmpfs of `disk_mib`
DATASET_SLOTS = "/run/mounts/datasets"

# As much of `gvisor.archive_format` as the host reads.
ARCHIVE_HEADER = struct.Struct("!17sQQ32s")
CHUNK_MAP = 32  # bytes

HOST_DISK_FULL = "The host's disk is full"  # a call's error, with ENOSPC, when it is not /workspace that is


def max_processes(memory_mib: int) -> int:
    """With their threads. The least of them takes several MiB."""
    return min(max(memory_mib // 16, 64), 512)
