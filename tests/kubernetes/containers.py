"""The lab's container images. The worker's is built from the real Containerfile, on a base made here."""

import os
import shutil
import ssl
import tempfile
from pathlib import Path

import programs

from helpers import ROOT
from warmcell.image import fetch

WORKER, PAUSE = "localhost/warmcell:lab", "localhost/pause:lab"
ARCHIVES = programs.FOLDER / "images"

_BASE = f"localhost/debian:{fetch.SUITE}"
_STORAGE = programs.FOLDER / "buildah"  # it keeps layers, so a second build only installs warmcell

# Mirrors are trusted as the host trusts them.
_BASE_RECIPE = """
FROM scratch
ADD root.tar /
COPY trusted.pem /etc/ssl/host.pem
ENV PATH=/usr/sbin:/usr/bin PIP_CERT=/etc/ssl/host.pem
"""
_PAUSE_RECIPE = """
FROM scratch
COPY catatonit /
USER 65535:65535
ENTRYPOINT ["/catatonit", "-P"]
"""


def build():
    print("Building the worker's image", flush=True)
    for folder in (ARCHIVES, _STORAGE):
        folder.mkdir(exist_ok=True)
    if _BASE not in _buildah("images", "--format", "{{.Name}}:{{.Tag}}").split():
        _build_base()
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(programs.INIT, folder)
        _build(PAUSE, folder, "--file", "-", input=_PAUSE_RECIPE)
    _build(WORKER, ROOT, "--layers", "--file", ROOT / "deploy/Containerfile", "--build-arg", f"BASE={_BASE}")
    _buildah("rmi", "--prune")
    for name, image in (("pause", PAUSE), ("worker", WORKER)):
        archive = ARCHIVES / f"{name}.tar"
        archive.unlink(missing_ok=True)
        _buildah("push", *_policy(), image, f"docker-archive:{archive}:{image}")


def _build_base():
    """What Debian's slim image has: the required packages, and apt."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)  # apt reads the keys as a user of its own
        shutil.copytree(fetch.KEYS, folder / "keys")
        options = ["--variant=minbase", f"--keyring={folder / 'keys'}", "--skip=check/signed-by"]
        options.append("--dpkgopt=path-exclude=/usr/share/[dlm][oa][cn]*/*")  # doc, locale and man
        programs.run("unshare", "--mount", "mmdebstrap", *options, fetch.SUITE, folder / "root.tar")
        shutil.copy(ssl.get_default_verify_paths().cafile, folder / "trusted.pem")
        _build(_BASE, folder, "--file", "-", input=_BASE_RECIPE)


def _build(image, context, *flags, **options):
    how = [
        "--runtime=runc",
        f"--runtime-flag=root={_STORAGE}/runc",
        "--network=host",
        "--pull-never",
        *_policy(),
    ]
    _buildah("build", *how, "--tag", image, *flags, context, **options)


def _policy():
    """The host need not have one. Every image here is our own."""
    path = _STORAGE / "policy.json"
    path.write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    return ["--signature-policy", path]


def _buildah(*arguments, **options):
    """In a mount namespace of its own, so that neither its mounts nor its cache in /var/lib outlast it."""
    apart = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /var/lib && exec "$@"', "sh"]
    storage = ["--root", _STORAGE / "root", "--runroot", _STORAGE / "run", "--storage-driver", "overlay"]
    config = _STORAGE / "containers.conf"
    config.write_text(f'network.network_config_dir = "{_STORAGE}/networks"')
    env = os.environ | programs.environment() | {"CONTAINERS_CONF": str(config)}
    return programs.run(*apart, "buildah", *storage, *arguments, env=env, **options)
