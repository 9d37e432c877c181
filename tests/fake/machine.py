"""The fake Backend and Machine, and the controls with which a test makes them slow or makes them fail."""

import asyncio
import collections
import contextlib
import itertools
import os
import pickle
import socket
import time
from pathlib import Path

from fake.agent import Agent
from warmcell._util import aio
from warmcell._util.sparse import MAX_EXTENT, PAGE
from warmcell.machine.base import Backend, Machine, MachineState, Usage

_PIDS = itertools.count(1)


class FakeBackend(Backend):
    """Its steps are restore, proceed, open_link and snapshot, and each of the agent's calls.

    A cell knows it as `fake`, so that a test can steer a gateway in another process.
    """

    name = "fake"
    dataset_format = "tree"

    def __init__(self):
        super().__init__(Path(), "1", "tcg", "socket")
        self.machines = set()
        self.steps = collections.Counter()  # how often each has begun
        self.on_step = lambda _name: None
        self.has_old_agent = False  # in new kernels. It does one thing at a time, and syncs no upload
        self.changed_bytes = 0  # what each machine says that it has of its own
        self._failures = collections.defaultdict(list)
        self._held = set()
        self._changes = aio.Notifier()

    def fail(self, step, *errors):
        """The next times that the step is taken, it raises these."""
        self._failures[step] += errors

    def hold(self, step):
        """The step takes as long as it is held."""
        self._held.add(step)

    def release(self, step):
        self._held.discard(step)
        self._changes.notify()

    def is_silent_on(self, step):
        """For a call that takes no time: held, it is never answered."""
        self.steps[step] += 1
        return step in self._held

    async def take(self, step):
        self.steps[step] += 1
        self.on_step(step)
        await self._changes.until(lambda: step not in self._held)
        if self._failures[step]:
            raise self._failures[step].pop(0)

    async def boot(self, hardware, initrd):
        raise NotImplementedError

    async def restore(self, hardware, state):
        await self.take("restore")
        memory = b"".join(data for _, data in state.pages)
        if not memory and hardware.sealed_memory:
            memory = os.pread(hardware.sealed_memory, os.fstat(hardware.sealed_memory).st_blocks * 512, 0)
        return FakeMachine(
            self, hardware, pickle.loads(memory) if memory else Agent(is_old=self.has_old_agent)
        )


class FakeMachine(Machine):
    vmm = "The fake"

    def __init__(self, backend, hardware, agent):
        super().__init__(None, hardware)
        self.backend, self.agent, self.pid = backend, agent, next(_PIDS)
        self.is_computing = False
        self.changes = aio.Notifier()
        self.writer = None
        self._task = self._reader = None
        with contextlib.ExitStack() as disks:
            self._disks = [disks.enter_context(open(path, "r+b", 0)) for path in hardware.disks]
            self._close_disks = disks.pop_all().close
        backend.machines.add(self)

    async def proceed(self):
        await self.backend.take("proceed")
        self._task = self._task or asyncio.create_task(self.agent.run(self))

    async def open_link(self, timeout=None):
        await self.backend.take("open_link")
        ours, theirs = socket.socketpair()
        self._hang_up()
        reader, self.writer = await asyncio.open_connection(sock=theirs)
        self._reader = asyncio.create_task(self._read(reader))
        return ours

    async def snapshot(self):
        await self.backend.take("snapshot")
        await self._stop()
        memory = pickle.dumps(self.agent)
        memory += bytes(-len(memory) % PAGE)
        return MachineState(
            b"fake", [(at, memory[at : at + MAX_EXTENT]) for at in range(0, len(memory), MAX_EXTENT)]
        )

    async def kill(self):
        self.backend.machines.discard(self)
        self._hang_up()
        await aio.uninterrupted(self._stop())
        self._close_disks()

    def changed_bytes(self):
        return self.backend.changed_bytes

    def usage(self):
        return Usage(cpu_seconds=time.monotonic() if self.is_computing else 0)

    def fill_disk(self, error="No space left on device"):
        """Pause as QEMU does at a write that the host's disk refuses; or with None, go on."""
        self.disk_error = error
        self.on_disk_error()
        self.changes.notify()

    def read_disk(self, number):
        disk = self._disks[number].fileno()
        return os.pread(disk, os.fstat(disk).st_size, 0)

    def write_disk(self, number, content):
        os.pwrite(self._disks[number].fileno(), content, 0)

    async def _read(self, reader):
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                self.agent.link.receive_data(data)
                self.changes.notify()

    async def _stop(self):
        if task := self._task:
            self._task = None
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()

    def _hang_up(self):
        if self.writer:
            self._reader.cancel()
            self.writer.transport.abort()
            self.writer = None
