"""The SDK's plumbing: threads, hosts, forks of the process, and its exit."""

import concurrent.futures
import gc
import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest

import warmcell
from warmcell import AsyncSandbox, Sandbox, errors
from warmcell.sdk.blocking import Files
from warmcell.sdk.files import AsyncFiles


@pytest.fixture(params=["embedded", "gateway"])
def where(request):
    """A Sandbox's arguments. Each test that uses this runs both ways."""
    if request.param == "embedded":
        return {}
    gateway = request.getfixturevalue("gateway")
    return {"url": gateway.url, "token": gateway.token}


@pytest.fixture
def box(where):
    with Sandbox(**where) as opened:
        yield opened


def python(program):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    command = [sys.executable, "-c", textwrap.dedent(program)]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def test_the_two_have_the_same_methods():
    def public(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    assert (public(Sandbox), public(Files)) == (public(AsyncSandbox) | {"files"}, public(AsyncFiles))


def test_our_own_errors_are_one_tree_and_the_same_both_ways(box, where):
    for kind, mistake in (
        (errors.NotFound, lambda: box.rollback("never")),
        (errors.NotFound, lambda: Sandbox(**where, image="nope")),
        (errors.InvalidInput, lambda: box.checkpoint("../x")),
        (errors.InvalidInput, lambda: box.run(None)),
        (errors.InvalidInput, lambda: box.run("\ud800")),
        (errors.InvalidInput, lambda: box.run("1", timeout=-1)),
        (errors.InvalidInput, lambda: Sandbox(**where, env={"A": 1})),
        (errors.InvalidInput, lambda: Sandbox(**where, memory=1)),
    ):
        with pytest.raises(kind) as raised:
            mistake()
        assert isinstance(raised.value, warmcell.WarmcellError)


def test_calls_from_many_threads_queue_and_get_their_own_output(box):
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda n: box.run(f"print({n})").stdout, range(12))) == [
            f"{n}\n" for n in range(12)
        ]


def test_the_client_side_needs_nothing_of_linux(gateway):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["fcntl", "resource", "warmcell.machine"]))
import warmcell, warmcell.integrations.tools
from warmcell.cli import main
print(warmcell.run("1", url={gateway.url!r}, token={gateway.token!r}).text)
main(["list", "--json", "--url", {gateway.url!r}, "--token", {gateway.token!r}])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1\n[]\n"


def test_a_sink_runs_in_the_callers_thread_and_may_use_the_box(box):
    heard = []

    def sink(data):
        assert threading.current_thread() is threading.main_thread()
        heard.append((data, box.run("6 * 7").text))

    box.files.write("f", "data")
    assert (box.files.stream("f", sink), heard) == (4, [(b"data", "42")])


def test_sandboxes_that_differ_leave_nothing_behind():
    def usage():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), len(os.listdir(next(home.glob(f"run/{os.getpid()}-*"))))

    home = Path(os.environ["WARMCELL_HOME"])
    Sandbox(max_kernels=99).close()
    descriptors, folders = usage()
    for number in range(1, 11):
        Sandbox(idle_suspend=100 + number, max_kernels=number).close()
    assert (usage()[0] <= descriptors, usage()[1] <= folders) == (True, True)


def test_a_limit_holds_across_sandboxes_that_differ_in_other_ways():
    with Sandbox(max_kernels=2, idle_suspend=0), Sandbox(max_kernels=2, memory_mib=512) as small:
        assert (small.info().warmcell.size["memory_mib"], small.info().warmcell.policy["idle_suspend"]) == (
            512,
            300,
        )
        with pytest.raises(errors.LimitExceeded, match="max_kernels"):
            Sandbox(max_kernels=2, idle_suspend=7).close()


def test_an_unclosed_sandbox_is_suspended_at_exit_when_its_gateway_has_a_host_name(gateway):
    url = gateway.url.replace("127.0.0.1", "localhost")
    id = python(f"""
        import httpx, warmcell
        httpx._config.DEFAULT_LIMITS.keepalive_expiry = 0  # as after five idle seconds
        print(warmcell.Sandbox(url={url!r}, token={gateway.token!r}).id)
    """)
    state = gateway.state(f"/api/kernels/{id}")
    gateway.http.delete(f"/api/kernels/{id}")
    assert state == "suspended"


def test_a_forked_child_has_its_own_folder_and_leaves_its_parents_sandbox_alone():
    printed = python("""
        import os, sys, warnings
        import fake, warmcell
        from warmcell._util import scratch
        from warmcell.settings import Settings
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork with threads
        fake.install()
        def own_folder():
            return scratch.new_folder(Settings.load().home).parent
        with warmcell.Sandbox() as box:
            box.run("x = 1")
            parents = own_folder()
            if not (child := os.fork()):
                print(own_folder() != parents, warmcell.run("2").text, flush=True)
                try:
                    box.run("x = 2")
                except warmcell.WarmcellError as error:
                    print("parent" in str(error), flush=True)
                sys.exit()
            os.waitpid(child, 0)
            box.suspend()
            print(box.run("x").text)
    """)
    assert printed.split() == ["True", "2", "True", "1"]
