"""Kernels outlive their gateway, however it ends."""

import contextlib
import sys
from pathlib import Path

import httpx
import pytest

from gateways import Gateway
from helpers import is_alive, vmms, wait_for

pytestmark = pytest.mark.usefixtures("template")

SET = "import os; x = {0}\nwith open('x', 'w') as file: file.write('{0}'); file.flush(); os.fsync(file)"
GET = "globals().get('x'), open('x').read()"


def test_sigterm_suspends_every_kernel_and_a_cell_goes_on_afterwards(tmp_path):
    waiting = "import os, time; print(flush=True)\nwhile not os.path.exists('go'): time.sleep(0.05)"
    with contextlib.ExitStack() as sockets, Gateway(tmp_path) as first:
        idle, asleep, busy = first.create(env={"KEY": "hush-hush"}), first.create(), first.create()
        for number, kernel in enumerate((idle, asleep, busy)):
            first.execute(kernel, SET.format(number))
        first.http.post(f"{asleep}/suspend")
        session = first.http.post(
            "/api/sessions", json={"path": "a.ipynb", "kernel": {"id": idle[13:]}}
        ).json()
        channels = sockets.enter_context(first.channels(busy))
        request = channels.execute(waiting)
        channels.next("stream")
        running = vmms(first.process.pid)
    assert [is_alive(vmm) for vmm in running] == [False, False]
    assert not any(b"hush-hush" in path.read_bytes() for path in first.state_dir.glob("*.*"))

    with Gateway(tmp_path) as second:
        assert [second.state(kernel) for kernel in (idle, asleep)] == ["suspended"] * 2
        wait_for(lambda: second.http.get(busy).json()["execution_state"] == "busy")
        second.http.put(f"{busy}/files/go")
        assert [second.execute(kernel, GET)["text"] for kernel in (idle, asleep, busy)] == [
            f"({number}, '{number}')" for number in range(3)
        ]
        with second.channels(busy) as channels:
            assert channels.next("execute_reply")["parent_header"]["msg_id"] == request
        assert second.http.get(f"/api/sessions/{session['id']}").json()["path"] == "a.ipynb"
        second.http.post(f"{idle}/restart")
        assert second.execute(idle, "import os; os.environ['KEY']")["text"] == "'hush-hush'"


def test_an_execute_call_is_told_that_its_cell_is_frozen_and_the_cell_is_not_interrupted(tmp_path):
    body = {
        "code": "import os, time; print(flush=True)\nwhile not os.path.exists('go'): time.sleep(0.05)\nx = 1"
    }
    with Gateway(tmp_path) as first:
        kernel = first.create()
        with first.http.stream(
            "POST", f"{kernel}/execute", json=body, headers={"Accept": "application/x-ndjson"}
        ) as answer:
            lines = answer.iter_lines()
            next(lines)
            first.process.terminate()
            assert "the cell is frozen" in next(lines)
    with Gateway(tmp_path) as second:
        second.http.put(f"{kernel}/files/go")
        assert second.execute(kernel, "x")["text"] == "1"


def test_after_sigkill_a_running_kernel_has_its_files_and_says_that_memory_was_lost(tmp_path):
    with Gateway(tmp_path, "--pool", "1") as first:
        running, asleep = first.create(), first.create()
        for kernel in (running, asleep):
            first.execute(kernel, SET.format(1))
        first.http.post(f"{asleep}/suspend")
        wait_for(lambda: first.metric("warmcell_pool_spares"))
        doomed = vmms(first.process.pid)
        first.kill()
    wait_for(lambda: not any(map(is_alive, doomed)))
    with Gateway(tmp_path) as second:
        assert {f"/api/kernels/{path.name}" for path in second.state_dir.glob("kernels/*")} == {
            running,
            asleep,
        }
        assert [
            second.http.get(kernel).json()["warmcell"]["memory_lost"] for kernel in (running, asleep)
        ] == [True, False]
        assert second.http.get(f"{running}/files/x").text == "1"  # which wakes it, and tells nobody
    with Gateway(tmp_path) as second:
        with second.channels(running) as channels:
            told = channels.printed(channels.execute(f"print({GET})"))
        assert ("memory was lost" in told, told.endswith("None 1\n")) == (True, True)
        assert second.execute(running, "1")["stderr"] == ""
        assert second.execute(asleep, GET)["text"] == "(1, '1')"


@pytest.mark.parametrize(
    ("action", "when", "function", "survives"),
    [
        ("suspend", "before", "manager.durable_store:DurableStore.save", False),
        ("suspend", "after", "manager.durable_store:DurableStore.save", True),
        ("resume", "before", "bundle.layout:withdraw", True),
        ("resume", "after", "kernel.kernel_process:KernelProcess._go_on", False),
        ("checkpoints/old/rollback", "after", "manager.durable_store:DurableStore.save", True),
    ],
)
def test_killed_at_a_turning_point_memory_is_whole_or_said_to_be_lost(
    tmp_path, action, when, function, survives
):
    """Every other step is tried on the fake backend."""
    program = [
        sys.executable,
        Path(__file__).with_name("doomed.py"),
        tmp_path / "now",
        when,
        f"warmcell.{function}",
    ]
    with Gateway(tmp_path, program=program) as first:
        kernel = first.create()
        first.execute(kernel, SET.format(1))
        first.http.post(f"{kernel}/suspend")  # this memory must never meet the disk below
        first.http.post(f"{kernel}/checkpoints", json={"name": "old"})
        first.execute(kernel, SET.format(2))
        if action == "resume":
            first.http.post(f"{kernel}/suspend")
        (tmp_path / "now").touch()
        with pytest.raises(httpx.TransportError):
            first.http.post(f"{kernel}/{action}")
        first.kill()
    with Gateway(tmp_path) as second:
        assert len(list(second.state_dir.glob("kernels/*/snapshot*"))) == survives
        assert len(list(second.state_dir.glob("kernels/*/*/"))) == 1
        found, x = second.execute(kernel, GET), 1 if survives and "rollback" in action else 2
        assert found["text"] == f"({x if survives else None}, '{x}')"
        assert ("memory was lost" in found["stderr"]) != survives
