"""Saved states and datasets as a user meets them: by the command, the SDK and a kernelspec."""

import json

import pytest

from helpers import files_in, output_of, result_of, warmcell, write_files
from warmcell import Catalog, Sandbox


@pytest.fixture(autouse=True)
def _own_catalog(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("WARMCELL_STATE_DIR", str(tmp_path_factory.mktemp("state")))


def test_from_a_folder_to_a_kernel_that_has_it_loaded(where, tmp_path, caplog):
    write_files(tmp_path, {"2026/orders.csv": "shop,amount\na,1\nb,2\n"})
    flags = [f"--{name}={value}" for name, value in where.items()]
    added = warmcell("dataset", "add", "sales", tmp_path, *flags)
    assert added.stdout.startswith("Added 1 file, "), added.stderr
    with Sandbox(datasets=["sales"], **where) as box:
        box.run("import numpy, pandas; orders = pandas.read_csv('/data/sales/2026/orders.csv')")
        box.run("rng = numpy.random.default_rng()")
        assert box.save("loaded").datasets == ["sales"]
    assert "same random numbers from rng" in caplog.text
    Catalog(**where).remove_dataset("sales")
    with Sandbox(start_from="loaded", **where) as box:
        assert result_of(box, "int(orders.amount.sum())") == 3
        assert box.files.read("/data/sales/2026/orders.csv").startswith(b"shop")
    assert warmcell("run", "--start-from=loaded", "-c", "print(len(orders))", *flags).stdout == "2\n"
    assert [one["name"] for one in json.loads(warmcell("state", "list", "--json", *flags).stdout)] == [
        "loaded"
    ]
    assert warmcell("state", "remove", "loaded", *flags).returncode == 0
    assert Catalog(**where).states() == []


@pytest.mark.parametrize("by_launcher", [False, True])
def test_a_notebook_starts_from_a_state_in_its_own_project(launch, tmp_path, by_launcher):
    write_files(tmp_path, {"mine.txt": "mine"})
    Catalog().add_dataset("notes", tmp_path / "mine.txt")
    with Sandbox() as box:
        if by_launcher:
            box.restart()
        box.run("x = 7; open('saved.txt', 'w').write('saved')")
        box.save("loaded")
    _, client = launch({"start_from": "loaded", "datasets": "notes"}, by_launcher=by_launcher)
    cell = "print(x, *(open(name).read() for name in ('mine.txt', 'saved.txt', '/data/notes/mine.txt')))"
    assert output_of(client, cell) == "7 mine saved mine\n"
    output_of(client, "with open('new.txt', 'w') as file: file.write('new')")
    assert {name.rpartition("/")[2] for name in files_in(tmp_path)} - {".gitignore"} == {
        "mine.txt",
        "new.txt",
    }
