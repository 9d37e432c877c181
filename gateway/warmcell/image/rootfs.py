"""The guest's root file system: Debian and wheels, installed in a jail and packed as EROFS."""

import os
import shutil
from pathlib import Path

from warmcell._util import aio
from warmcell.image import fetch, source_builds, toolchain, uv_install
from warmcell.image.recipe import Recipe, check_files, files_of
from warmcell.machine import jail
from warmcell.storage.artifacts import Artifact, Metadata, Progress
from warmcell_guest.shared.versions import ANY_IPYKERNEL, TESTED_IPYKERNEL

_DEBIAN = (
    "?essential",
    "bash",
    "libstdc++6",
    "mawk",
    "media-types",
    "netbase",
    "procps",
    "python3",
    "tzdata",
)
_PYTHON = (f"ipykernel{ANY_IPYKERNEL}", "pip")
_SITE = fetch.SITE

# Everything is unpacked already, so the packages' scripts find what they depend on in any order.
_INSTALL = rf"""
set -e
ln -sf mawk /usr/bin/awk
dpkg --force-depends --force-unsafe-io --install /{fetch.ARCHIVES}/base-passwd_*.deb
dpkg --force-depends --force-unsafe-io --install /{fetch.ARCHIVES}/base-files_*.deb
dpkg --force-depends --force-unsafe-io --unpack /{fetch.ARCHIVES}/*.deb
dpkg --force-unsafe-io --configure --pending

echo 'user:x:1000:1000::/home/user:/bin/bash' >> /etc/passwd
echo 'user:x:1000:' >> /etc/group
mkdir -p /home/user /workspace /usr/local/bin
for name in hostname hosts machine-id; do ln -sf /run/$name /etc/$name; done
ln -sf /usr/bin/python3 /usr/local/bin/python
rm -rf /var/cache/apt /var/log/* /tmp/* /usr/share/man /usr/share/info /usr/share/locale/*
find /usr/share/doc ! -type d ! -name copyright -delete

mv /wheels/bin/* /usr/local/bin/
rmdir /wheels/bin
mkdir -p /{_SITE}
mv -T /wheels /{_SITE}
echo 'from warmcell_guest.installer import main; raise SystemExit(main())' > /{_SITE}/pip/__main__.py
for pip in /usr/local/bin/pip /usr/local/bin/pip3*; do
    printf '#!/bin/sh\nexec python3 -m pip "$@"\n' > $pip
done
cp -rT --keep-directory-symlink /files /
rm -r /files
# The root is read-only, so what is not compiled now would be compiled at every import.
find /{_SITE} -name '*.py' ! -path '*/tests/*' -print0 |
    xargs -0 -n 500 -P "$(nproc)" python3 -m compileall -qq --invalidation-mode unchecked-hash || true
chmod -R a+rX /usr /etc /var
"""
# gVisor maps a file straight from the image, so none may have its tail packed beside its inode.
_PACK = ("/usr/bin/mkfs.erofs", "--quiet", "--all-root", "-x-1", "-T0", "-Uclear", "-Enoinline_data")
_ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin", "DEBIAN_FRONTEND": "noninteractive", "LC_ALL": "C.UTF-8"}


def inputs(recipe: Recipe) -> object:
    return [
        fetch.SUITE,
        _DEBIAN,
        _PYTHON,
        _INSTALL,
        _PACK,
        recipe.debian,
        recipe.python,
        recipe.requirements,
        recipe.files_digest,
    ]


async def build(recipe: Recipe, tools: Artifact, staging: Path, progress: Progress) -> Metadata:
    tree, wheels, requirements = staging / "tree", staging / "wheels", staging / "requirements.txt"

    progress("Fetching Python packages")
    # The cap is not among the inputs, so that moving it downloads nothing. The guest checks it as it boots.
    cap = [] if recipe.stock_kernel else [f"ipykernel{TESTED_IPYKERNEL}"]
    requirements.write_text("\n".join([recipe.requirements, *recipe.python, *_PYTHON, *cap, ""]))
    builder = source_builds.Builder(tools.home, recipe.debian, progress)
    found = await uv_install.run([f"--requirements={requirements}"], wheels, tools.home, build=builder.build)
    python = {one.name: one.version for one in found.values()}
    requirements.unlink()

    progress("Fetching Debian")
    pinned = {name.partition("=")[0] for name in recipe.debian}
    debian = await fetch.debian([*(name for name in _DEBIAN if name not in pinned), *recipe.debian], tree)

    progress("Installing packages")
    wheels.rename(tree / "wheels")
    await aio.in_thread(_stage_files, recipe, tree / "files")
    await jail.run(
        ["/usr/bin/bash", "-c", _INSTALL], jail.Confinement(tree, env=_ENVIRONMENT, installer=True)
    )

    progress("Packing the root file system")
    packed = staging / "rootfs"
    packed.touch()
    await toolchain.run(tools, [*_PACK, "/rootfs", "/tree"], writable={"/rootfs": packed, "/tree": tree})
    os.chown(packed, os.geteuid(), os.getegid())
    await aio.in_thread(shutil.rmtree, tree)
    return {"debian": debian, "python": python}


def _stage_files(recipe: Recipe, folder: Path) -> None:
    """The jail puts them in place: out here, a package's link could lead a copy anywhere."""
    check_files(recipe)
    folder.mkdir()
    for place, source in files_of(recipe):
        target = folder / place.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
        target.chmod(0o755 if source.stat().st_mode & 0o100 else 0o644)
