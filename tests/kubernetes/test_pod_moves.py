"""Two workers are one gateway, whose kernels outlast their Pods and nodes, and never run twice."""

import concurrent.futures
import contextlib
import re

import pytest
from notebook import Notebook
from release import eventually, installed, kubectl

from gateways import Server
from helpers import is_alive, wait_for


@pytest.fixture(scope="module")
def chart(variables):
    with installed("restricted", variables) as release:
        yield release


@pytest.fixture
def release(chart):
    """With a worker on each node. A drain leaves both on one."""
    first, second = chart.workers()
    if first.node == second.node:
        chart.kubectl("delete", "pod", first.pod)
    assert len({worker.node for worker in chart.workers()}) == 2
    return chart


@pytest.fixture
def kernel(release):
    with release.service.kernel() as path:
        yield path


@contextlib.contextmanager
def in_background(function, *arguments):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        future = pool.submit(function, *arguments)
        yield future
        future.result()


def test_a_token_that_is_made_in_one_pod_is_good_in_all(release):
    token = release.kubectl("exec", "deployment/warmcell", "--", "warmcell", "token", "create", "ada").strip()
    answers = [Server(worker.url, token).http.get("/api/kernels") for worker in release.workers()]
    assert [answer.status_code for answer in answers] == [200, 200]


def test_only_the_holder_reports_the_load_that_the_autoscaler_reads(release, kernel):
    holder = release.holder_of(kernel)
    for worker in release.workers():
        metrics = release.straight_to(worker).http.get("/metrics").text
        load = float(re.search(r"^warmcell_worker_load (\S+)$", metrics, re.MULTILINE)[1])
        assert (load > 0) == (worker == holder)


def check_that_a_notebook_survives(release, kernel, disturbance, *arguments):
    with Notebook(release.service, kernel) as notebook:
        secret = notebook.run("import secrets; secret = secrets.token_hex(); print(secret)")
        notebook.start_counting()
        with in_background(disturbance, *arguments) as done:
            while not done.done():
                notebook.read_more()
        assert notebook.stop_counting() == "ok"
        assert notebook.run("print(secret)") == secret
        assert notebook.numbers == list(range(int(notebook.run("print(count)"))))
        assert notebook.connections > 1


def test_a_notebook_survives_a_drain_in_the_middle_of_a_cell(release, kernel, nodes):
    drained = release.holder_of(kernel).node
    try:
        check_that_a_notebook_survives(release, kernel, kubectl, "drain", drained, "--delete-emptydir-data")
        assert {name: len(node.vms()) for name, node in nodes.items()} == dict.fromkeys(nodes, 1) | {
            drained: 0
        }
    finally:
        kubectl("uncordon", drained)


def test_a_notebook_survives_a_rolling_upgrade_and_so_does_a_sleeping_kernel(release, kernel):
    service, before = release.service, release.workers()
    with service.kernel() as sleeper:
        service.execute(sleeper, "dream = 42")
        service.http.post(f"{sleeper}/suspend").raise_for_status()
        check_that_a_notebook_survives(release, kernel, release.install, "settings.max_running=50")
        assert service.execute(sleeper, "print(dream)")["stdout"] == "42\n"
    assert not {worker.pod for worker in before} & {worker.pod for worker in release.workers()}


def test_a_partition_leaves_no_second_copy(release, kernel, nodes):
    service = release.service
    service.execute(kernel, "side = 'old'; open('kept', 'w').write('uploaded')")
    for step in ("suspend", "resume"):  # which uploads it
        service.http.post(f"{kernel}/{step}").raise_for_status()
    holder = release.holder_of(kernel)
    (survivor,) = set(release.workers()) - {holder}
    lost, other = nodes[holder.node], nodes[survivor.node]
    (old_vm,) = lost.vms()
    beyond = release.straight_to(survivor)

    def wakes_it():
        return beyond.http.post(f"{kernel}/resume").is_success

    # All the while, a client asks the other side for the kernel.
    with lost.cut_off(), in_background(eventually, wakes_it) as woken:
        wait_for(other.vms)
        assert not is_alive(old_vm)
        assert not lost.vms()
        woken.result()
        assert beyond.http.get(kernel).json()["warmcell"]["memory_lost"]
        execution = beyond.execute(kernel, "side = 'new'; print(open('kept').read())")
        assert (execution["stdout"], execution["restarted"]) == ("uploaded\n", True)

    # The worker that comes back has the old memory on its disk, and must not wake it.
    returned = release.straight_to(holder)
    eventually(lambda: returned.http.get("/readyz").is_success)
    assert returned.execute(kernel, "print(side)")["stdout"] == "new\n"
    assert (len(lost.vms()), len(other.vms())) == (0, 1)
