"""A kernel as its owner sees it. Looking does not wake it."""

import dataclasses
import math
import time

import msgspec

from warmcell import models
from warmcell.bundle.records import Checkpoint
from warmcell.kernel.lifecycle import State
from warmcell.machine.base import Usage
from warmcell.manager.managed import ManagedKernel
from warmcell.protocol import kernelspec
from warmcell.protocol.message import timestamp


def kernel_model(managed: ManagedKernel, connections: int = 0) -> models.KernelModel:
    kernel, record, process = managed.kernel, managed.record, managed.kernel.process
    vmm = process.machine.usage() if process.machine else Usage()
    will_suspend = kernel.state is State.RUNNING and kernel.idle_suspend and not process.activity.working
    details = models.Details(
        state=kernel.state.value,
        **kernel.template.backend.describe(),
        image=record.image,
        owner=record.owner,
        suspended_bytes=process.suspended_bytes,
        created_at=timestamp(record.created),
        suspends_at=timestamp(time.time() - process.activity.quiet_for + kernel.idle_suspend)
        if will_suspend
        else None,
        expires_at=timestamp(managed.expiry) if managed.expiry < math.inf else None,
        memory_lost=kernel.memory_lost,
        size=dataclasses.asdict(kernel.template.size),
        policy=msgspec.structs.asdict(record.policy),
        usage=models.Usage(
            round(record.cpu_seconds + vmm.cpu_seconds, 2), vmm.memory_bytes, managed.stored_bytes
        ),
        latency=managed.latency,
        waiting_for=process.waiting_for,
    )
    name, last_activity = kernelspec.name_for(record.image), timestamp(process.activity.last_seen)
    return models.KernelModel(record.id, name, last_activity, kernel.execution_state, connections, details)


def checkpoint_model(name: str, checkpoint: Checkpoint) -> models.CheckpointModel:
    return models.CheckpointModel(name, timestamp(checkpoint.created), checkpoint.stored_bytes)
