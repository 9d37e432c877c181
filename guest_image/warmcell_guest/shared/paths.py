"""The places in a guest that more than one side knows."""

import os

WORKSPACE = "/workspace"
HOME = "/home/user"
CACHE = "/run/cache"  # what was ~/.cache, once the home is kept
DRAFT = ".warmcell-"  # begins the name of an upload that is not yet whole
CODE = "/run/warmcell"  # where this package is
DATASETS = "/data"
KERNEL_ENVIRONMENT = "/run/kernel/environ.json"  # the kernel process's variables, as it last saved them
LAST_REFUSAL = "/run/refusal"  # how many connections the host has refused, a space, and why it last did
PACKAGES = ".warmcell-packages"  # among the kernel's own files. The user has it as ~/.local
PIP_SOCKET = "/run/pip.sock"  # see `agent.packages.relay`
STOCK_KERNEL_FLAG = "warmcell_guest/stock-kernel.flag"  # in the initrd


def is_home_kept() -> bool:
    """In a guest: whether HOME is a second name for WORKSPACE."""
    return os.path.isdir(CACHE)


def is_utf8(name: str) -> bool:
    """JSON can name no other file."""
    return name.encode(errors="replace").decode() == name


def spelled(name: str) -> str:
    """A name as the host is told it. Bytes that are not UTF-8 are spelled out, so it opens no file."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
