"""The host's end of the Link, against a guest that has been taken over."""

import asyncio
import socket
import struct

import pytest

from helpers import until
from warmcell.errors import LinkError, Unsupported
from warmcell.link import link as link_module
from warmcell.link.link import Link
from warmcell_guest.shared import calls, streams, wire
from warmcell_guest.shared.streams import Op
from warmcell_guest.shared.wire import CHUNK, HEADER, Kind, Lane, frame

HELLO = frame(Kind.HELLO, payload=wire.MAGIC + struct.pack("!I", wire.VERSION))
CAPABILITIES = frame(Kind.CAPABILITIES, payload=b"streams from-the-future")
SMALL = frame(Kind.LAST, Lane.IOPUB, wire.pack([b"x"]))


def on_stream(op, number, body=b""):
    return frame(Kind.STREAM, payload=streams.payload(op, number, body))


HOSTILE = {
    "unasked-for CAPABILITIES": CAPABILITIES,
    "stream 1 is not the peer's to open": on_stream(Op.OPEN, 1),
    "stream 2, which is not open": on_stream(Op.DATA, 2, b"x"),
    "more than 64 streams": b"".join(on_stream(Op.OPEN, 2 * n) for n in range(1, 66)),
    "stream 2 without credit": on_stream(Op.OPEN, 2) + on_stream(Op.DATA, 2, bytes(streams.MAX_DATA)) * 5,
    "after the end of stream 2": on_stream(Op.OPEN, 2) + on_stream(Op.END, 2) + on_stream(Op.DATA, 2, b"x"),
    "claims 4294967295 bytes": HEADER.pack(Kind.LAST, Lane.IOPUB, 2**32 - 1),
    "unknown kind": b"GET / HTTP/1.1\r\n",
    "do not add up": frame(Kind.LAST, Lane.IOPUB, wire.pack([b"x"]) + b"y"),
    "unasked-for HELLO": HELLO,
    "unasked-for PAUSE": frame(Kind.PAUSE),
    "unasked-for credit": frame(Kind.CREDIT, Lane.SHELL, struct.pack("!I", 10**6)),
    "unasked-for answer": frame(Kind.LAST, Lane.AGENT, wire.pack([b'{"id": 99}'])),
    "answer is malformed": frame(Kind.LAST, Lane.AGENT, wire.pack([b"\x80\x04pickle"])),
    "without credit": SMALL * 100,
    "over the limit of 16 MiB": frame(Kind.MORE, Lane.CONTROL, bytes(CHUNK)) * 300,
    "stalled: it left a message unfinished": SMALL[:-1],
    "stalled": frame(Kind.MORE, Lane.IOPUB, bytes(CHUNK)),
}


@pytest.fixture
async def played(monkeypatch):
    """A Link, and a function that sends it bytes as its guest."""
    ours, theirs = socket.socketpair()
    theirs.sendall(HELLO + CAPABILITIES)
    _, writer = await asyncio.open_connection(sock=theirs)
    await (link := Link()).dial(ours)
    monkeypatch.setattr(link_module, "TIMEOUT", 0.3)
    yield link, writer.write
    writer.transport.abort()
    link.close()


@pytest.mark.parametrize("reason", HOSTILE)
async def test_a_hostile_frame_breaks_the_link_with_its_reason(played, reason):
    link, send = played
    send(HOSTILE[reason])
    assert reason in await until(lambda: link.fault)


async def test_a_call_that_the_agent_lacks_is_not_sent_and_names_the_fix(played):
    link, _ = played
    before = link.traffic
    with pytest.raises(Unsupported, match="no processes; restart this kernel to use it"):
        await link.call(calls.ListProcesses())
    assert (link.fault, link.traffic) == (None, before)


async def test_a_guest_that_does_not_answer(played):
    with pytest.raises(LinkError, match=r"did not answer flush in 0\.3 s"):
        await played[0].call(calls.Flush())


async def test_a_guest_that_sends_for_ever_and_reads_nothing_cannot_fill_our_memory(played):
    link, send = played

    async def take():
        while True:
            await link.receive(Lane.IOPUB)

    link.pause_writing()  # as its socket will, once it is full
    taker = asyncio.create_task(take())
    while not link.fault:
        send(SMALL * 16)
        await asyncio.sleep(0)
        assert len(link._endpoint._urgent) < 1000
    with pytest.raises(LinkError, match="without credit"):
        await taker
