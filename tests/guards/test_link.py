"""A hostile guest ends its own kernel, with a reason, and no other.

Code in a cell cannot reach the Link. So for frames, the test plays a guest that has been taken over.
"""

import asyncio
import socket
import struct

import pytest

from helpers import Peer, printed, reply, run, until, value
from warmcell.errors import LinkError
from warmcell.kernel import clients
from warmcell.kernel.execute import execute
from warmcell.kernel.lifecycle import State
from warmcell.machine import link as link_module
from warmcell.machine.link import Link
from warmcell_guest import wire
from warmcell_guest.wire import CHUNK, HEADER, MIB, Kind, Lane, frame

HELLO = frame(Kind.HELLO, payload=wire.MAGIC + struct.pack("!I", wire.VERSION))
SMALL = frame(Kind.LAST, Lane.IOPUB, wire.pack([b"x"]))
HOSTILE = {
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
    theirs.sendall(HELLO)
    _, writer = await asyncio.open_connection(sock=theirs)
    await (link := Link()).dial(ours)
    monkeypatch.setattr(link_module, "PATIENCE", 1)
    yield link, writer.write
    writer.transport.abort()
    link.close()


@pytest.mark.parametrize("reason", HOSTILE)
async def test_a_hostile_frame_breaks_the_link_with_its_reason(played, reason):
    link, send = played
    send(HOSTILE[reason])
    assert reason in await until(lambda: link.fault)


async def test_a_guest_that_does_not_answer(played):
    with pytest.raises(LinkError, match="did not answer flush in 1 s"):
        await played[0].call("flush")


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


async def test_a_broken_link_or_message_ends_that_kernel_and_no_other(start):
    by_frame, by_message, neighbour = [await start() for _ in range(3)]
    by_frame.life.link.data_received(HOSTILE["unknown kind"])
    forged = "get_ipython().kernel.iopub_socket.send_multipart([b'junk']); import time; time.sleep(99)"
    assert "broke the protocol" in (await execute(by_message, forged)).error.value
    await until(lambda: by_frame.state is State.DEAD)
    assert ("unknown kind" in by_frame.cause_of_death, by_frame.life.machine) == (True, None)
    assert await value(neighbour, "1") == 1


async def test_a_message_of_64_mib_passes_and_one_over_the_limit_is_an_error(kernel):
    peer = Peer(kernel)
    for mib in (64, 129):
        await peer.execute(f"import comm; comm.create_comm(target_name='t', buffers=[bytes({mib} << 20)])")
    assert (await peer.next("comm_open")).buffers == [bytes(64 * MIB)]
    assert "the limit is 128 MiB" in (await peer.next("error")).read(dict)["evalue"]
    refused = await peer.send("comm_msg", {"comm_id": "c", "data": {}}, buffers=[bytes(129 * MIB)])
    assert any(b"may hold 128 MiB" in message.content for message in await peer.answers(refused))
    peer.client.close()
    assert await value(kernel, "1") == 1


async def stalled(kernel):
    """Wait until the guest has stopped working."""
    before, used = -1, 0
    while used - before > 0.01:
        await asyncio.sleep(0.5)
        before, used = used, await kernel.life.link.ask("cpu_seconds", float)


async def test_a_client_that_does_not_read_stops_the_cell_and_then_loses_nothing(kernel):
    peer, line = Peer(kernel), "x" * 9999
    request = await peer.execute(f"n = 0\nwhile True: print({line!r}, n); n += 1")
    await until(lambda: peer.client._is_full())
    await stalled(kernel)
    await kernel.signal()
    answers = await peer.answers(request)
    assert reply(answers)["ename"] == "KeyboardInterrupt"
    *lines, _ = printed(answers).split("\n")
    assert lines == [f"{line} {n}" for n in range(len(lines))]
    assert 4 * MIB < len(lines) * len(line) < 32 * MIB
    peer.client.close()
    assert await value(kernel, "n") - len(lines) in (-1, 0)


async def test_a_client_that_never_reads_is_dropped_and_the_others_go_on(kernel, monkeypatch):
    monkeypatch.setattr(clients, "PATIENCE", 1)
    deaf = Peer(kernel)
    await run(kernel, "for _ in range(12): print('x' * 2**20, flush=True)")
    assert "was holding up the kernel" in deaf.client.closed
