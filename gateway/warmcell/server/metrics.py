"""What a gateway counts, for Prometheus."""

import collections
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from warmcell._util.units import MIB
from warmcell.kernel.lifecycle import PublicState
from warmcell.manager.backlog import Backlog
from warmcell.manager.host import HostKernels

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
STEPS = {
    "start": "From admitting a kernel until it can run a cell",
    "resume": "From admitting a suspended kernel until it runs",
    "suspend": "Writing a kernel to disk",
    "execute": "From sending a cell until it is done",
}


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.seconds = {
            step: Histogram(f"warmcell_{step}_seconds", meaning, buckets=_BUCKETS, registry=registry)
            for step, meaning in STEPS.items()
        }
        self.kernels = Gauge("warmcell_kernels", "Kernels", ["state"], registry=registry)
        self.spares = Gauge("warmcell_pool_spares", "Spares that are ready", registry=registry)
        self.stored = Gauge("warmcell_stored_bytes", "Kernels, saved states and datasets", registry=registry)
        self.warm_spares = Gauge(
            "warmcell_pool_warm_spares", "Those that have warmed up too", registry=registry
        )
        self.replay = Gauge("warmcell_replay_bytes", "Output that is kept for reconnects", registry=registry)
        self.load = Gauge(
            "warmcell_worker_load",
            "The larger share in use, of `max_running` and `max_memory_mib`",
            registry=registry,
        )
        self.pool_hits = Counter("warmcell_pool_hits", "Kernels that were spares", registry=registry)
        self.pool_misses = Counter("warmcell_pool_misses", "Kernels that were not", registry=registry)
        self.refusals = Counter(
            "warmcell_refusals", "Requests refused, by limit or check", ["reason"], registry=registry
        )

    def scrape(self, host: HostKernels, backlog: Backlog) -> bytes:
        """Read the gauges, and give everything in Prometheus's text format."""
        counts = collections.Counter(managed.kernel.state.public for managed in host.kernels.values())
        for state in get_args(PublicState):
            self.kernels.labels(state).set(counts[state])
        self.load.set(host.admission.occupancy.load)
        self.spares.set(len(host.pool))
        self.warm_spares.set(host.pool.warm)
        shared = sum(held.stored_mib for held in host.admission.shared_on_disk()) * MIB
        self.stored.set(sum(managed.stored_bytes for managed in host.kernels.values()) + shared)
        self.replay.set(backlog.replay_bytes)
        return generate_latest(self.registry)
