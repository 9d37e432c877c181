"""A snapshot that has lost the end of an interrupt still resumes. See `warmcell.machine.qemu.ioapic`."""

import dataclasses
import struct

import pytest

from helpers import run, value
from warmcell.machine.qemu.backend import QemuMachine

LEVEL_TRIGGERED, REMOTE_IRR = 1 << 15, 1 << 14
TABLE = struct.Struct(">24Q")


def with_every_line_waiting(devices):
    """The state that KVM leaves by chance for one device, for all of them."""
    start = devices.index(b"\x06ioapic") + 29
    entries = TABLE.unpack_from(devices, start)
    marked = [entry | REMOTE_IRR if entry & LEVEL_TRIGGERED else entry for entry in entries]
    assert sum(bool(entry & REMOTE_IRR) for entry in marked) >= 4  # three disks and the serial port
    return devices[:start] + TABLE.pack(*marked) + devices[start + TABLE.size :]


async def test_devices_are_heard_after_a_snapshot_with_their_lines_waiting(template, start, monkeypatch):
    if template.backend.name != "qemu":
        pytest.skip("only QEMU keeps an interrupt controller outside the host's kernel")
    snapshot = QemuMachine.snapshot

    async def unlucky_snapshot(machine):
        state = await snapshot(machine)
        return dataclasses.replace(state, devices=with_every_line_waiting(state.devices))

    monkeypatch.setattr(QemuMachine, "snapshot", unlucky_snapshot)
    kernel = await start()
    await run(kernel, "import os; file = open('x', 'wb', buffering=0)")
    await kernel.suspend()
    assert await value(kernel, "file.write(b'abc'), os.fsync(file)") == (3, None)
