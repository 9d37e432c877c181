"""The kernelspec that stands for an image, or for a saved state."""

import json
import shutil
import sys
import tempfile
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from warmcell._util.text import flag_for
from warmcell.errors import HostError
from warmcell.protocol.catalog import STATE_PREFIX

NAME = "warmcell"
STOCK_NAME = "python3"  # ipykernel's, which many clients ask for unless told otherwise


def name_for(image: str) -> str:
    return NAME if image == "default" else f"{NAME}-{image}"


def default_name(settings: Mapping[str, str]) -> str:
    """For a kernelspec that has these settings."""
    state = settings.get("start_from")
    return STATE_PREFIX + state if state else name_for(settings.get("image", "default"))


def spec(image: str | None = None, python: str = "python", **settings: str) -> dict[str, Any]:
    """With no `image`, the user's settings choose. jupyter_client reads "python" as its own interpreter."""
    argv = [python, "-P", "-m", "warmcell.jupyter.launcher", "-f", "{connection_file}"]
    config = ({"image": image} if image else {}) | settings
    variant = settings.get("start_from") or (None if image == "default" else image)
    return {
        "argv": argv + [word for name, value in config.items() for word in (flag_for(name), value)],
        "display_name": f"Python (warmcell: {variant})" if variant else "Python (warmcell)",
        "language": "python",
        "interrupt_mode": "message",
        "metadata": {"kernel_provisioner": {"provisioner_name": NAME, "config": config}},
    }


def logos() -> list[Path]:
    """From the shared data that the wheel installs."""
    import site

    for prefix in (sys.prefix, site.getuserbase()):
        if found := sorted(Path(prefix, "share/jupyter/kernels", NAME).glob("logo-*")):
            return found
    return []


def install(name: str, settings: Mapping[str, str]) -> str:
    """Install for this user, and return where."""
    from jupyter_client.kernelspec import KernelSpecManager

    # A Jupyter in another environment hides a spec whose provisioner it lacks. The launcher needs none.
    portable: dict[str, Any] = spec(python=sys.executable, **settings) | (
        {} if sys.platform == "win32" else {"metadata": {}}
    )
    if "url" in settings:
        portable["display_name"] += f" on {urllib.parse.urlsplit(settings['url']).netloc}"
    elif name != default_name(settings):  # or two kernelspecs would look alike
        portable["display_name"] = f"Python (warmcell: {name})"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.json").write_text(json.dumps(portable, indent=2) + "\n")
        for logo in logos():
            shutil.copy(logo, folder)
        try:
            return KernelSpecManager().install_kernel_spec(folder, name, user=True)
        except OSError as error:
            raise HostError(f"cannot install the kernelspec: {error}") from error
