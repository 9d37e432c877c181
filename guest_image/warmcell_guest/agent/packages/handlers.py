"""Serves the calls about packages. `shared.calls` says what each must do.

They are kept among the kernel's own files, since under gVisor nothing else outlives the guest. The folder
is made at the first install, so a kernel that has none pays nothing for it.
"""

import contextlib
import errno
import os
import re
import shutil
import site
import tarfile
from pathlib import Path
from typing import BinaryIO

from warmcell_guest.agent import linux
from warmcell_guest.agent.dispatch import serves
from warmcell_guest.agent.fs.files import FileAccess
from warmcell_guest.agent.fs.workspace import Workspace
from warmcell_guest.agent.packages import distributions
from warmcell_guest.agent.packages.distributions import Distribution
from warmcell_guest.agent.packages.transaction import Transaction
from warmcell_guest.agent.platforms import Platform
from warmcell_guest.agent.system import SITE_PACKAGES, USER, USER_BASE, as_user, closing
from warmcell_guest.agent.workload import Workload
from warmcell_guest.shared import calls
from warmcell_guest.shared.paths import PACKAGES

_USER_SITE = f"{USER_BASE}/{SITE_PACKAGES}"
_NO_LINK = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class PackageHandlers:
    def __init__(
        self, platform: Platform, workspace: Workspace, files: FileAccess, workload: Workload
    ) -> None:
        self._platform = platform
        self._workspace = workspace
        self._files = files
        self._workload = workload
        self._in_image: dict[str, Distribution] = {}
        for folder in reversed(site.getsitepackages()):
            self._in_image |= distributions.find(folder)
        self._is_mounted = False

    def restore(self) -> None:
        """After a restart, bring back the packages that the disk has."""
        if os.path.lexists(self._folder):
            self.mount()
            with as_user():
                Transaction(USER_BASE).clean_up()
            self._workload.look_at_packages({})

    def mount(self) -> None:
        """Make ~/.local a folder on the kernel's disk, with all that was in it. Idempotent."""
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._folder)
        # The user can replace either name with a link, so both are mounted by their descriptors.
        with closing(os.open(self._folder, _NO_LINK)) as source:
            if self._is_mounted:
                if os.path.samestat(os.fstat(source), os.stat(USER_BASE)):
                    return
                self.unmount()  # the user has removed the folder
            os.fchown(source, USER, USER)
            before = f"{USER_BASE}.{os.urandom(4).hex()}"
            with as_user():
                os.makedirs(_USER_SITE, exist_ok=True)
                os.rename(USER_BASE, before)
                os.mkdir(USER_BASE)
            with closing(os.open(USER_BASE, _NO_LINK)) as target:
                linux.mount(f"/proc/self/fd/{source}", f"/proc/self/fd/{target}", flags=linux.MS_BIND)
        self._is_mounted = True
        with as_user(), contextlib.suppress(shutil.Error):  # what cannot be copied stays beside it
            shutil.copytree(before, USER_BASE, symlinks=True, dirs_exist_ok=True)
            shutil.rmtree(before, ignore_errors=True)

    def unmount(self) -> None:
        if self._is_mounted:
            linux.detach(USER_BASE)
            self._is_mounted = False

    @serves(calls.ListPackages)
    def list_packages(self) -> dict[str, str]:
        with as_user():
            found = self._in_image | distributions.find(_USER_SITE)
        return {name: distribution.version for name, distribution in found.items()}

    @serves(calls.InstallPackages)
    def install_packages(self, *, handle: int) -> calls.InUse:
        with self._files.uploaded(handle) as archive:
            self.mount()
            transaction = Transaction(USER_BASE)
            try:
                in_use = self._install(archive, transaction)
            finally:
                with as_user():
                    transaction.clean_up()
        # The install stands. A full disk is written to later, and a busy kernel looks when it can.
        with contextlib.suppress(OSError):
            self._platform.commit()
        with contextlib.suppress(OSError, ValueError):
            self._workload.look_at_packages({})
        return in_use

    @property
    def _folder(self) -> str:
        return f"{self._workspace.own}/{PACKAGES}"

    def _install(self, archive: BinaryIO, transaction: Transaction) -> calls.InUse:
        in_use = calls.InUse(preloaded=[], imported=[])
        with as_user():
            transaction.clean_up()
            new, own = _unpack(archive, transaction.new), distributions.find(_USER_SITE)
            old = {name: one for name, one in (self._in_image | own).items() if name in new}
            replaced = {
                name: one.modules() or new[name].modules()  # Debian's packages have no RECORD
                for name, one in old.items()
                if one.version != new[name].version
            }
            transaction.prepare(path for name in old if name in own for path in own[name].paths())
        try:
            in_use = self._workload.look_at_packages(replaced) if replaced else in_use
        except TimeoutError:
            raise OSError(
                errno.EBUSY, "a cell is holding Python's lock; try again when it has ended"
            ) from None
        if not in_use["preloaded"]:
            self._platform.sync()
            with as_user():
                transaction.commit()
        return in_use


def _unpack(archive: BinaryIO, base: str) -> dict[str, Distribution]:
    """Lay it out as `pip install --user` would, so that pip can uninstall it."""
    folder = f"{base}/{SITE_PACKAGES}"
    with tarfile.open(fileobj=archive, mode="r:") as tar:
        tar.extractall(folder, filter="fully_trusted")  # the host made it, and we have only the user's rights
    found = distributions.find(folder)
    if os.path.isdir(f"{folder}/bin"):
        os.rename(f"{folder}/bin", f"{base}/bin")
        for record in (Path(distribution.record) for distribution in found.values()):
            record.write_bytes(re.sub(rb"(?m)^bin/", b"../../../bin/", record.read_bytes()))
    return found
