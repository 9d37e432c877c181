"""/api/kernels: Jupyter's routes, and ours for a kernel's lifecycle."""

import asyncio

from warmcell import models
from warmcell.manager import checkpoints, view
from warmcell.manager.managed import ManagedKernel
from warmcell.models import KernelModel
from warmcell.protocol.message import timestamp
from warmcell.server.base import Handler
from warmcell.server.operations import Access, operation


class _Creator(Handler):
    def reply_with_new(self, managed: ManagedKernel) -> None:
        self.set_header("Location", f"{self.gateway.settings.base_path}/api/kernels/{managed.record.id}")
        self.reply(self.gateway.model(managed))


class Kernels(_Creator):
    @operation("List kernels", Access.KERNEL, list[KernelModel])
    def get(self) -> None:
        self.reply([self.gateway.model(managed) for managed in self.gateway.kernels(self.caller)])

    @operation(
        "Create a kernel", Access.OWNER, KernelModel, status=201, action="create", takes=models.NewKernel
    )
    async def post(self) -> None:
        wanted = self.body(models.NewKernel)
        self.managed = await self.unless_hung_up(self.gateway.create_kernel(self.caller, wanted))
        self.reply_with_new(self.managed)


class OneKernel(Handler):
    @operation("Describe a kernel, without waking it", Access.KERNEL, KernelModel)
    def get(self, id: str) -> None:
        self.reply(self.gateway.model(self.managed))

    @operation("Stop a kernel, and remove its files", Access.OWNER, status=204, action="stop")
    async def delete(self, id: str) -> None:
        await self.gateway.manager.delete(self.managed)
        self.reply()


class Interrupt(Handler):
    @operation("Interrupt the running cell", Access.KERNEL, status=204, action="interrupt")
    async def post(self, id: str) -> None:
        await self.managed.kernel.signal()
        self.reply()


class Restart(Handler):
    @operation("Clear a kernel's memory, and keep its files", Access.KERNEL, KernelModel, action="restart")
    async def post(self, id: str) -> None:
        await self.managed.kernel.restart()
        self.reply(self.gateway.model(self.managed))


class Suspend(Handler):
    @operation("Write a kernel to disk, and end its VM", Access.KERNEL, KernelModel, action="suspend")
    async def post(self, id: str) -> None:
        await self.managed.kernel.suspend()
        self.reply(self.gateway.model(self.managed))


class Resume(Handler):
    @operation("Wake a kernel ahead of its next request", Access.KERNEL, KernelModel, action="resume")
    async def post(self, id: str) -> None:
        await self.managed.kernel.resume()
        self.reply(self.gateway.model(self.managed))


class Fork(_Creator):
    @operation(
        "Copy a kernel's memory and files into a new one",
        Access.OWNER,
        KernelModel,
        status=201,
        action="fork",
        takes=models.NewFork,
    )
    async def post(self, id: str) -> None:
        child = await self.unless_hung_up(self.gateway.manager.fork(self.managed, self.body(models.NewFork)))
        self.details["child"] = child.record.id
        self.reply_with_new(child)


class Checkpoints(Handler):
    @operation("List a kernel's checkpoints", Access.KERNEL, list[models.CheckpointModel])
    def get(self, id: str) -> None:
        self.reply([view.checkpoint_model(*item) for item in self.managed.record.checkpoints.items()])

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
        checkpoint = await checkpoints.create(self.managed, name)
        self.details["name"] = name
        self.reply(view.checkpoint_model(name, checkpoint))


class OneCheckpoint(Handler):
    @operation("Delete a checkpoint", Access.KERNEL, status=204, action="delete checkpoint")
    async def delete(self, id: str, name: str) -> None:
        await checkpoints.delete(self.managed, name)
        self.reply()


class Rollback(Handler):
    @operation("Put memory and files back as they were", Access.KERNEL, KernelModel, action="rollback")
    async def post(self, id: str, name: str) -> None:
        await checkpoints.roll_back(self.managed, name)
        self.reply(self.gateway.model(self.managed))


class KernelTokens(Handler):
    @operation(
        "Mint a short-lived token for this kernel alone",
        Access.OWNER,
        models.TokenModel,
        status=201,
        action="mint token",
        takes=models.NewToken,
    )
    async def post(self, id: str) -> None:
        expires = self.body(models.NewToken).expires
        secret, token = await asyncio.to_thread(self.gateway.tokens.mint, self.caller, id, expires)
        self.details["minted"] = token.id
        self.reply(models.TokenModel(token.id, secret, timestamp(token.expires)))
