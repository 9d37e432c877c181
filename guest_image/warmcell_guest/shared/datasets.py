"""How a guest is given its datasets. Each has a slot, by its place in the kernel's list.

In a VM a slot is a read-only disk that holds an EROFS image, or a part of one such disk that has all the
slots. The template's guest has seen them at their full size, and empty. Under gVisor a slot is a folder.
"""

SLOTS = 8
SLOT_BYTES = 1 << 40
SECTOR = 512
