"""/api/kernelspecs: one for each image and each saved state, and `python3`."""

import contextlib
import mimetypes

from warmcell.errors import NotFound, WarmcellError
from warmcell.image import contents, images
from warmcell.models import KernelspecList, KernelspecModel
from warmcell.protocol import kernelspec
from warmcell.protocol.catalog import STATE_PREFIX, StateModel
from warmcell.server.base import Handler
from warmcell.server.operations import Access, operation


class _Kernelspecs(Handler):
    async def states(self) -> dict[str, StateModel]:
        """By kernelspec. A token for one kernel sees none."""
        found = [] if self.caller.kernel else await self.service.catalog().states(usable=True)
        return {STATE_PREFIX + state.name: state for state in found}

    async def find(self, name: str) -> KernelspecModel:
        return self.model(name, (await self.states()).get(name) if name.startswith(STATE_PREFIX) else None)

    def model(self, name: str, state: StateModel | None) -> KernelspecModel:
        folder = f"{self.gateway.settings.base_path}/kernelspecs/{name}"
        # The provisioner is ours, not the client's: it need not have warmcell installed.
        image = state.image if state else images.for_kernelspec(self.gateway.settings, name)
        metadata = {}
        with contextlib.suppress(WarmcellError):  # one damaged recipe must not hide the other images
            metadata["warmcell"] = contents.environment(self.gateway.settings, image)
        spec: dict[str, object] = (
            kernelspec.spec(image, start_from=state.name) if state else kernelspec.spec(image)
        )
        spec |= {"metadata": metadata, "env": {}}
        if name == kernelspec.STOCK_NAME:  # or a menu would have two entries that look alike
            spec["display_name"] = "Python 3 (warmcell)"
        return KernelspecModel(
            name, spec, {logo.stem: f"{folder}/{logo.name}" for logo in kernelspec.logos()}
        )


class Kernelspecs(_Kernelspecs):
    @operation("List kernelspecs", Access.KERNEL, KernelspecList)
    async def get(self) -> None:
        settings = self.gateway.settings
        names = dict.fromkeys(images.kernelspecs(settings)) | await self.states()
        found = {name: self.model(name, state) for name, state in names.items()}
        self.reply(KernelspecList(kernelspec.name_for(settings.image), found))


class OneKernelspec(_Kernelspecs):
    @operation("Describe a kernelspec", Access.KERNEL, KernelspecModel)
    async def get(self, name: str) -> None:
        self.reply(await self.find(name))


class Logo(_Kernelspecs):
    @operation("Fetch a kernelspec's logo", Access.KERNEL, "image/*")
    async def get(self, name: str, filename: str) -> None:
        await self.find(name)
        logo = next((logo for logo in kernelspec.logos() if logo.name == filename), None)
        if not logo:
            raise NotFound(f"the kernelspec has no file {filename[:100]!r}")
        self.set_header("Content-Type", mimetypes.guess_type(filename)[0] or "application/octet-stream")
        self.finish(logo.read_bytes())
