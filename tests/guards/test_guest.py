"""The layers inside the VM."""

import asyncio
import errno

import pytest

from helpers import Peer, run, until, value
from warmcell.diagnostics import guards, probes
from warmcell.kernel.execute import execute
from warmcell.kernel.lifecycle import State

# Listed again here, so that a call which is dropped from the filter is missed.
CALLS = {
    "mount": [165, 0],
    "fsopen": [430, 0],
    "pivot_root": [155, 0],
    "unshare": [272, 0],
    "setns": [308, -1],
    "clone into a namespace": [56, 0x10000000 | 0x200],  # with CLONE_FS, which is invalid but for the filter
    "init_module": [175, 0],
    "finit_module": [313, -1],
    "bpf": [321, -1],
    "kexec_load": [246, 0],
    "kexec_file_load": [320, -1],
    "ptrace": [101, -1],
    "userfaultfd": [323, -1],
    "io_uring_setup": [425, 0],
    "a vsock socket": [41, 40, 1],
}
ERROR_OF = """
import glob, os
def error_of(action, *arguments):
    try:
        action(*arguments)
    except OSError as error:
        return error.errno
"""


async def test_the_user_has_no_privileges_and_can_gain_none(kernel):
    lines = (await run(kernel, "print(open('/proc/self/status').read())")).stdout.strip().splitlines()
    status = {name: set(rest.split()) for name, _, rest in (line.partition(":") for line in lines)}
    assert (status["Uid"], status["Gid"], status["Groups"]) == ({"1000"}, {"1000"}, set())
    assert status["CapPrm"] == status["CapBnd"] == status["CapInh"] == {"0" * 16}
    no_new_privileges = await value(kernel, "__import__('ctypes').CDLL(None).prctl(39, 0, 0, 0, 0)")
    assert (no_new_privileges, status["Seccomp"]) == (1, {"2"})


async def test_the_filter_itself_refuses_each_call(kernel):
    """Without it, each fails with another error or succeeds."""
    errors = await value(kernel, probes.SYSTEM_CALLS.format(calls={**CALLS, "getpid": [39]}))
    assert errors == {**dict.fromkeys(CALLS, errno.EACCES), "getpid": 0}


async def test_the_agent_the_link_and_the_limits_are_out_of_reach(kernel):
    await run(kernel, ERROR_OF)
    assert await value(kernel, "error_of(os.kill, 1, 0)") == errno.EPERM
    descriptors = "[error_of(os.open, f'/proc/1/fd/{n}', how) for n in range(1, 8) for how in (0, 1)]"
    assert None not in await value(kernel, descriptors)
    paths = "'/proc/1/mem', '/run/warmcell/warmcell_guest/agent/main.py', '/run/mounts/share'"
    patterns = ["/dev/v[dp]*", "/sys/fs/cgroup/**/cgroup.procs", "/sys/fs/cgroup/**/workload/*.max"]
    globs = f"*(path for pattern in {patterns} for path in glob.glob(pattern, recursive=True))"
    errors = await value(kernel, f"[error_of(os.open, path, os.O_RDWR) for path in [{paths}, {globs}]]")
    assert (set(errors), len(errors) > 7) == ({errno.EACCES}, True)
    held = (
        await run(
            kernel, "import os; os.system(f'ls -l /proc/{os.getpid()}/fd >held'); print(open('held').read())"
        )
    ).stdout
    assert ("/dev/null" in held, "/dev/v" in held, "/dev/urandom" in held) == (True, False, False)


async def test_running_out_of_memory_names_the_setting_and_a_restart_keeps_the_files(kernel, template):
    await run(kernel, "with open('kept', 'w') as file: file.write('yes')")
    result = await execute(kernel, probes.FILL_MEMORY.format(mib=template.size.memory_mib))
    assert result.status == "died"
    assert "ran out of memory; raise the `memory_mib` setting" in result.error.value
    await kernel.restart()
    assert await value(kernel, "open('kept').read()") == "yes"


async def test_the_limit_on_processes_holds_every_time(kernel):
    code = """
        import threading
        def start():
            try:
                return not threading.Thread(target=done.wait).start()
            except RuntimeError:
                return False
        done = threading.Event()
        started = [start() for _ in range(540)]
        done.set()
        started.index(False), sum(started)
    """
    before_the_first_refusal, in_all = await value(kernel, code)
    assert 30 < before_the_first_refusal == in_all < 512


@pytest.mark.parametrize(
    "trouble",
    [
        probes.FORK_BOMB.format(marker="full"),
        "import signal; signal.signal(2, signal.SIG_IGN); open('full', 'w').write('!')\nwhile True: pass",
    ],
    ids=["fork bomb", "deaf loop"],
)
async def test_the_agent_answers_and_a_restart_works_during(kernel, trouble):
    await Peer(kernel).execute(trouble)
    while not await guards.has_content(kernel, "full"):
        await asyncio.sleep(0.1)
    await kernel.restart()
    assert await value(kernel, "import os\nos.listdir()") == ["full"]


async def test_interrupt_suspend_and_restart_work_on_a_full_disk(kernel):
    peer = Peer(kernel)
    await run(kernel, probes.FILL_DISK.format(size=1 << 50 >> 8))
    assert (
        "No space left"
        in (
            await execute(kernel, "open('a', 'wb', 0).write(bytes(1 << 20)); open('b', 'wb', 0).write(b'1')")
        ).error.value
    )
    await peer.execute("print('go', flush=True)\nwhile True: pass")
    await until(lambda: kernel.execution_state == "busy")
    while "go" not in (await peer.next("stream")).read(dict)["text"]:
        pass
    await kernel.signal()
    await kernel.suspend()
    await kernel.restart()
    await run(kernel, "import os; os.remove('filler'); open('c', 'wb', 0).write(b'1')")
    assert kernel.state is State.RUNNING


async def test_ordinary_work_is_unharmed(kernel):
    code = """
        import concurrent.futures, http.server, multiprocessing, sqlite3, subprocess, threading
        import urllib.request
        with multiprocessing.Pool(2) as pool, concurrent.futures.ThreadPoolExecutor(20) as threads:
            sums = sum(pool.map(abs, range(-3, 0))), sum(threads.map(abs, range(-3, 0)))
        database = sqlite3.connect("a.db")
        database.executescript("pragma journal_mode = wal; create table t (n); insert into t values (7)")
        server = http.server.HTTPServer(("localhost", 0), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = urllib.request.urlopen(f"http://localhost:{server.server_port}/").read()
        sums, database.execute("select n from t").fetchone(), b"a.db" in page, subprocess.getoutput("whoami")
    """
    assert await value(kernel, code) == ((6, 6), (7,), True, "user")
    assert "a.db" in (await run(kernel, "!ls")).stdout
