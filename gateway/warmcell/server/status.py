"""Routes about the gateway itself."""

import collections
from typing import Any

import prometheus_client

from warmcell.kernel.lifecycle import State
from warmcell.server.base import Handler
from warmcell.server.operations import Access, operation


class Health(Handler):
    @operation("Say that the gateway is alive", Access.ANYONE, dict[str, str])
    def get(self) -> None:
        self.reply({"status": "ok"})


class Metrics(Handler):
    @operation("Metrics for Prometheus", Access.ADMIN, "text/plain")
    def get(self) -> None:
        fleet, members = self.gateway.fleet, self.gateway.fleet.members.values()
        counts = collections.Counter(member.kernel.state for member in members)
        for state in State:
            fleet.metrics.kernels.labels(state.value).set(counts[state])
        fleet.metrics.spares.set(len(fleet.pool))
        fleet.metrics.warm_spares.set(fleet.pool.warm)
        fleet.metrics.stored.set(sum(member.stored_bytes for member in members))
        fleet.metrics.replay.set(self.gateway.backlog.replay_bytes)
        self.set_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.finish(prometheus_client.generate_latest(fleet.metrics.registry))


class Schema(Handler):
    @operation("This API, in OpenAPI", Access.ANYONE, dict[str, Any])
    def get(self) -> None:
        self.reply(self.settings["openapi"])
