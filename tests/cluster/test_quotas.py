"""Limits and names hold over all workers, however their requests race."""

import collections
import concurrent.futures

from clusters import details, value
from gateways import Server
from helpers import wait_for


def race(cluster, *flags):
    """Gives ada at each of two workers, and a function that makes twelve requests of hers at once."""
    workers = [cluster.start(*flags) for _ in range(2)]
    token = workers[0].tokens("create", "ada")
    adas = [Server(worker.url, token) for worker in workers]

    def post(route, **body):
        with concurrent.futures.ThreadPoolExecutor(12) as pool:
            return list(pool.map(lambda ada: ada.http.post(route, json=body), adas * 6))

    return adas, post


def statuses(answers):
    return collections.Counter(answer.status_code for answer in answers)


def test_counts_of_kernels_are_exact(cluster):
    (ada, _), post = race(cluster, "--owner-max-kernels=3", "--max-kernels=4")
    made = post("/api/kernels")
    assert statuses(made) == {201: 3, 429: 9}
    cluster.workers[0].create()
    assert cluster.workers[1].http.post("/api/kernels").json()["limit"] == "max_kernels"
    ada.http.delete(next(answer.headers["Location"] for answer in made if answer.is_success))
    assert statuses(post("/api/kernels")) == {201: 1, 429: 11}


def test_an_owners_idle_kernel_on_another_worker_makes_room_and_a_busy_one_does_not(cluster):
    (here, there), post = race(cluster, "--owner-max-running=2")
    busy, idle = here.create(), here.create()
    with here.channels(busy) as first:
        first.execute("while True: pass")
        first.next("execute_input")
        new = there.create()
        assert [there.state(kernel) for kernel in (busy, idle, new)] == ["running", "suspended", "running"]
        assert cluster.holder(new) != cluster.holder(busy)
        with there.channels(new) as second:
            second.execute("while True: pass")
            second.next("execute_input")
            refusals = [*post("/api/kernels"), *post(f"{idle}/resume")]
            assert {answer.json().get("limit") for answer in refusals} == {"owner_max_running"}
    assert len(here.http.get("/api/kernels").json()) == 3


def test_racing_workers_never_go_past_an_owners_memory(cluster):
    _, post = race(cluster, "--owner-max-memory-mib=4096")
    cluster.sql("CREATE TABLE seen (mib BIGINT)")
    cluster.sql("""CREATE FUNCTION look() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        PERFORM pg_sleep(0.05);
        INSERT INTO seen SELECT sum(vm_memory_mib) FROM placements; RETURN NULL; END $$""")
    cluster.sql("CREATE TRIGGER look AFTER UPDATE ON placements FOR EACH ROW EXECUTE FUNCTION look()")
    kernels = []
    while len(kernels) < 6:
        kernels += [answer.headers["Location"] for answer in post("/api/kernels") if answer.is_success]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        for _ in range(3):
            list(pool.map(lambda kernel: cluster.workers[0].http.post(f"{kernel}/resume"), kernels))
    assert cluster.sql("SELECT max(mib) FROM seen") == [(4096,)]


def test_stored_bytes_count_wherever_they_are_and_are_freed(cluster):
    (here, there), _ = race(cluster, "--memory-mib=256", "--disk-mib=16", "--owner-max-stored-mib=280")
    kernel = here.create()
    here.http.put(f"{kernel}/files/f", content=b"\1" * (10 << 20)).raise_for_status()
    refusals = there.http.post(f"{kernel}/checkpoints", json={"name": "c"}), there.http.post("/api/kernels")
    assert [answer.json().get("limit") for answer in refusals] == ["owner_max_stored_mib"] * 2
    there.http.delete(kernel).raise_for_status()
    assert value(here, there.create(), "1") == 1
    assert cluster.sql("SELECT * FROM reservations") == []


def test_a_lost_workers_kernels_no_longer_count_as_running(cluster):
    (here, there), _ = race(cluster, "--owner-max-running=1", "--lease=6")
    with here.channels(here.create()) as channels:
        channels.execute("while True: pass")
        channels.next("execute_input")
        assert there.http.post("/api/kernels").status_code == 429
        cluster.workers[0].kill()
    wait_for(lambda: there.http.post("/api/kernels").status_code == 201)


def test_of_racing_callers_one_makes_a_named_kernel_or_a_session(cluster):
    (here, there), post = race(cluster)
    named = post("/api/kernels", alias="shared")
    assert (statuses(named), len({answer.json()["id"] for answer in named})) == ({201: 1, 200: 11}, 1)
    assert len({answer.json()["id"] for answer in post("/api/sessions", path="a\0" * 2000)}) == 1
    assert len(there.http.get("/api/kernels").json()) == 2
    kernels = here.create(alias="mine"), there.create()
    assert there.http.patch(kernels[1], json={"alias": "mine"}).json()["code"] == "Conflict"
    assert [details(here, kernel)["alias"] for kernel in kernels] == ["mine", None]


def test_racing_callers_wake_one_copy(cluster):
    (here, _), post = race(cluster)
    value(here, kernel := here.create(), "n = 0")
    for round in range(3):
        cluster.put_away(here, kernel)
        cluster.sql("UPDATE placements SET last_holder = 'gone'")  # so that each worker chooses itself
        counts = [int(answer.json()["text"]) for answer in post(f"{kernel}/execute", code="n += 1; n")]
        assert sorted(counts) == list(range(12 * round + 1, 12 * round + 13))
