"""Routes about the gateway itself."""

from typing import Any

import msgspec

from warmcell.errors import Unavailable
from warmcell.protocol.callers import CallerModel, UsageModel
from warmcell.protocol.workers import WorkerModel
from warmcell.server.base import Handler
from warmcell.server.operations import Access, operation


class ServerVersion(msgspec.Struct):
    version: str


class Version(Handler):
    @operation("Give warmcell's version, where Jupyter Server gives its own", Access.ANYONE, ServerVersion)
    def get(self) -> None:
        self.reply(ServerVersion(self.settings["openapi"]["info"]["version"]))


class Health(Handler):
    @operation("Say that the gateway is alive", Access.ANYONE, dict[str, str])
    def get(self) -> None:
        self.reply({"status": "ok"})


class Readiness(Handler):
    @operation("Say whether the gateway should be sent requests", Access.ANYONE, dict[str, str])
    def get(self) -> None:
        if self.gateway.worker and not self.gateway.worker.is_ready:
            raise Unavailable(
                "this worker is stopping, or has lost touch with the cluster's database", "ready"
            )
        self.reply({"status": "ok"})


class Caller(Handler):
    @operation("Say whose the token is, and which sizes it may ask for", Access.KERNEL, CallerModel)
    def get(self) -> None:
        self.reply(self.gateway.describe(self.caller))


class Usage(Handler):
    @operation("Give each owner's use, beside the limits", Access.ADMIN, UsageModel)
    async def get(self) -> None:
        self.reply(await self.gateway.usage())


class Workers(Handler):
    @operation("List a cluster's workers. One host has none", Access.ADMIN, list[WorkerModel])
    async def get(self) -> None:
        self.reply(await self.gateway.worker.colleagues() if self.gateway.worker else [])


class Metrics(Handler):
    @operation("Metrics for Prometheus", Access.ADMIN, "text/plain")
    def get(self) -> None:
        self.set_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.finish(self.gateway.scrape())


class Schema(Handler):
    @operation("This API, in OpenAPI", Access.ANYONE, dict[str, Any])
    def get(self) -> None:
        self.reply(self.settings["openapi"])
