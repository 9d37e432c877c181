"""Kernels, and what is stored of them, as their owners see them. Looking wakes none."""

import dataclasses
import math
import time

import msgspec

from warmcell import models
from warmcell.bundle.records import Checkpoint
from warmcell.catalog.catalog import Catalog
from warmcell.catalog.entries import Entry
from warmcell.kernel.lifecycle import State
from warmcell.manager.managed import ManagedKernel
from warmcell.protocol import kernelspec
from warmcell.protocol.catalog import DatasetModel, StateModel
from warmcell.protocol.message import timestamp


def kernel_model(managed: ManagedKernel) -> models.KernelModel:
    kernel, record, vmm = managed.kernel, managed.record, managed.kernel.vmm_usage()
    idle_suspend, doors = record.policy.idle_suspend, managed.keeper.doors
    will_suspend = kernel.state is State.RUNNING and idle_suspend and not kernel.is_working
    details = models.Details(
        state=kernel.state.public,
        **kernel.template.backend.describe(),
        image=record.image,
        owner=record.owner,
        suspended_bytes=kernel.suspended_bytes,
        created_at=timestamp(record.created),
        suspends_at=timestamp(time.time() - kernel.quiet_for + idle_suspend) if will_suspend else None,
        expires_at=timestamp(managed.expiry) if managed.expiry < math.inf else None,
        memory_lost=kernel.memory_lost,
        size=dataclasses.asdict(kernel.template.size),
        policy=msgspec.structs.asdict(record.policy),
        usage=models.Usage(
            round(record.cpu_seconds + vmm.cpu_seconds, 2), vmm.memory_bytes, managed.stored_bytes
        ),
        latency=managed.latency,
        waiting_for=kernel.waiting_for,
        alias=record.alias,
        labels=dict(record.labels),
        parent=record.parent,
        allow=list(map(str, doors.allow)),
        services={name: models.ServiceModel.of(service) for name, service in doors.services.items()},
        datasets=list(record.datasets),
        start_from=record.start_from,
        files_from=timestamp(record.files_from) if record.files_from and kernel.memory_lost else None,
    )
    name = kernelspec.default_name({"image": record.image, "start_from": record.start_from or ""})
    last_activity = timestamp(kernel.last_seen)
    connections = len(managed.connections.connected)
    return models.KernelModel(record.id, name, last_activity, kernel.execution_state, connections, details)


def checkpoint_model(name: str, checkpoint: Checkpoint) -> models.CheckpointModel:
    return models.CheckpointModel(name, timestamp(checkpoint.created), checkpoint.stored_bytes)


def state_model(entry: Entry, catalog: Catalog) -> StateModel:
    state = entry.state
    assert state is not None
    return StateModel(
        *_of_any_entry(entry, catalog),
        image=state.image,
        backend=state.backend,
        size=state.size,
        datasets=list(state.datasets),
        shares_memory=state.shares_memory,
        warnings=state.warnings,
        kernel=state.kernel,
    )


def dataset_model(entry: Entry, catalog: Catalog) -> DatasetModel:
    assert entry.dataset is not None
    return DatasetModel(*_of_any_entry(entry, catalog), entry.dataset.files, entry.dataset.size_bytes)


def _of_any_entry(entry: Entry, catalog: Catalog) -> tuple[str, str, str, int, bool]:
    return entry.name, entry.owner, timestamp(entry.created), entry.stored_bytes, catalog.is_shared(entry)
