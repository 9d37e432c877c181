"""Makes the user's home a second name for /workspace, and so keeps what is in it."""

import os
from pathlib import Path

from warmcell_guest.agent import linux
from warmcell_guest.agent.linux import MS_BIND
from warmcell_guest.agent.system import as_user
from warmcell_guest.shared.paths import CACHE, HOME

_PROFILE, _OUR_PROFILE = Path("/etc/profile"), Path("/run/profile")


def keep(own: str) -> None:
    """Cover the home with the kernel's `own` files. The template's caches stay in memory, at CACHE."""
    with as_user():
        os.makedirs(f"{HOME}/.cache", exist_ok=True)
        cache = os.open(f"{HOME}/.cache", os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        os.mkdir(CACHE)
        linux.mount(f"/proc/self/fd/{cache}", CACHE, flags=MS_BIND)
    finally:
        os.close(cache)
    linux.mount(own, HOME, flags=MS_BIND)
    # Debian's sets PATH anew, and leaves installed programs to a ~/.profile that is now the user's to write.
    _OUR_PROFILE.write_bytes(_PROFILE.read_bytes() + f"\nPATH={HOME}/.local/bin:$PATH\n".encode())
    linux.mount(str(_OUR_PROFILE), str(_PROFILE), flags=MS_BIND)
