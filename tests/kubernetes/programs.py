"""The programs that the lab is made of. They are unpacked in .venv, so no service lands on the host."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

FOLDER = Path(sys.prefix, "kubernetes")
CONDA, DEBIAN = FOLDER / "conda", FOLDER / "debian"
INIT = DEBIAN / "usr/bin/catatonit"  # a static program that reaps orphans

# Later kubelets drop cgroup v1, and Debian 12's containerd.
FROM_CONDA = (
    "kubernetes-server=1.34.3",
    "kubernetes-node=1.34.3",
    "kubernetes-client=1.34.3",
    "kubernetes-helm=4.2.0",
    "etcd=3.4.16",
    "coredns=1.8.4",
)
FROM_DEBIAN = (
    "buildah",
    "catatonit",
    "containerd",
    "containernetworking-plugins",
    "iproute2",
    "nftables",
    "openssl",
    "runc",
)


def run(*command, **options):
    """What a command prints. If it fails, so does this, with its complaint."""
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{' '.join(words)} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
    return done.stdout


def environment():
    """Variables with which the programs, and their libraries, are found."""
    folders = [Path(sys.prefix, "bin"), CONDA / "bin"]
    folders += [
        root / name for root in (DEBIAN, Path("/")) for name in ("usr/bin", "usr/sbin", "bin", "sbin")
    ]
    libraries = [DEBIAN / "usr/lib/x86_64-linux-gnu", DEBIAN / "lib/x86_64-linux-gnu"]
    return {"PATH": ":".join(map(str, folders)), "LD_LIBRARY_PATH": ":".join(map(str, libraries))}


def install():
    for folder, packages, fetch in ((CONDA, FROM_CONDA, _from_conda), (DEBIAN, FROM_DEBIAN, _from_debian)):
        stamp, wanted = folder / "installed", " ".join(packages)
        with contextlib.suppress(FileNotFoundError):
            if stamp.read_text() == wanted:
                continue
        print(f"Unpacking {wanted}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        fetch()
        stamp.write_text(wanted)


def _from_conda():
    if not shutil.which("micromamba"):
        sys.exit(
            "The lab gets Kubernetes from conda-forge with micromamba. Put that on PATH, and run this again."
        )
    cache = FOLDER / "mamba"
    channel = ["--override-channels", "--channel", "conda-forge"]
    run("micromamba", "create", "--yes", "--root-prefix", cache, "--prefix", CONDA, *channel, *FROM_CONDA)
    shutil.rmtree(cache, ignore_errors=True)


def _from_debian():
    """With what they need that the host lacks. apt gets lists of its own, and leaves the host's alone."""
    lists, cache = DEBIAN / "apt/lists", DEBIAN / "apt/cache"
    for folder in (lists, cache / "archives"):
        (folder / "partial").mkdir(parents=True)
    options = (
        f"Dir::State::Lists={lists}",
        f"Dir::Cache={cache}",
        "Debug::NoLocking=1",
        "APT::Sandbox::User=root",
    )
    apt = ["apt-get", "-qq", *(f"-o{option}" for option in options)]
    subprocess.run([*apt, "update"], check=False)  # a source that we do not need may be out of reach
    run(*apt, "install", "--download-only", "--reinstall", "--no-install-recommends", *FROM_DEBIAN)
    for package in cache.glob("archives/*.deb"):
        run("dpkg-deb", "--extract", package, DEBIAN)
    shutil.rmtree(DEBIAN / "apt")
