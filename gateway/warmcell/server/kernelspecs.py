"""/api/kernelspecs: one for each image."""

import mimetypes
from typing import Any

from warmcell.errors import NotFound
from warmcell.jupyter import kernelspec
from warmcell.server.base import Handler


def _model(name: str, image: str) -> dict[str, Any]:
    resources = {logo.stem: f"/kernelspecs/{name}/{logo.name}" for logo in kernelspec.logos()}
    # The provisioner is ours, not the client's: it need not have warmcell installed.
    return {
        "name": name,
        "spec": kernelspec.spec(image) | {"metadata": {}, "env": {}},
        "resources": resources,
    }


class Kernelspecs(Handler):
    def get(self) -> None:
        models = {name: _model(name, image) for name, image in self.gateway.kernelspecs().items()}
        self.reply({"default": self.gateway.default_kernelspec, "kernelspecs": models})


class OneKernelspec(Handler):
    def get(self, name: str) -> None:
        self.reply(_model(name, self.gateway.image_for(name)))


class Logo(Handler):
    def get(self, name: str, filename: str) -> None:
        self.gateway.image_for(name)
        if not (logo := next((logo for logo in kernelspec.logos() if logo.name == filename), None)):
            raise NotFound(f"the kernelspec has no file {filename!r}")
        self.set_header("Content-Type", mimetypes.guess_type(filename)[0] or "application/octet-stream")
        self.finish(logo.read_bytes())
