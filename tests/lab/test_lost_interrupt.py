"""A snapshot that KVM really has left without the end of an interrupt. See `warmcell.machine.qemu.ioapic`."""

import asyncio
import random
import re

import pytest

from helpers import run, value
from warmcell.machine.qemu.backend import QemuMachine

MOST_STOPS = 1500  # about one in sixty falls in the gap

KEEP_READING = """
import mmap, os, threading, time
reads = 0
with open("block", "wb") as file: file.write(bytes(4096)); file.flush(); os.fsync(file)
def read():
    global reads
    block, buffer = os.open("block", os.O_RDONLY | os.O_DIRECT), mmap.mmap(-1, 4096)
    while os.preadv(block, [buffer], 0): reads += 1
for _ in range(2): threading.Thread(target=read, daemon=True).start()
"""
READS_GO_ON = """
before = reads
while reads < before + 10: time.sleep(0.05)
True
"""


async def has_lost_an_interrupts_end(machine):
    """Whether a line of a stopped machine waits for an interrupt that the processor no longer holds."""

    async def info(subject):
        return await machine._monitor.execute("human-monitor-command", {"command-line": f"info {subject}"})

    controller = await info("pic")
    for pin in re.findall(r"\d+", re.search(r"Remote IRR(.*)", controller)[1]):
        vector = re.search(rf"pin {pin} .*vec=(\d+)", controller)[1]
        if f" {vector}(level)" not in await info("lapic"):
            return True
    return False


async def test_a_disk_is_heard_after_a_snapshot_that_lost_an_interrupts_end(template, start, monkeypatch):
    if template.backend.name != "qemu":
        pytest.skip("only QEMU keeps an interrupt controller outside the host's kernel")
    snapshot, caught = QemuMachine.snapshot, []

    async def snapshot_in_the_gap(machine):
        for stops in range(1, MOST_STOPS):
            await machine.command("stop")
            if await has_lost_an_interrupts_end(machine):
                caught.append(stops)
                break
            await machine.proceed()
            await asyncio.sleep(random.uniform(0, 0.01))  # to vary where the next stop falls
        return await snapshot(machine)

    monkeypatch.setattr(QemuMachine, "snapshot", snapshot_in_the_gap)
    kernel = await start()
    await run(kernel, KEEP_READING)
    await kernel.suspend()
    if not caught:
        pytest.skip(f"this KVM lost nothing in {MOST_STOPS} stops")
    print(f"caught at stop {caught[0]}")
    assert await value(kernel, READS_GO_ON)
