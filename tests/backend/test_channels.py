"""Each of Jupyter's channels, through the Link."""

import dataclasses
import hashlib
import itertools
import json
import os

from helpers import Peer, printed, reply, run, value
from warmcell.kernel import dispatch
from warmcell.protocol.message import Message
from warmcell_guest.shared.wire import MIB, Lane

ECHO = """
import comm, hashlib
def on_open(channel, message):
    channel.send({"sha": hashlib.sha256(message["buffers"][0]).hexdigest()}, buffers=message["buffers"])
comm.get_comm_manager().register_target("echo", on_open)
"""


async def test_shell_and_iopub(kernel):
    peer = Peer(kernel)
    messages = await peer.answers(await peer.execute("print('héllo'); 6 * 7"))
    published = (message.type for message in messages if message.lane is Lane.IOPUB)
    kinds = [kind for kind, _ in itertools.groupby(published)]  # a print may come in parts
    assert kinds == ["status", "execute_input", "stream", "execute_result", "status"]
    assert (printed(messages), reply(messages)["status"]) == ("héllo\n", "ok")


async def test_stdin_goes_to_the_client_that_asked(kernel):
    asker, bystander = Peer(kernel), Peer(kernel)
    request = await asker.execute("print(input('name? ').upper())", allow_stdin=True)
    assert (await asker.next("input_request")).read(dict)["prompt"] == "name? "
    await asker.send("input_reply", {"value": "ada"}, Lane.STDIN)
    assert printed(await asker.answers(request)) == "ADA\n"
    bystander.client.close()
    overheard = [message async for message in drain(bystander)]
    assert {message.lane for message in overheard} == {Lane.IOPUB}


async def drain(peer):
    while message := await peer.receive():
        yield message


async def test_control_answers_during_a_cell(kernel):
    peer = Peer(kernel)
    await peer.execute("import time; print('asleep', flush=True); time.sleep(1000)")
    await peer.next("stream")
    answer = reply(await peer.answers(await peer.send("list_subshell_request", lane=Lane.CONTROL)))
    assert answer["subshell_id"] == []
    assert kernel.execution_state == "busy"  # though the control request has just published an idle


async def test_a_large_message_each_way(kernel):
    data, peer = os.urandom(32 * MIB), Peer(kernel)
    await run(kernel, ECHO)
    await peer.send("comm_open", {"comm_id": "c", "target_name": "echo", "data": {}}, buffers=[data, b""])
    echo = await peer.next("comm_msg")
    assert echo.read(dict)["data"]["sha"] == hashlib.sha256(data).hexdigest()
    assert echo.buffers == [data, b""]


async def test_interrupt_stops_the_cell_and_keeps_the_state(kernel):
    peer = Peer(kernel)
    request = await peer.execute("kept = 1\nprint('go', flush=True)\nwhile True: pass")
    await peer.next("stream")
    await kernel.signal()
    assert reply(await peer.answers(request))["ename"] == "KeyboardInterrupt"
    assert await value(kernel, "kept") == 1


async def test_an_interrupt_that_does_not_wake_a_sleeping_cell_still_stops_it(kernel):
    """Another thread takes the signal, which leaves things as when it comes just before the sleep."""
    peer = Peer(kernel)
    request = await peer.execute(
        "import signal, threading, time\n"
        "threading.Timer(3, print).start()\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])\n"
        "time.sleep(1000)"
    )
    await peer.next("stream")
    await kernel.signal()
    assert reply(await peer.answers(request))["ename"] == "KeyboardInterrupt"


async def test_output_that_bypasses_python_arrives_with_its_own_cell(kernel):
    await run(kernel, "import os")
    for number in range(10):
        execution = await run(
            kernel, f"os.write(1, b'out {number} \\xc3'); os.write(1, b'\\xa9'); os.write(2, b'err')"
        )
        assert (execution.stdout, execution.stderr) == (f"out {number} é", "err")


async def test_a_subshell_answers_during_a_cell(kernel):
    peer = Peer(kernel)
    subshell = reply(await peer.answers(await peer.send("create_subshell_request", lane=Lane.CONTROL)))
    await peer.execute("import time; x = 42; print('asleep', flush=True); time.sleep(1000)")
    await peer.next("stream")
    request = Message.new(Lane.SHELL, "execute_request", {"code": "print(x)"}, session="test")
    request = dataclasses.replace(
        request,
        header=json.dumps(json.loads(request.header) | {"subshell_id": subshell["subshell_id"]}).encode(),
    )
    await dispatch.send(kernel, peer.client, request)
    assert reply(await peer.answers(request))["status"] == "ok"
