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
        manager, kernels = self.gateway.manager, self.gateway.manager.kernels.values()
        counts = collections.Counter(managed.kernel.state for managed in kernels)
        for state in State:
            manager.metrics.kernels.labels(state.value).set(counts[state])
        manager.metrics.spares.set(len(manager.pool))
        manager.metrics.warm_spares.set(manager.pool.warm)
        manager.metrics.stored.set(sum(managed.stored_bytes for managed in kernels))
        manager.metrics.replay.set(self.gateway.backlog.replay_bytes)
        self.set_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.finish(prometheus_client.generate_latest(manager.metrics.registry))


class Schema(Handler):
    @operation("This API, in OpenAPI", Access.ANYONE, dict[str, Any])
    def get(self) -> None:
        self.reply(self.settings["openapi"])
