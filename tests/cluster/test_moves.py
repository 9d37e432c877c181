"""Kernels go from worker to worker through the bucket, and a drain loses nothing."""

import concurrent.futures
import os
import random

import obstore
import pytest

from clusters import COUNT, details, value, whole_cell
from helpers import wait_for, write_files
from warmcell import Catalog, Sandbox, errors
from warmcell._util.units import MIB

SWEEPING = {"cluster.worker:SWEEP_INTERVAL": 0.2, "cluster.trees:GRACE": 1}


def test_a_kernel_goes_back_to_its_last_worker_and_to_another_only_if_that_is_full(cluster):
    first, second = cluster.start("--max-running=1"), cluster.start()
    kernel = first.create(env={"KEY": "k"}, alias="a", labels={"team": "x"})
    value(second, kernel, "x = 1; files['f'] = b'kept'")
    cluster.put_away(second, kernel)
    assert (value(second, kernel, "x"), cluster.holder(kernel), second.has_copy(kernel)) == (
        1,
        first.id,
        False,
    )

    second.http.post(f"{kernel}/checkpoints", json={"name": "one"}).raise_for_status()
    value(second, kernel, "x = 2")
    cluster.put_away(second, kernel)
    filler = first.create()
    assert cluster.holder(filler) == first.id
    assert value(first, kernel, "x, files, env['KEY']") == (2, {"f": b"kept"}, "k")
    assert cluster.holder(kernel) == details(first, kernel)["worker"] == second.id
    assert cluster.holder(first.create()) == second.id  # a new one goes where there is room, too

    first.http.post(f"{kernel}/checkpoints/one/rollback").raise_for_status()
    second.stop()
    assert value(first, kernel, "x") == 1  # its own copy is older, and is not used
    assert (details(first, kernel)["alias"], details(first, kernel)["labels"]) == ("a", {"team": "x"})


def test_lists_polls_and_deletes_need_no_holder_and_no_bucket(cluster):
    first, second = cluster.start(), cluster.start()
    kernels = [first.create(labels={"n": str(number), "even": str(number % 2 == 0)}) for number in range(5)]
    for kernel in kernels[:4]:
        cluster.put_away(first, kernel)
    epochs = cluster.sql("SELECT kernel, epoch, holder FROM placements ORDER BY 1")
    first.store.cut(), second.store.cut()

    def numbers(**query):
        return [
            int(one["warmcell"]["labels"]["n"])
            for one in second.http.get("/api/kernels", params=query).json()
        ]

    assert [details(second, kernel)["state"] for kernel in kernels] == [*["suspended"] * 4, "running"]
    assert (numbers(), numbers(label=["even=True", "n"]), numbers(label="nul=\0")) == (
        [0, 1, 2, 3, 4],
        [0, 2, 4],
        [],
    )
    page = second.http.get("/api/kernels", params={"limit": 2, "newest_first": True})
    following = second.http.get(page.links["next"]["url"]).json()
    assert [f"/api/kernels/{one['id']}" for one in page.json() + following] == kernels[:0:-1]
    assert cluster.sql("SELECT kernel, epoch, holder FROM placements ORDER BY 1") == epochs
    assert (second.http.delete(kernels[0]).status_code, numbers()) == (204, [1, 2, 3, 4])


@pytest.mark.parametrize("drained", ["the holder", "the one between"])
def test_a_notebook_misses_no_line_of_a_cell_in_a_drain(cluster, drained):
    holder, other = cluster.start(), cluster.start()
    kernel = holder.create()
    leaving, staying = (holder, other) if drained == "the holder" else (other, holder)
    with other.channels(kernel) as channels:
        request = channels.execute(COUNT)
        before = channels.next("stream")["content"]["text"]
        leaving.begin_drain()
        more, has_ended = whole_cell(channels, request)
    leaving.stop()
    wait_for(lambda: details(staying, kernel)["state"] == "running")  # though nobody has asked for it
    with staying.channels(kernel) as channels:
        staying.http.put(f"{kernel}/files/stop", content=b"").raise_for_status()
        after, has_ended_now = whole_cell(channels, request)
    assert (has_ended, has_ended_now, cluster.holder(kernel)) == (False, True, staying.id)
    assert (before + more + after).split() == [str(n + 1) for n in range(value(staying, kernel, "n"))]
    assert cluster.sql("SELECT id FROM workers") == [(staying.id,)]


def test_output_that_a_client_has_missed_travels_with_its_kernel_and_comes_once(cluster):
    first, second = cluster.start(), cluster.start()
    kernel = first.create()
    with first.channels(kernel) as channels:
        request = channels.execute("print('a')\nwhile 'go' not in files: pass\nprint('missed')")
        channels.next("stream")
    wait_for(lambda: first.http.get(kernel).json()["connections"] == 0)
    first.http.put(f"{kernel}/files/go", content=b"")
    value(first, kernel, "1")
    first.stop()
    with second.channels(kernel) as channels:
        assert whole_cell(channels, request) == ("missed\n", True)
        assert channels.next("execute_result")["content"]["data"] == {"text/plain": "1"}
        channels.next("status", execution_state="idle")
    third = cluster.start()
    second.stop()
    with third.channels(kernel) as channels:
        request = channels.execute("print('next')")
        assert channels.receive()["parent_header"]["msg_id"] == request


def test_a_drain_waits_for_a_call_and_freezes_one_that_outlasts_its_grace(cluster):
    first, second = cluster.start("--drain-grace=4"), cluster.start()
    quick, slow = first.create(), first.create()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        calls = [
            pool.submit(second.execute, kernel, "while 'go' not in files: pass\nx = 1; x")
            for kernel in (quick, slow)
        ]
        wait_for(
            lambda: {second.http.get(one).json()["execution_state"] for one in (quick, slow)} == {"busy"}
        )
        first.begin_drain()
        wait_for(lambda: first.http.get("/readyz").status_code == 503)
        second.http.put(f"{quick}/files/go", content=b"").raise_for_status()
        assert cluster.holder(first.create()) == second.id
        assert (calls[0].result()["text"], calls[1].result()["code"]) == ("1", "Unavailable")
    first.stop()
    second.http.put(f"{slow}/files/go", content=b"").raise_for_status()
    assert [value(second, kernel, "x") for kernel in (quick, slow)] == [1, 1]


def test_calls_go_on_through_a_rolling_upgrade(cluster):
    workers = [cluster.start(), cluster.start()]
    kernels = [worker.create() for worker in workers for _ in range(2)]
    for kernel in kernels:
        value(workers[0], kernel, "n = 0")
    rounds = 0
    for old in list(workers):
        new = cluster.start()
        old.begin_drain()
        while old.process.poll() is None or rounds % 5 == 0:
            rounds += 1
            assert [new.execute(kernel, "n += 1; n").get("text") for kernel in kernels] == [str(rounds)] * 4


def test_the_bucket_has_nothing_in_the_clear(cluster, tmp_path):
    worker, secret = cluster.start(), random.Random(0).randbytes(4096)  # which no compression would hide
    (tmp_path / "data").mkdir()
    (tmp_path / "data/hush-hush").write_bytes(secret)
    Catalog(url=worker.url, token=worker.token).add_dataset("sales", tmp_path / "data")
    kernel = worker.create(env={"KEY": "hush-hush"})
    worker.http.put(f"{kernel}/files/f", content=secret).raise_for_status()
    for step in ("checkpoints", "save"):
        worker.http.post(f"{kernel}/{step}", json={"name": "one"}).raise_for_status()
    cluster.put_away(worker, kernel)
    stored = b"".join(bytes(obstore.get(cluster.bucket, name).bytes()) for name in cluster.objects())
    assert (len(stored) > 5 * len(secret), b"hush-hush" in stored, secret[:32] in stored) == (
        True,
        False,
        False,
    )


@pytest.mark.parametrize("harm", ["flipped", "older", "missing"])
def test_an_object_that_is_not_as_it_was_written_is_refused_until_it_is_put_back(cluster, harm):
    first, second = cluster.start(), cluster.start()
    kernel, listings = first.create(), []
    for x in (1, 2):
        value(first, kernel, f"x = {x}")
        cluster.put_away(first, kernel)
        listings += cluster.sql("SELECT listing FROM placements")[0]
    first.stop()
    name = listings[1] if harm == "older" else listings[1].replace("listing", "0")
    original = bytes(obstore.get(cluster.bucket, name).bytes())
    if harm == "missing":
        obstore.delete(cluster.bucket, name)
    else:
        older = bytes(obstore.get(cluster.bucket, listings[0]).bytes())
        obstore.put(
            cluster.bucket, name, older if harm == "older" else original[:-1] + bytes([original[-1] ^ 1])
        )
    refusal = second.execute(kernel, "x")
    assert (refusal["code"], name in refusal["message"], cluster.holder(kernel)) == (
        "IntegrityError",
        True,
        None,
    )
    obstore.put(cluster.bucket, name, original)
    assert value(second, kernel, "x") == 2


def test_states_datasets_and_forks_are_stored_once_used_anywhere_and_swept_when_unneeded(cluster, tmp_path):
    first, second = (cluster.start("--store-retention=1", constants=SWEEPING) for _ in range(2))
    ada = {"token": first.tokens("create", "ada")}
    write_files(tmp_path / "data", {"a/b.txt": "hush-hush"})
    Catalog(url=first.url, **ada).add_dataset("sales", tmp_path / "data")
    with Sandbox(url=second.url, datasets=["sales"], **ada) as box:
        box.run("x = 1")
        box.save("loaded")
    with pytest.raises(errors.NotFound, match="no saved state"):
        Sandbox(url=first.url, token=first.token, start_from="loaded")
    first.http.patch("/api/states/loaded?owner=ada", json={"shared": True}).raise_for_status()
    kernels = [first.create(start_from="loaded")]
    kernels.append("/api/kernels/" + second.http.post(f"{kernels[0]}/fork").json()["id"])
    for kernel in kernels:
        cluster.put_away(first, kernel)
    Catalog(url=first.url, **ada).remove_state("loaded")
    Catalog(url=second.url, **ada).remove_dataset("sales")
    wait_for(
        lambda: len({name.split("/")[1] for name in cluster.objects("catalog")}) == 1
    )  # the dataset stays
    assert len({name.split("/")[1] for name in cluster.objects("bases")}) == 1

    third = cluster.start("--store-retention=1", constants=SWEEPING)
    first.stop(), second.stop()
    assert [value(third, kernel, "x") for kernel in kernels] == [1, 1]
    assert [path.read_text() for path in third.state_dir.glob("worker/catalog/*/tree/a/b.txt")] == [
        "hush-hush"
    ]
    assert len({os.stat(path).st_ino for path in third.state_dir.glob("worker/kernels/*/base-*")}) == 1
    for kernel in kernels:
        third.http.delete(kernel).raise_for_status()
    obstore.put(cluster.bucket, "kernels/unknown/0", b"not ours to delete")
    built = ("templates", "images", "roots", "tools")
    wait_for(
        lambda: [name for name in cluster.objects() if not name.startswith(built)] == ["kernels/unknown/0"]
    )


def test_the_sweep_spares_all_that_a_kernel_still_needs(cluster):
    first = cluster.start("--store-retention=2", constants=SWEEPING)
    kernel, choices = first.create(), random.Random(0)
    for number in range(6):
        first.http.put(f"{kernel}/files/{number}", content=choices.randbytes(MIB // 2))
        if number == 1:
            first.http.post(f"{kernel}/checkpoints", json={"name": "early"}).raise_for_status()
        first.http.post(f"{kernel}/suspend").raise_for_status()
    most = len(cluster.objects("kernels"))
    wait_for(lambda: not cluster.sql("SELECT 1 FROM batches WHERE unused_since IS NOT NULL"))
    assert len(cluster.objects("kernels")) < most
    second = cluster.start()
    first.stop()
    assert value(second, kernel, "sorted(files)") == list("012345")
    second.http.post(f"{kernel}/checkpoints/early/rollback").raise_for_status()
    assert value(second, kernel, "sorted(files)") == list("01")


def test_a_kernel_that_nobody_holds_expires(cluster):
    first, second = cluster.start(), cluster.start()
    doomed, kept = first.create(suspended_ttl=3), first.create()
    first.stop()
    wait_for(lambda: second.http.get(doomed).status_code == 404)
    assert (details(second, kept)["state"], second.has_copy(doomed)) == ("suspended", False)
    assert '"expire"' in (second.state_dir / "audit.jsonl").read_text()
