"""Setting a cluster up, importing a host into it, and changing its key."""

import os

import pytest

import fake
from clusters import details, value
from doors.test_ports import visit
from gateways import Gateway, Server
from helpers import write_files
from listeners import free_port
from warmcell import Catalog
from warmcell.storage import schema


def refusal(cluster, *arguments, **env):
    result = cluster.attempt(*arguments, **env)
    assert (result.returncode, "Traceback" in result.stderr, "hush" in result.stderr) == (1, False, False), (
        result
    )
    return result.stderr


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"WARMCELL_STORE_URL": ""}, "also needs --store-url"),
        ({"WARMCELL_STORE_URL": "gs://bucket"}, "like s3://BUCKET/PREFIX"),
        ({"WARMCELL_STORE_URL": "s3://no-such-bucket"}, "check `store_url`"),
        ({"AWS_SECRET_ACCESS_KEY": "hush"}, "AWS_* variables"),
        (
            {"WARMCELL_DATABASE_URL": f"postgresql://ada:hush@127.0.0.1:{free_port()}/x"},
            "check `database_url`",
        ),
        ({"WARMCELL_DATABASE_URL": "postgresql://ada:hush%zz@127.0.0.1/x"}, "percent-encode"),
        ({"WARMCELL_DATABASE_URL": "mysql://ada:hush@127.0.0.1/x"}, "like postgresql://"),
        ({"WARMCELL_HOST_KEY": "hush"}, "warmcell cluster key"),
    ],
)
def test_a_wrong_setting_is_named_and_no_secret_is_shown(cluster, env, words):
    assert words in refusal(cluster, "serve", "--port=0", "--advertise-url=http://127.0.0.1:1", **env)


def test_a_worker_starts_on_a_database_that_a_later_release_has_added_to(cluster):
    cluster.run("token", "list")
    assert cluster.sql("SELECT count(*) FROM migrations") == [(len(schema.MIGRATIONS),)]
    cluster.sql("INSERT INTO migrations SELECT max(number) + 1 FROM migrations")
    for table in (
        "placements",
        "workers",
        "trees",
        "tokens",
        "kernels",
        "batches",
        "entries",
        "needs",
        "labels",
    ):
        cluster.sql(f"ALTER TABLE {table} ADD COLUMN later TEXT")
    worker = cluster.start()
    kernel = (ada := worker.owner("ada")).create(labels={"a": "b"})
    assert ada.http.post(f"{kernel}/save", json={"name": "s"}).status_code == 201


def test_a_copy_of_a_running_workers_folder_is_refused(cluster, tmp_path):
    worker = cluster.start()
    (tmp_path / "copy/worker").mkdir(parents=True)
    (tmp_path / "copy/worker/worker-id").write_text(worker.id)
    flags = "--port=0", "--advertise-url=http://127.0.0.1:1", f"--state-dir={tmp_path / 'copy'}"
    assert "a copy of this state folder" in refusal(cluster, "serve", *flags)
    assert cluster.sql("SELECT id FROM workers") == [(worker.id,)]


def test_the_key_is_rotated_with_every_kernel_in_use(cluster):
    old, new = cluster.key, cluster.run("cluster", "key")
    first = cluster.start(token="hush")
    value(first, kernel := first.create(env={"KEY": "k"}), "x = 1")
    first.http.post(f"{kernel}/save", json={"name": "loaded"}).raise_for_status()
    assert "another host key" in refusal(cluster, "cluster", "rotate", WARMCELL_HOST_KEY=new)

    second = cluster.start(token="hush", key=f"{old},{new}")
    first.stop()
    third = cluster.start(token="hush", key=f"{new},{old}")
    value(second, later := third.create(), "x = 2")
    link = third.http.post(f"{(gone := third.create())}/ports/80/previews").json()["url"]
    third.http.delete(gone)
    assert (value(third, kernel, "x"), visit(second, link).status_code) == (1, 404)  # and not 403
    second.stop()
    assert not cluster.run("cluster", "rotate", WARMCELL_HOST_KEY=f"{new},{old}").startswith("0 ")
    third.stop()

    last = cluster.start(token="hush", key=new, folder=third.folder)
    kernels = kernel, later, last.create(start_from="loaded")
    assert ([value(last, one, "x") for one in kernels], value(last, kernel, "env['KEY']")) == ([1, 2, 1], "k")
    assert "another host key" in refusal(cluster, "cluster", "rotate", WARMCELL_HOST_KEY=old)


def test_a_single_host_is_imported_whole_and_only_once(cluster, tmp_path):
    write_files(tmp_path / "data", {"a.txt": "a"})
    (folder := tmp_path / "single").mkdir()
    launch = {"env": os.environ | {"WARMCELL_HOME": str(cluster.folder / "home")}}
    command = "cluster", "import", f"--state-dir={folder / 'state'}"
    with Gateway(folder, program=fake.WARMCELL, launch=launch) as single:
        ada = single.owner("ada")
        Catalog(url=single.url, token=ada.token).add_dataset("sales", tmp_path / "data")
        kernel = ada.create(alias="mine", labels={"a": "b"}, env={"KEY": "k"}, datasets=["sales"])
        value(ada, kernel, "x = 1; files['f'] = b'kept'")
        ada.http.post(f"{kernel}/checkpoints", json={"name": "one"}).raise_for_status()
        ada.http.post(f"{kernel}/save", json={"name": "loaded"}).raise_for_status()
        single.http.patch("/api/states/loaded?owner=ada", json={"shared": True}).raise_for_status()
        value(ada, kernel, "x = 2")
        session = ada.http.post(
            "/api/sessions", json={"path": "a.ipynb", "kernel": {"id": kernel[13:]}}
        ).json()
        clash = ada.create(alias="taken")
        assert "another gateway is using" in refusal(cluster, *command)

    worker = cluster.start()
    taken = worker.owner("ada").create(alias="taken")
    assert f"kernel {clash[13:]}: another kernel is already named 'taken'" in refusal(cluster, *command)
    worker.http.delete(taken).raise_for_status()
    assert cluster.run(*command) == "kernels: 1, saved states and datasets: 0, tokens: 0"

    ada = Server(worker.url, ada.token)
    assert value(ada, kernel, "x, files, env['KEY']") == (2, {"f": b"kept"}, "k")
    assert [details(ada, kernel)[name] for name in ("alias", "labels", "datasets")] == [
        "mine",
        {"a": "b"},
        ["sales"],
    ]
    assert [one["id"] for one in ada.http.get("/api/sessions").json()] == [session["id"]]
    ada.http.post(f"{kernel}/checkpoints/one/rollback").raise_for_status()
    assert (value(ada, kernel, "x"), value(worker, worker.create(start_from="loaded"), "x")) == (1, 1)
    with Gateway(folder, program=fake.WARMCELL, launch=launch) as single:
        assert single.http.get("/api/kernels").json() == []
