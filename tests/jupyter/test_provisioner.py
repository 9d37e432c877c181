"""The provisioner, as jupyter_client drives it."""

import asyncio
import os
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import zmq
from jupyter_client.ioloop import AsyncIOLoopKernelManager
from jupyter_client.manager import KernelManager

from helpers import DEADLINE, is_alive, kernel_behind, next_output, output_of, scratch_folders, vmms, wait_for
from warmcell.errors import HostError, InvalidInput, NotFound
from warmcell.jupyter import bridge
from warmcell.kernel.lifecycle import State


def test_the_hosts_environment_stays_out(launch, monkeypatch):
    monkeypatch.setenv("CANARY", "host-secret")
    _, client = launch()
    seen = output_of(client, "import os; print(dict(os.environ), open('/proc/cmdline').read())")
    assert "/home/user" in seen
    assert "host-secret" not in seen


def test_stdin_and_comms_with_buffers(launch):
    _, client = launch()
    asked = output_of(client, "print(input('?'))", allow_stdin=True, stdin_hook=lambda _: client.input("ada"))
    assert asked == "ada\n"
    client.execute("import ipywidgets; picture = ipywidgets.Image(value=bytes(range(256)))")
    while not (opened := next_output(client, "comm_open"))["buffers"]:
        pass
    assert bytes(opened["buffers"][0]) == bytes(range(256))
    data = {"method": "update", "state": {}, "buffer_paths": [["value"]]}
    content = {"comm_id": opened["content"]["comm_id"], "data": data}
    client.session.send(client.shell_channel.socket, "comm_msg", content, buffers=[b"\0\xff"])
    assert output_of(client, "print(bytes(picture.value))") == "b'\\x00\\xff'\n"


def test_interrupt(launch):
    manager, client = launch()
    client.execute("import time; print(flush=True); time.sleep(1000)")
    next_output(client, "stream")
    manager.interrupt_kernel()
    assert client.get_shell_msg(DEADLINE)["content"]["ename"] == "KeyboardInterrupt"


@pytest.mark.parametrize("now", [False, True])
def test_old_and_new_clients_work_after_a_restart(launch, now):
    manager, old = launch()
    output_of(old, "x = 1; open('kept', 'w').close()")
    manager.restart_kernel(now=now)
    assert next_output(old, "status") is not None
    for client in (old, launch.connect(manager)):
        assert output_of(client, "import os; print('x' in dir(), os.path.exists('kept'))") == "False True\n"


def test_several_clients_share_output_and_get_their_own_replies(launch):
    manager, first = launch()
    second = launch.connect(manager)
    requests = [first.execute("print('one')"), second.execute("print('two')")]
    for client, request in zip((first, second), requests, strict=True):
        assert client.get_shell_msg(DEADLINE)["parent_header"]["msg_id"] == request
        text = ""
        while text.count("\n") < len(requests):  # ipykernel's timer may flush half of a print
            text += next_output(client, "stream")["content"]["text"]
        assert sorted(text.splitlines()) == ["one", "two"]


def test_clients_stay_connected_while_it_sleeps(launch):
    manager, client = launch({"idle_suspend": 0.5})
    kernel = kernel_behind(manager)
    output_of(client, "x = 1")
    wait_for(lambda: kernel.state is State.SUSPENDED)
    launch.connect(manager)
    with zmq.Context() as context, context.socket(zmq.REQ) as heart:
        heart.connect(manager._make_url("hb"))
        heart.send(b"ping")
        assert heart.recv() == b"ping"
    assert (manager.is_alive(), client.is_alive(), kernel.state) == (True, True, State.SUSPENDED)
    assert output_of(client, "print(x)") == "1\n"

    wait_for(lambda: kernel.state is State.SUSPENDED)
    woken = []
    kernel.process.resume = lambda: woken.append(True)
    manager.shutdown_kernel()
    assert (woken, kernel.folder.exists()) == ([], False)


def test_a_wrong_or_replayed_signature_runs_nothing(launch):
    _, client = launch()
    output_of(client, "runs = 0")
    parts = client.session.serialize(
        client.session.msg("execute_request", {"code": "runs += 1", "silent": False})
    )
    for sent in (parts, parts, [parts[0], b"0" * 64, *parts[2:]], [b"junk"]):
        client.shell_channel.socket.send_multipart(sent)
    assert output_of(client, "print(runs)") == "1\n"


def test_sockets_are_private_unless_an_address_is_asked_for(launch):
    manager, _ = launch()
    assert manager.transport == "ipc"
    assert stat.S_IMODE(Path(manager.ip).parent.stat().st_mode) == 0o700
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    manager, client = launch(shell_port=port)
    assert (manager.transport, manager.shell_port, output_of(client, "print(1)")) == ("tcp", port, "1\n")


def test_a_subscriber_that_never_reads_does_not_stop_the_others(launch, monkeypatch):
    monkeypatch.setattr(bridge, "TIMEOUT", 2)
    manager, client = launch()
    with zmq.Context() as context, context.socket(zmq.SUB) as deaf:
        deaf.rcvhwm = 1
        deaf.subscribe(b"")
        deaf.connect(manager._make_url("iopub"))
        deaf.recv_multipart()
        assert (
            output_of(client, "for _ in range(60): print('x' * 99_999, flush=True)")
            == ("x" * 99_999 + "\n") * 60
        )


async def test_a_crash_is_noticed_and_restarted_by_the_async_manager(template):
    manager, restarted = AsyncIOLoopKernelManager(kernel_name="warmcell"), asyncio.Event()
    await manager.start_kernel()
    manager.add_restart_callback(restarted.set)
    client = manager.client()
    client.start_channels()
    try:
        await client.wait_for_ready(DEADLINE)
        client.execute("import os; os._exit(1)")
        await asyncio.wait_for(restarted.wait(), DEADLINE)
        while (await client.get_iopub_msg(DEADLINE))["content"].get("execution_state") != "starting":
            pass
        answer = await client.execute("1", reply=True, timeout=DEADLINE)
        assert answer["content"]["execution_count"] == 1
        await manager.ready
    finally:
        client.stop_channels()
        await manager.shutdown_kernel(now=True)


def test_a_launch_that_fails_says_why_and_leaves_nothing(launch, settings):
    def temporary():
        return {path for folder in scratch_folders(settings.home, os.getpid()) for path in folder.iterdir()}

    before = temporary()
    with pytest.raises(NotFound, match="no image named 'nope'"):
        launch({"image": "nope"})
    with pytest.raises(InvalidInput, match="did you mean 'memory_mib'"):
        launch({"memory_mb": 512})
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(HostError, match="cannot listen"):
        launch(iopub_port=taken.getsockname()[1])
    assert vmms() == []
    assert temporary() == before


PARENT = """
import sys, time
from jupyter_client.manager import start_new_kernel
manager, client = start_new_kernel(kernel_name="warmcell")
print(manager.ip, flush=True)
time.sleep(1000)
"""


def test_a_killed_parent_leaves_no_vm_and_no_file(template, settings):
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE, text=True) as parent:
        sockets = Path(parent.stdout.readline()).parent
        [vmm], [folder] = vmms(parent.pid), scratch_folders(settings.home, parent.pid)
        assert list(folder.rglob("disk"))
        parent.kill()
    wait_for(lambda: not is_alive(vmm) and not folder.exists() and not sockets.exists())
    wait_for(lambda: not list(Path("/sys/fs/cgroup").rglob(f"warmcell-{parent.pid}-*")))


def test_a_client_that_ignores_provisioners_still_gets_a_vm(template):
    manager = KernelManager(kernel_name="warmcell")
    manager.kernel_spec.metadata = {}
    manager.start_kernel(extra_arguments=["--HistoryManager.hist_file=:memory:"])
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(DEADLINE)
        assert output_of(client, "import socket; print(socket.gethostname())").startswith("warmcell-")
        client.execute("import time; print(flush=True); time.sleep(1000)")
        next_output(client, "stream")
        manager.interrupt_kernel()
        assert client.get_shell_msg(DEADLINE)["content"]["ename"] == "KeyboardInterrupt"
        client.execute("import os; os._exit(7)")
        assert manager.provisioner.process.wait(DEADLINE) == 7
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
