"""What the host gives a guest under gVisor. Both sides import it."""

FROM_HOST, TO_HOST = 3, 4  # the Link
MEMORY = 5  # the template's memory file, for a boot to write
DISKS = (6, 7)
INITRD = 8

MEMORY_TO_MAP = "/run/mounts/memory"  # the same file, read-only
VOLUME = "/run/mounts/volume"  # a tmpfs of `disk_mib`
MAX_PROCESSES = 256  # with their threads. Each takes up to three of the host's
