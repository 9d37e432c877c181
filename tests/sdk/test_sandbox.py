"""Sandbox and AsyncSandbox."""

import asyncio
import signal
import subprocess
import sys
import threading

import pytest

import warmcell
from helpers import is_alive, until, vmms, wait_for
from warmcell import AsyncSandbox, Sandbox, errors


def test_state_is_kept_and_the_users_errors_are_data(box):
    assert (box.run("x = 6; print('é\u2028')").stdout, box.run("x * 7").text) == ("é\u2028\n", "42")
    failed = box.run("1 / 0")
    assert (failed.status, failed.error.name, failed.execution_count) == ("error", "ZeroDivisionError", 3)
    assert box.run("input()").error.name == "StdinNotImplementedError"
    assert box.run("import os; os._exit(1)").status == "died"
    assert box.run("'x' in dir()").text == "False"


def test_the_lifecycle(where):
    with Sandbox(**where, env={"KEY": "k"}, idle_suspend=200) as box:
        box.run("x = 1")
        box.checkpoint("one")
        box.run("x = 2")
        with box.fork() as branch:
            assert (branch.id != box.id, branch.run("x += 1; x").text, box.run("x").text) == (True, "3", "2")
        box.suspend()
        assert (box.state, branch.state, box.info().warmcell.policy["idle_suspend"]) == (
            "suspended",
            "dead",
            200,
        )
        box.resume()
        assert box.state == "running"
        box.rollback("one")
        with Sandbox.connect(box.id, **where) as again:
            assert (again.run("x").text, [saved.name for saved in again.checkpoints()]) == ("1", ["one"])
        box.delete_checkpoint("one")
        box.restart()
        assert box.run("import os; 'x' in dir(), os.environ['KEY']").text == "(False, 'k')"
    box.close()
    with pytest.raises(errors.KernelDead, match="closed"):
        box.run("1")
    with pytest.raises(errors.NotFound):
        Sandbox.connect(box.id, **where)


def test_callbacks_stream_in_the_callers_thread_and_may_use_the_box(box):
    heard = []

    def on_stdout(text):
        heard.append((text, threading.current_thread()))
        box.files.write("go", "")

    code = "import os, time; print('\u2028', flush=True)\n"
    code += "while not os.path.exists('go'): time.sleep(0.02)\ndisplay(1); 1 / 0"
    box.run(code, on_stdout=on_stdout, on_result=heard.append, on_error=heard.append)
    assert (heard[0], heard[1].data, heard[2].name) == (
        ("\u2028\n", threading.current_thread()),
        {"text/plain": "1"},
        "ZeroDivisionError",
    )


def test_a_timeout_or_a_callback_that_raises_interrupts_the_cell_and_keeps_the_state(box):
    box.run("x = 1")
    assert box.run("while True: pass", timeout=0.3).status == "timeout"
    with pytest.raises(ValueError, match="invalid literal"):
        box.run("print('nan', flush=True)\nwhile True: pass", on_stdout=int)
    assert box.run("x").text == "1"


def test_shell_commands(box):
    done = box.shell("echo \"it's $((6 * 7))\"; printf '\\xff' >&2; touch made; sleep 999 & exit 3")
    assert (done.exit_code, done.stdout, done.stderr, done.files) == (3, "it's 42\n", "\ufffd", ["made"])
    assert (box.shell("cat").exit_code, box.shell("kill -9 $$").exit_code) == (0, 137)
    late = box.shell("trap '' INT; sleep 888", timeout=1)
    assert (late.status, late.exit_code, box.shell("pgrep -fx 'sleep 888'").exit_code) == ("timeout", None, 1)
    first = box.run("%who_ls")
    assert (first.execution_count, first.text) == (1, "[]")


async def test_async_use_and_cancellation(where):
    async with AsyncSandbox(**where) as box:
        await box.run("x = 1")
        running = asyncio.Event()

        async def on_stdout(_):
            running.set()

        task = asyncio.create_task(box.run("print(flush=True)\nwhile True: pass", on_stdout=on_stdout))
        await running.wait()
        task.cancel()
        results = await asyncio.gather(*(box.run(f"x + {n}") for n in range(3)))
        assert ([result.text for result in results], task.cancelled(), box.state) == (
            ["1", "2", "3"],
            True,
            "running",
        )
        async with await box.fork() as branch, await AsyncSandbox.connect(branch.id, **where) as again:
            assert (await again.run("x")).text == "1"
        assert warmcell.run("2", **where).text == "2"  # blocking, inside a running loop


async def test_a_start_that_is_cancelled_leaves_no_vm(where):
    box = AsyncSandbox(**where)
    starting = asyncio.ensure_future(box)
    await until(vmms)
    starting.cancel()
    await until(lambda: not vmms())
    assert box.state == "dead"


def test_run_uses_a_fresh_vm_each_time(where):
    code = "import os; seen = os.listdir(); open('f', 'w'); seen"
    assert [warmcell.run(code, **where).text for _ in range(2)] == ["[]", "[]"]


def test_ctrl_c_interrupts_the_cell_and_no_vm_is_left_at_exit(where):
    program = f"""
import signal, warmcell
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits it as ignored
box = warmcell.Sandbox(**{where})
try:
    box.run("x = 1; print(flush=True)\\nwhile True: pass", on_stdout=lambda _: print(box.id, flush=True))
except KeyboardInterrupt:
    print(box.run("x").text)
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as script:
        id, [vmm] = script.stdout.readline().strip(), vmms()
        script.send_signal(signal.SIGINT)
        assert script.communicate() == ("1\n", "")
    wait_for(lambda: not is_alive(vmm))
    if where:
        left = Sandbox.connect(id, **where)
        assert left.run("x").text == "1"
        left.close()
