import asyncio
import concurrent.futures

import pytest
from e2b import (
    AsyncSandbox,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    SandboxException,
    TimeoutException,
)


def test_a_command_has_its_output_variables_and_folder(box):
    result = box.commands.run('echo "$GREETING $WHO é"; pwd >&2', envs={"WHO": "$(you)"})
    assert (result.stdout, result.stderr, result.exit_code) == ("hello $(you) é\n", "/home/user\n", 0)
    assert box.commands.run("pwd; whoami", cwd="/tmp", user="user").stdout == "/tmp\nuser\n"
    with pytest.raises(CommandExitException) as failure:
        box.commands.run("echo no >&2; exit 3")
    assert (failure.value.exit_code, failure.value.stderr) == (3, "no\n")
    with pytest.raises(InvalidArgumentException, match="/nowhere"):
        box.commands.run("true", cwd="/nowhere")


def test_no_output_is_dropped(box):
    assert box.commands.run("seq 500000", timeout=0).stdout.split() == [str(n + 1) for n in range(500_000)]


def test_more_commands_than_the_guest_keeps_may_run_a_few_at_a_time(box):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        outputs = pool.map(lambda n: box.commands.run(f"echo {n}").stdout, range(70))
    assert list(map(int, outputs)) == list(range(70))


def test_a_background_command_takes_input_and_can_be_found_again(box):
    first = box.commands.run("tr a-z A-Z", background=True, stdin=True)
    first.disconnect()
    assert [(one.pid, one.args[-1]) for one in box.commands.list()] == [(first.pid, "tr a-z A-Z")]
    again = box.commands.connect(first.pid)
    box.commands.send_stdin(first.pid, "quiet")
    box.commands.close_stdin(first.pid)
    assert again.wait().stdout == "QUIET"
    assert not box.commands.kill(first.pid)
    with pytest.raises(NotFoundException):
        box.commands.connect(first.pid)


def test_input_can_be_streamed(box):
    if not hasattr(box.commands, "stream_input"):
        pytest.skip("this SDK has no stream_input")
    counting = box.commands.run("wc -c", background=True, stdin=True)
    box.commands.stream_input(counting.pid, (b"x" * 50_000 for _ in range(20)))
    counting.close_stdin()
    assert counting.wait().stdout == "1000000\n"


def test_a_kill_and_a_timeout_end_a_command(box, wait_for):
    sleeping = box.commands.run("sleep 1000", background=True)
    assert sleeping.kill()
    with pytest.raises(CommandExitException):
        sleeping.wait()
    with pytest.raises(TimeoutException):
        box.commands.run("sleep 1000", timeout=2)
    wait_for(lambda: not box.commands.list())


def test_a_terminal(box):
    terminal, shown = box.pty.create(PtySize(rows=10, cols=50)), []
    box.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    terminal.wait(on_pty=shown.append)
    assert b"30 100" in b"".join(shown)


def test_there_is_no_root(box):
    with pytest.raises(SandboxException, match="has no 'root'"):
        box.commands.run("true", user="root")
    with pytest.raises(SandboxException, match="has no 'root'"):
        box.files.write("a", "", user="root")


def test_a_command_whose_sandbox_is_killed_says_so(create):
    sandbox = create()
    sleeping = sandbox.commands.run("sleep 1000", background=True)
    sandbox.kill()
    with pytest.raises(TimeoutException, match="killed during this call"):
        sleeping.wait()


def test_the_async_client(box):
    async def use():
        sandbox, heard = await AsyncSandbox.connect(box.sandbox_id), []
        await sandbox.commands.run("echo 1", on_stdout=heard.append)
        return heard

    assert asyncio.run(use()) == ["1\n"]
