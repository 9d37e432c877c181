"""Mends the I/O APIC in QEMU's saved device state, where a line can be left waiting for ever.

Having sent a device's interrupt, the I/O APIC marks that line ("remote IRR") and sends no other on it
until the guest says that the interrupt is over. Under KVM the guest says so to the host's kernel, which
tells QEMU only when the processor next runs. A snapshot that falls in between has the mark, while the
news is in no state that can be saved. Restored as it is, the guest never hears from that device again.

Clearing a mark is always safe. A device that still wants attention raises its line again as it is
loaded, and at worst the guest takes one interrupt that it has no work for.
"""

import re

_REMOTE_IRR = 1 << 14
_ENTRY_SIZE = 8

# A section of QEMU's migration stream. The stream has no index, so this is found by both of its ends.
_SECTION = re.compile(
    rb"""
    \x04 (?P<number> .{4}) \x06ioapic \0\0\0\0 \0\0\0\x03  # instance 0, in version 3 of its format
    .{14} (?P<table> .{192})                               # registers, then an entry for each of 24 lines
    \x7e (?P=number)
    """,
    re.DOTALL | re.VERBOSE,
)


def release_lines(devices: bytes) -> bytes:
    """The device state, with no line waiting for the end of an interrupt."""
    section = _SECTION.search(devices)
    if not section:
        return devices  # it is damaged, which QEMU will say
    mended = bytearray(devices)
    for start in range(*section.span("table"), _ENTRY_SIZE):
        entry = slice(start, start + _ENTRY_SIZE)
        mended[entry] = (int.from_bytes(devices[entry]) & ~_REMOTE_IRR).to_bytes(_ENTRY_SIZE)
    return bytes(mended)
