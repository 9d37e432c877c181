"""Real VMs and gVisor. One worker has this user's `home`. The other begins empty, and builds nothing."""

import contextlib
import os
import shutil
import signal
import urllib.parse

import pytest
from playwright.sync_api import expect

import clusters
from browser import consoles
from browser.conftest import errors, page  # noqa: F401
from clusters import details, value, whole_cell
from doors.test_ports import ECHO, dial, echoed, visit
from gateways import connect
from helpers import DEADLINE, WARMCELL, is_alive, result_of, vmms, wait_for, write_files
from warmcell import Catalog, Sandbox
from warmcell._util.units import MIB
from web_app import APP

pytestmark = pytest.mark.timeout(900)  # the first test waits for a whole image to go up and come down

COUNT = """
import os, time
n = 0
while not os.path.exists("stop"):
    print(n := n + 1, flush=True)
    time.sleep(0.05)
"""
WRITER = """
import sqlite3, threading
def write():
    database = sqlite3.connect("rows.db")
    database.execute("create table t (n, filler)")
    for n in range(10**9):
        with database:
            database.execute("insert into t values (?, randomblob(1000))", [n])
threading.Thread(target=write, daemon=True).start()
"""
ROWS = """
import sqlite3
database = sqlite3.connect("rows.db")
queries = "pragma integrity_check", "select count(*) - max(n) from t", "select count(*) from t"
[database.execute(query).fetchone()[0] for query in queries]
"""


@pytest.fixture(scope="module")
def cluster(ports, tmp_path_factory):
    with clusters.Cluster(folder := tmp_path_factory.mktemp("real"), ports) as made:
        yield made
    shutil.rmtree(folder / "empty", ignore_errors=True)


@pytest.fixture(scope="module", params=["qemu", "gvisor"])
def backend(request, cluster, user_settings):
    cluster.run(
        "cluster",
        "publish",
        f"--backend={request.param}",
        program=WARMCELL,
        WARMCELL_HOME=str(user_settings.home),
    )
    return request.param


@pytest.fixture
def pair(cluster, backend, user_settings):
    flags = f"--backend={backend}", "--lease=20", "--upload-interval=2"
    workers = [
        cluster.start(*flags, home=home, real=True) for home in (user_settings.home, cluster.folder / "empty")
    ]
    assert "Booting" not in workers[1].log.read_text()
    with contextlib.ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.stop)
        yield workers


def test_a_kernel_moves_in_the_middle_of_a_cell_with_all_that_it_has(cluster, pair, tmp_path):
    first, second = pair
    write_files(tmp_path, {"in/a.txt": "a"})
    Catalog(url=first.url, token=first.token).add_dataset("sales", tmp_path / "in")
    kernel, content = first.create(datasets=["sales"]), os.urandom(8 * MIB)
    second.http.put(f"{kernel}/files/large", content=content).raise_for_status()
    value(
        second,
        kernel,
        "import os, pandas; frame = pandas.DataFrame({'a': range(1000)})",
    )
    second.http.post(f"{kernel}/checkpoints", json={"name": "one"}).raise_for_status()
    second.http.post(f"{kernel}/save", json={"name": "loaded"}).raise_for_status()
    with second.channels(kernel) as channels:
        request = channels.execute(COUNT)
        before = channels.next("stream")["content"]["text"]
        first.stop()
        before += whole_cell(channels, request)[0]
    with second.channels(kernel) as channels:
        second.http.put(f"{kernel}/files/stop", content=b"").raise_for_status()
        after, has_ended = whole_cell(channels, request)
    assert (has_ended, (before + after).split()) == (
        True,
        [str(n + 1) for n in range(value(second, kernel, "n"))],
    )
    assert second.http.get(f"{kernel}/files/large").content == content
    second.http.post(f"{kernel}/checkpoints/one/rollback").raise_for_status()
    for one in (kernel, second.create(start_from="loaded")):
        look = "int(frame.a.sum()), 'n' in globals(), open('/data/sales/a.txt').read(), os.stat('large')[6]"
        assert value(second, one, look) == (499500, False, "a", len(content))
        second.http.delete(one).raise_for_status()


def test_a_suspend_uploads_its_snapshot_and_only_the_changed_parts_of_its_disk(cluster, pair):
    worker, sent = pair[0], []
    kernel = worker.create()
    worker.http.put(f"{kernel}/files/large", content=os.urandom(32 * MIB)).raise_for_status()
    for code in ("1", "with open('large', 'r+b') as file: file.seek(9 << 20); file.write(b'changed')"):
        value(worker, kernel, code)
        snapshot = worker.http.post(f"{kernel}/suspend").json()["warmcell"]["suspended_bytes"]
        sent.append(sum(cluster.objects(f"kernels/{kernel[13:]}").values()))
    assert (sent[0] > 32 * MIB, 0 < sent[1] - sent[0] - snapshot < 2 * MIB) == (True, True)
    worker.http.delete(kernel).raise_for_status()


def test_previews_ports_and_streams_pass_through_another_worker(pair):
    first, second = pair
    with Sandbox.connect(first.create()[13:], url=second.url, token=second.token) as box:
        result_of(box, APP + ECHO)
        link = box.preview_url(8000)
        box.suspend()
        body = os.urandom(MIB)
        assert visit(second, link, method="POST", content=body).content == body
        with connect(f"ws{link[4:]}count", sock=dial(urllib.parse.urlsplit(link).port)) as websocket:
            websocket.send("more")
            assert [websocket.recv(DEADLINE), websocket.recv(DEADLINE)] == ["0", "1"]
        with box.forward(7000) as port:
            assert echoed(port, b"hello ") == b"hello bye"
        assert box.shell("echo streamed").stdout == "streamed\n"
        assert details(second, f"/api/kernels/{box.id}")["worker"] == first.id
        second.http.delete(f"/api/kernels/{box.id}")


def test_a_frozen_workers_vm_ends_before_its_kernel_runs_elsewhere_with_whole_files(cluster, pair, backend):
    first, second = pair
    value(
        first,
        kernel := first.create(),
        WRITER + "import time; time.sleep(3); print(1, file=open('done', 'w'))",
    )
    [(now,)] = cluster.sql("SELECT date_part('epoch', now())")
    wait_for(
        lambda: cluster.sql(
            "SELECT 1 FROM placements WHERE kernel = %s AND files_from > %s", kernel[13:], now
        )
    )
    assert value(first, kernel, "threading.enumerate()[-1].name").endswith(
        "(write)"
    )  # the upload has not stopped it
    [vm] = vmms(first.process.pid)
    first.process.send_signal(signal.SIGSTOP)
    try:
        wait_for(lambda: not cluster.holder(kernel))
        assert not is_alive(vm)
        assert value(second, kernel, "moved = open('done').read(); moved") == "1\n"
        if backend != "gvisor":  # which copies one file after another, while they are being written
            verdict, gaps, rows = value(second, kernel, ROWS)
            assert (verdict, gaps, rows > 0) == ("ok", 1, True)
    finally:
        first.process.send_signal(signal.SIGCONT)
    wait_for(lambda: not first.has_copy(kernel))
    assert (vmms(first.process.pid), value(first, kernel, "'moved' in globals()")) == ([], True)
    second.http.delete(kernel).raise_for_status()


def test_the_console_lists_the_workers_and_follows_a_cell_that_moves(pair, page, errors):  # noqa: F811
    first, second = pair
    consoles.visit(page, second, kernel := first.create())
    consoles.press(page, "Usage")
    for worker in pair:
        expect(page.get_by_role("row", name=worker.url)).to_contain_text("Ready")
    consoles.looks(page, "workers")
    consoles.press(page, "Close")
    expect((cell := consoles.enter(page, COUNT)).locator(".stdout")).to_be_visible()
    first.stop()
    second.http.put(f"{kernel}/files/stop", content=b"").raise_for_status()
    last = int(consoles.run(page, "n").inner_text())
    assert cell.locator(".output").inner_text().split() == [str(n + 1) for n in range(last)]
    second.http.delete(kernel).raise_for_status()
