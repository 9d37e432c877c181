"""/api/kernels: Jupyter's routes, and ours for a kernel's lifecycle."""

import urllib.parse

import msgspec

from warmcell import models
from warmcell.models import KernelModel
from warmcell.protocol.message import timestamp
from warmcell.server.base import Handler
from warmcell.server.operations import Access, Place, operation
from warmcell.service import KernelHandle, KernelService


class Creator(Handler):
    async def create(self, service: KernelService, wanted: models.NewKernel) -> None:
        kernel = await self.unless_hung_up(service.create(wanted))
        self.kernel_id = kernel.id
        await self.reply_with(kernel, 201 if kernel.is_new else 200)

    async def reply_with(self, kernel: KernelHandle, status: int = 201) -> None:
        self.set_header("Location", f"{self.gateway.settings.base_path}/api/kernels/{kernel.id}")
        model = await kernel.describe()
        data = {"datasets": model.warmcell.datasets, "start_from": model.warmcell.start_from}
        self.details |= {name: value for name, value in (_doors(model) | data).items() if value}
        self.reply(model, status)


class Kernels(Creator):
    @operation(
        "List kernels, by default oldest first", Access.KERNEL, list[KernelModel], query=models.KernelQuery
    )
    async def get(self) -> None:
        query = self.query(models.KernelQuery)
        page = await self.service.kernels(query)
        if len(page) == query.limit:
            following = msgspec.to_builtins(msgspec.structs.replace(query, after=page[-1].cursor))
            path = f"{self.gateway.settings.base_path}/api/kernels"
            self.set_header("Link", f'<{path}?{urllib.parse.urlencode(following, doseq=True)}>; rel="next"')
        self.reply(page)

    @operation(
        "Create a kernel, or find the one that has the alias",
        Access.OWNER,
        KernelModel,
        status=201,
        other_status=200,
        action="create",
        takes=models.NewKernel,
        place=Place.ROOM,
    )
    async def post(self) -> None:
        await self.create(self.service, self.body(models.NewKernel))


class OneKernel(Handler):
    @operation("Describe a kernel, without waking it", Access.KERNEL, KernelModel, place=Place.ANYWHERE)
    async def get(self, id: str) -> None:
        self.reply(await self.kernel.describe())

    @operation(
        "Change a kernel's alias, labels, policy or doors",
        Access.OWNER,
        KernelModel,
        action="update",
        takes=models.KernelUpdate,
    )
    async def patch(self, id: str) -> None:
        model = await self.kernel.update(changes := self.body(models.KernelUpdate))
        if changes.allow is not None or changes.services is not None:
            self.details |= _doors(model)
        self.reply(model)

    @operation(
        "Stop a kernel, and remove its files",
        Access.OWNER,
        status=204,
        action="stop",
        place=Place.HOLDER_IF_ANY,
    )
    async def delete(self, id: str) -> None:
        await self.kernel.remove()
        self.reply()


class Interrupt(Handler):
    @operation("Interrupt the running cell, and every command", Access.KERNEL, status=204, action="interrupt")
    async def post(self, id: str) -> None:
        await self.kernel.interrupt()
        self.reply()


class Restart(Handler):
    @operation("Clear a kernel's memory, and keep its files", Access.KERNEL, KernelModel, action="restart")
    async def post(self, id: str) -> None:
        await self.kernel.restart()
        self.reply(await self.kernel.describe())


class Shutdown(Handler):
    @operation(
        "End a kernel's process, and keep its files for a restart",
        Access.KERNEL,
        status=204,
        action="shutdown",
        takes=models.Shutdown,
    )
    async def post(self, id: str) -> None:
        await self.kernel.shut_down(gracefully=self.body(models.Shutdown).gracefully)
        self.reply()


class Signal(Handler):
    @operation(
        "Signal a kernel's process group", Access.KERNEL, status=204, action="signal", takes=models.Signal
    )
    async def post(self, id: str) -> None:
        await self.kernel.signal(self.body(models.Signal).number)
        self.reply()


class Suspend(Handler):
    @operation(
        "Write a kernel to disk, and end its VM",
        Access.KERNEL,
        KernelModel,
        action="suspend",
        query=models.SuspendQuery,
    )
    async def post(self, id: str) -> None:
        await self.kernel.suspend(if_idle=self.query(models.SuspendQuery).if_idle)
        self.reply(await self.kernel.describe())


class Resume(Handler):
    @operation("Wake a kernel ahead of its next request", Access.KERNEL, KernelModel, action="resume")
    async def post(self, id: str) -> None:
        await self.kernel.resume()
        self.reply(await self.kernel.describe())


class Fork(Creator):
    @operation(
        "Copy a kernel's memory and files into a new one",
        Access.OWNER,
        KernelModel,
        status=201,
        action="fork",
        takes=models.NewFork,
    )
    async def post(self, id: str) -> None:
        child = await self.unless_hung_up(self.kernel.fork(self.body(models.NewFork)))
        self.details["child"] = child.id
        await self.reply_with(child)


class Checkpoints(Handler):
    @operation("List a kernel's checkpoints", Access.KERNEL, list[models.CheckpointModel])
    async def get(self, id: str) -> None:
        self.reply(await self.kernel.checkpoints())

    @operation(
        "Save a checkpoint, in the place of any of that name",
        Access.KERNEL,
        models.CheckpointModel,
        status=201,
        action="checkpoint",
        takes=models.NewCheckpoint,
    )
    async def post(self, id: str) -> None:
        name = self.body(models.NewCheckpoint).name
        checkpoint = await self.kernel.checkpoint(name)
        self.details["name"] = name
        self.reply(checkpoint)


class OneCheckpoint(Handler):
    @operation("Delete a checkpoint", Access.KERNEL, status=204, action="delete checkpoint")
    async def delete(self, id: str, name: str) -> None:
        await self.kernel.delete_checkpoint(name)
        self.reply()


class Rollback(Handler):
    @operation("Put memory and files back as they were", Access.KERNEL, KernelModel, action="rollback")
    async def post(self, id: str, name: str) -> None:
        await self.kernel.roll_back(name)
        self.reply(await self.kernel.describe())


class KernelTokens(Handler):
    @operation(
        "Mint a short-lived token for this kernel alone",
        Access.OWNER,
        models.TokenModel,
        status=201,
        action="mint token",
        takes=models.NewToken,
        place=Place.ANYWHERE,
    )
    async def post(self, id: str) -> None:
        expires = self.body(models.NewToken).expires
        secret, token = await self.gateway.callers.mint(self.caller, id, expires)
        self.details["minted"] = token.id
        self.reply(models.TokenModel(token.id, secret, timestamp(token.expires)))


def _doors(kernel: KernelModel) -> dict[str, object]:
    """For the audit log."""
    services = {name: service.url for name, service in kernel.warmcell.services.items()}
    return {"allow": kernel.warmcell.allow, "services": services}
