"""A host on which warmcell is upgraded: its data stays where it is, and the installation changes."""

import contextlib
import shutil

from releases import Installation, environment, output

from gateways import Gateway

BACKENDS = {
    "qemu": {"backend": "qemu", "accelerator": "tcg"},
    "gvisor": {"backend": "gvisor"},
}


class Host:
    """It begins with a release installed, and a copy of that release's home."""

    def __init__(self, folder, release, backend):
        self.folder, self.backend = folder, backend
        self.home, self.state_dir, self.jupyter = folder / "home", folder / "state", folder / "jupyter"
        _copy(release.home, self.home)
        self.install(release)

    @property
    def env(self):
        settings = environment(  # with no spares, which would count as VMs that a test has left
            home=self.home, state_dir=self.state_dir, image="small", pool=0, **BACKENDS[self.backend]
        )
        return settings | {"JUPYTER_DATA_DIR": str(self.jupyter)}

    def install(self, installation):
        """Put it at the path where the last one was, as pip would. A kernelspec holds that path."""
        link = self.folder / "environment"
        link.unlink(missing_ok=True)
        link.symlink_to(installation.environment)
        self.installed = Installation(link, installation.source)

    def warmcell(self, *arguments):
        return output(*self.installed.warmcell, *arguments, env=self.env)

    def gateway(self, *flags):
        return Gateway(self.folder, *flags, program=self.installed.warmcell, launch={"env": self.env})

    def back_up(self, name):
        """Keep a copy of what a gateway writes."""
        (backup := self.folder / "backups" / name).mkdir(parents=True)
        for path in self._written():
            _copy(path, backup / path.name)

    def restore(self, name):
        for path in self._written():
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(path)
            _copy(self.folder / "backups" / name / path.name, path)

    def _written(self):
        return self.state_dir, self.home / "pins"


def _copy(source, target):
    """Unlike shutil, cp keeps holes and hard links."""
    output("cp", "--archive", "--reflink=auto", source, target)
