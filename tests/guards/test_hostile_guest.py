"""A hostile guest ends its own kernel, with a reason, and no other."""

import asyncio

from helpers import Peer, printed, reply, until, value
from warmcell.kernel.execute import execute
from warmcell.kernel.lifecycle import State
from warmcell_guest.shared.wire import MIB


async def test_a_broken_link_or_message_ends_that_kernel_and_no_other(start):
    by_frame, by_message, neighbour = [await start() for _ in range(3)]
    by_frame.process.link.data_received(b"GET / HTTP/1.1\r\n")
    forged = "get_ipython().kernel.iopub_socket.send_multipart([b'junk']); import time; time.sleep(99)"
    assert "broke the protocol" in (await execute(by_message, forged)).error.value
    await until(lambda: by_frame.state is State.DEAD)
    assert ("unknown kind" in by_frame.cause_of_death, by_frame.process.machine) == (True, None)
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
        before, used = used, await kernel.cpu_seconds()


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
