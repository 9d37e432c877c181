"""Workers that die, freeze or are cut off, and outages of the database and of the store."""

import signal

import pytest

from clusters import details, value, whole_cell
from helpers import wait_for

LEASE = "--lease=6"


def files_from(cluster, kernel):
    return cluster.sql("SELECT files_from FROM placements WHERE kernel = %s", kernel[13:])[0][0]


def test_when_a_worker_dies_sleepers_are_whole_and_the_others_say_what_they_lost(cluster):
    first, second = cluster.start(LEASE, "--upload-interval=1"), cluster.start(LEASE)
    sleeping, running = first.create(), first.create()
    value(first, sleeping, "x = 1; files['f'] = b'kept'")
    with first.channels(sleeping):  # so that it is still held
        first.http.post(f"{sleeping}/suspend").raise_for_status()
        first.http.post(f"{running}/suspend").raise_for_status()
        value(first, running, "x = 1; files['uploaded'] = b''")
        [(now,)] = cluster.sql("SELECT date_part('epoch', now())")
        wait_for(lambda: files_from(cluster, running) > now)
        first.store.cut()
        value(first, running, "files['later'] = b''; fsync()")
        first.kill()
    assert value(second, sleeping, "x, files") == (1, {"f": b"kept"})
    lost = details(second, running)
    assert (lost["state"], lost["memory_lost"], details(second, sleeping)["memory_lost"]) == (
        "suspended",
        True,
        False,
    )
    execution = second.execute(running, "'x' in globals(), list(files)")
    assert (execution["text"], execution["restarted"]) == ("(False, ['uploaded'])", True)
    assert (
        f"was lost. Its variables are gone, and /workspace is as it was at {lost['files_from'][:19]}Z"
        in execution["stderr"]
    )
    assert second.execute(running, "1")["stderr"] == ""


def test_a_fork_has_its_files_in_the_bucket_once_it_is_made(cluster):
    first, second = cluster.start(LEASE), cluster.start(LEASE)
    value(first, parent := first.create(), "files['f'] = b'kept'")
    fork = "/api/kernels/" + first.http.post(f"{parent}/fork").json()["id"]
    first.kill()
    assert value(second, fork, "files") == {"f": b"kept"}


def test_a_worker_that_is_started_again_on_its_disk_has_the_newest_files_at_once(cluster):
    first = cluster.start()
    kernel = first.create()
    value(first, kernel, "files['never uploaded'] = b''; fsync()")
    first.kill()
    again = cluster.start(folder=first.folder)
    execution = again.execute(kernel, "list(files)")
    assert (execution["text"], "last written to disk" in execution["stderr"]) == ("['never uploaded']", True)


def test_a_frozen_worker_that_wakes_after_its_lease_changes_nothing(cluster):
    first, second = cluster.start(LEASE), cluster.start(LEASE)
    kernel = first.create()
    value(first, kernel, "x = 'old'; files['old'] = b''; fsync()")
    with second.channels(kernel) as relayed, first.channels(kernel, "direct") as direct:
        first.process.send_signal(signal.SIGSTOP)
        try:
            assert whole_cell(relayed, None) == ("", False)
            value(second, kernel, "x = 'new'")
            request = direct.execute("print('a second copy has run')")
        finally:
            first.process.send_signal(signal.SIGCONT)
        assert "second copy" not in whole_cell(direct, request)[0]
    wait_for(lambda: not first.has_copy(kernel))
    assert (value(first, kernel, "x"), cluster.holder(kernel)) == ("new", second.id)
    assert [path.name for path in first.state_dir.glob("worker/set-aside/*/kernels/*")] == [kernel[13:]]
    assert cluster.holder(first.create()) == first.id


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_a_worker_that_is_cut_off_suspends_its_kernels_before_another_takes_them(cluster, fault):
    first, second = cluster.start(LEASE), cluster.start(LEASE)
    kernel = first.create()
    with first.channels(kernel) as channels:
        request = channels.execute("while True: pass")
        channels.next("execute_input")
        getattr(first.database, fault)(), getattr(first.store, fault)()
        assert whole_cell(channels, request) == ("", False)
    assert (cluster.holder(kernel), first.metric('warmcell_kernels{state="running"}')) == (first.id, 0)
    assert (first.http.get("/readyz").status_code, first.http.get("/healthz").status_code) == (503, 200)
    assert (value(second, kernel, "1"), cluster.holder(kernel)) == (1, second.id)
    first.database.mend(), first.store.mend()
    wait_for(lambda: first.http.get("/readyz").is_success and not first.has_copy(kernel))
    assert cluster.holder(kernel) == second.id


def test_no_cell_begins_between_the_loss_of_a_lease_and_the_suspend(cluster):
    worker = cluster.start(LEASE)
    host = "__import__('sys').modules['warmcell.cluster.host']"
    stall = f"{host}.ClusterHost.give_up_all = lambda *_, host={host}: host.asyncio.Event().wait()"
    value(worker, kernel := worker.create(), stall)
    with worker.channels(kernel) as channels:
        worker.database.cut()
        wait_for(lambda: "cannot renew its lease" in worker.log.read_text())
        printed, _ = whole_cell(channels, channels.execute("print('too late')"))
    worker.kill()
    assert "too late" not in printed


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_an_outage_of_the_database_longer_than_the_lease_loses_nothing(cluster, fault):
    workers = first, second = cluster.start(LEASE), cluster.start(LEASE)
    kernel, idle = first.create(), second.create()
    value(first, idle, "x = 'idle'")
    with first.channels(kernel) as channels:
        request = channels.execute("print('before')\nwhile 'go' not in files: pass\nprint('after')")
        channels.next("stream")
        for worker in workers:
            getattr(worker.database, fault)()
        assert whole_cell(channels, request) == ("", False)
    if fault == "cut":
        refusal = second.http.get("/api/kernels")
        assert (refusal.status_code, refusal.json()["limit"]) == (503, "database")
    wait_for(lambda: not cluster.sql("SELECT 1 FROM workers WHERE expires > date_part('epoch', now())"))
    second.database.mend()  # it is back first, and must leave the other's kernels alone
    assert value(second, idle, "x") == "idle"
    first.database.mend()
    wait_for(lambda: second.http.put(f"{kernel}/files/go", content=b"").is_success)
    with second.channels(kernel) as channels:
        assert whole_cell(channels, request) == ("after\n", True)
    assert not details(second, kernel)["memory_lost"]


def test_in_a_short_outage_of_the_database_cells_go_on_and_changes_are_refused(cluster):
    worker = cluster.start(constants={"cluster.postgres:TIMEOUT": 1})
    kernel = worker.create(alias="old")
    with worker.channels(kernel) as channels:
        worker.database.cut()
        assert channels.printed(channels.execute("x = 1; print(x)")) == "1\n"
    refused = worker.http.patch(kernel, json={"alias": "new"}), worker.http.post(f"{kernel}/suspend")
    refused += worker.http.delete(kernel), worker.http.post("/api/kernels")
    assert [answer.status_code for answer in refused] == [503] * 4
    worker.database.mend()
    assert (value(worker, kernel, "x"), details(worker, kernel)["alias"]) == (1, "old")
    other = cluster.start()
    worker.stop()
    assert [one["warmcell"]["alias"] for one in other.http.get("/api/kernels").json()] == ["old"]
    assert value(other, kernel, "x") == 1


def test_an_outage_of_the_store_refuses_or_delays_and_loses_nothing(cluster):
    first, second = cluster.start(), cluster.start()
    away, kernel = second.create(), first.create()
    for one in (away, kernel):
        value(first, one, "x = 1")
    second.stop()
    old = first.http.post(f"{kernel}/checkpoints", json={"name": "c"}).json()
    first.store.cut()
    refused = first.http.post(f"{kernel}/suspend"), first.http.post(f"{away}/resume")
    refused += (first.http.post(f"{kernel}/checkpoints", json={"name": "c"}),)
    assert [(answer.status_code, answer.json()["limit"]) for answer in refused] == [(503, "store")] * 3
    assert {answer.json()["message"] for answer in refused} == {
        "the cluster's bucket is out of reach; try again"
    }
    assert "the bucket is out of reach: s3://" in first.log.read_text()
    assert (value(first, kernel, "x += 1; x"), first.http.get(f"{kernel}/checkpoints").json()) == (2, [old])

    third = cluster.start()
    first.begin_drain()
    wait_for(lambda: "could not hand over" in first.log.read_text())
    assert (first.process.poll(), cluster.holder(kernel)) == (None, first.id)
    first.stop()  # which mends its cables
    assert [value(third, one, "x") for one in (away, kernel)] == [1, 2]
    third.http.post(f"{kernel}/checkpoints/c/rollback").raise_for_status()
    assert value(third, kernel, "x") == 1


def test_a_kernel_that_a_drain_cannot_suspend_keeps_its_files(cluster):
    first, second = cluster.start(), cluster.start()
    value(
        first,
        kernel := first.create(),
        "files['f'] = b'kept'; fake.fail('snapshot', OSError(28, 'No space'))",
    )
    first.stop()
    assert (details(second, kernel)["memory_lost"], value(second, kernel, "files")) == (True, {"f": b"kept"})


def test_a_suspend_whose_commit_is_not_confirmed_stands(cluster):
    first, second = cluster.start(), cluster.start()
    value(first, kernel := first.create(), "x = 1")
    cluster.sql("""CREATE FUNCTION hang_up() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN PERFORM pg_terminate_backend(pg_backend_pid()); RETURN NULL; END $$""")
    cluster.sql("CREATE TRIGGER hang_up AFTER UPDATE ON kernels FOR EACH ROW EXECUTE FUNCTION hang_up()")
    assert first.http.post(f"{kernel}/suspend").json()["warmcell"]["state"] == "suspended"
    assert second.state(kernel) == "running"
    cluster.sql("DROP TRIGGER hang_up ON kernels")
    wait_for(lambda: not cluster.holder(kernel))
    first.kill()
    assert second.execute(kernel, "x")["text"] == "1"  # with no wait for the lease of its last worker


def test_a_kernel_whose_row_has_gone_is_stopped(cluster):
    worker = cluster.start(constants={"cluster.worker:TIDY_INTERVAL": 0.2})
    kernels = worker.create(), worker.create()
    cluster.sql("DELETE FROM kernels WHERE id = %s", kernels[0][13:])  # as by a delete that was not confirmed
    wait_for(lambda: not worker.has_copy(kernels[0]))
    assert (worker.metric('warmcell_kernels{state="running"}'), value(worker, kernels[1], "1")) == (1, 1)
