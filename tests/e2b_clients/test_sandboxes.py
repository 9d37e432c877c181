import datetime

import pytest
from e2b import (
    AuthenticationException,
    NotFoundException,
    SandboxException,
    SandboxQuery,
    SandboxState,
    Template,
    TimeoutException,
)
from e2b_code_interpreter import Sandbox

UNIQUE = "import random, socket; print(random.random(), socket.gethostname())"


def state(sandbox):
    return sandbox.get_info().state


def test_a_sandbox_is_described_listed_and_killed(create):
    sandbox = create("base", timeout=600, metadata={"team": "a&b =é%20"})
    info = sandbox.get_info()
    assert (info.template_id, info.metadata, info.state) == (
        "base",
        {"team": "a&b =é%20"},
        SandboxState.RUNNING,
    )
    assert info.end_at - info.started_at > datetime.timedelta(seconds=600)  # its start took some time
    listed = Sandbox.list(SandboxQuery(metadata=info.metadata)).next_items()
    assert [one.sandbox_id for one in listed] == [sandbox.sandbox_id]
    (sample,) = sandbox.get_metrics()
    assert 0 < sample.mem_used < sample.mem_total == info.memory_mb << 20

    assert sandbox.kill()
    assert not sandbox.is_running()
    assert not sandbox.kill()
    with pytest.raises(NotFoundException):
        Sandbox.connect(sandbox.sandbox_id)
    with pytest.raises(TimeoutException, match="was not found"):
        sandbox.files.exists("a")


def test_another_owner_cannot_find_it(create, gateway):
    sandbox, bob = create(), gateway.run("token", "create", "--e2b", "bob")
    assert Sandbox.list(api_key=bob).next_items() == []
    with pytest.raises(NotFoundException):
        Sandbox.connect(sandbox.sandbox_id, api_key=bob)
    with pytest.raises(AuthenticationException, match="warmcell token create"):
        Sandbox.create(api_key=bob[:-8] + "00000000")


def test_a_pause_and_a_restart_of_the_gateway_keep_everything(create, gateway):
    sandbox = create()
    context = sandbox.create_code_context(language="bash")
    sandbox.run_code("x = 41")
    sandbox.run_code("y=7", context=context)
    cat = sandbox.commands.run("cat > heard", background=True, stdin=True, timeout=0)
    cat.disconnect()
    sandbox.pause()
    assert (state(sandbox), sandbox.is_running()) == (SandboxState.PAUSED, False)
    with pytest.raises(TimeoutException, match="it is paused"):
        sandbox.run_code("x")
    gateway.stop()
    gateway.start()

    again = Sandbox.connect(sandbox.sandbox_id)
    assert again.run_code("x + 1").text == "42"
    assert sandbox.run_code("echo $y", context=context).logs.stdout == ["7\n"]
    assert [process.pid for process in again.commands.list()] == [cat.pid]


def test_the_home_outlives_a_gateway_that_is_killed(create, gateway):
    sandbox = create()
    sandbox.files.write("uploaded", "1")
    sandbox.run_code("open('by_a_cell', 'w').write('2')")
    sandbox.commands.run("echo -n 3 > ~/by_a_command; sync")  # or a VM takes a few seconds to write them
    gateway.stop(kill=True)
    gateway.start()
    assert sandbox.commands.run("cat uploaded by_a_cell by_a_command; pwd").stdout == "123/home/user\n"
    assert sandbox.run_code("import os; os.getcwd()").text == "/home/user"


def test_when_its_time_runs_out_it_is_killed_or_paused(create, wait_for):
    killed, paused = create(), create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    paused.run_code("x = 1")
    for sandbox in (killed, paused):
        sandbox.set_timeout(1)
        wait_for(lambda sandbox=sandbox: not sandbox.is_running())
    with pytest.raises(NotFoundException):
        killed.get_info()
    assert state(paused) == SandboxState.PAUSED
    assert paused.run_code("x").text == "1"
    assert state(paused) == SandboxState.RUNNING


def test_forks_have_its_variables_and_files_and_are_unique(create):
    sandbox = create(metadata={"family": "forks"})
    sandbox.run_code("x = 1; open('f', 'w').write('kept')")
    context = sandbox.create_code_context()
    sandbox.run_code("import random; y = 2", context=context)
    with (forks := sandbox.fork(count=2, timeout=600))[0], forks[1]:
        family = [sandbox, *forks]
        for where in (None, context):
            assert len({one.run_code(UNIQUE, context=where).logs.stdout[0].split()[0] for one in family}) == 3
        for fork in forks:
            assert (fork.run_code("x").text, fork.run_code("y", context=context).text) == ("1", "2")
            assert (fork.files.read("f"), fork.get_info().metadata) == ("kept", {"family": "forks"})


def test_a_snapshot_is_a_template(create, gateway):
    sandbox = create(envs={"A": "old"})
    sandbox.run_code("x = 1; open('f', 'w').write('kept')")
    snapshot = sandbox.create_snapshot(name="loaded")
    assert [one.snapshot_id for one in sandbox.list_snapshots().next_items()] == ["loaded"]
    copy = create(snapshot.snapshot_id, envs={"A": "new"})
    assert (copy.run_code("x").text, copy.commands.run("cat f; echo $A").stdout) == ("1", "keptnew\n")
    assert Sandbox.delete_snapshot("loaded")
    assert not Sandbox.delete_snapshot("loaded")
    with pytest.raises(SandboxException, match="there is no template 'loaded'"):
        create("loaded")


def test_the_network_is_closed_but_for_what_the_operator_allows(create, listener):
    def reaches(sandbox):
        code = f"import urllib.request as u; u.urlopen('http://{listener}/').status"
        return sandbox.run_code(code).text == "204"

    assert not reaches(create(allow_internet_access=True))
    sandbox = create(network={"allow_out": [listener], "deny_out": ["0.0.0.0/0"]})
    assert reaches(sandbox)
    sandbox.update_network({})
    assert not reaches(sandbox)
    with pytest.raises(SandboxException, match="egress_allow"):
        create(network={"allow_out": ["api.example.invalid"]})


def test_a_template_build_is_refused_with_the_way_to_make_an_image():
    with pytest.raises(Exception, match="warmcell image build"):
        Template.build(Template().from_python_image(), "mine")
