"""A notebook in a project: what it reads, what later kernels read, and what it is told."""

import asyncio
import os
import shutil

import pytest

from helpers import failure_of, files_in, next_output, output_of, wait_for, warmcell, write_files
from warmcell._util import portal
from warmcell.models import Project as Place

USERS = {
    "data/s.csv": "n\n1\n2\n",
    "src/mylib.py": "answer = 42",
    "notebooks/state.txt": "old",
    "notebooks/run.sh": "#!/bin/sh\necho ran",
    ".env": "KEY=secret",
}
only_here = pytest.mark.parametrize("begin", ["provisioner"], indirect=True)


@pytest.fixture
def project(tmp_path):
    write_files(root := tmp_path / "my projé", USERS)
    (root / ".git").mkdir()
    (root / "notebooks/run.sh").chmod(0o755)
    return root


@pytest.fixture
def notebooks(project):
    return project / "notebooks"


def read(client, name):
    return output_of(client, f"import os; print(os.path.exists({name!r}) and open({name!r}).read(), end='')")


def test_every_way_to_a_projects_files_works(begin, project, notebooks, monkeypatch):
    (notebooks / "data").symlink_to("../data")
    (notebooks / "absolute").symlink_to(project / "data/s.csv")
    monkeypatch.setenv("TZ", "Asia/Kathmandu")
    monkeypatch.setenv("CHOSEN", "yes")
    monkeypatch.setenv("OTHER", "no")
    manager, client = begin(notebooks, pass_env="CHOSEN,UNSET")
    paths = ["../data/s.csv", "data/s.csv", "absolute", f"{project}/data/s.csv", "/workspace/data/s.csv"]
    code = f"""
import os, sys, time, pandas as pd
sys.path.append("../src"); import mylib
print([int(pd.read_csv(path).n.sum()) for path in {paths}], mylib.answer, open("/workspace/state.txt").read())
print(os.getcwd(), sorted(os.listdir("..")), time.strftime("%z"), *map(os.getenv, ["CHOSEN", "OTHER"]))
print(*get_ipython().getoutput("./run.sh"))
"""
    expected = f"[3, 3, 3, 3, 3] 42 old\n{notebooks} ['data', 'notebooks', 'src'] +0545 yes None\nran\n"
    assert output_of(client, code) == expected
    manager.restart_kernel()
    client.wait_for_ready()
    assert output_of(client, code) == expected
    assert not list(project.rglob("warmcell-out"))


def test_later_kernels_read_and_update_what_was_saved(begin, project, notebooks):
    step = """
import sqlite3, pandas as pd
print(open("state.txt").read())
open("state.txt", "w").write("new{0}")
pd.DataFrame(dict(n=[{0}])).to_csv("../data/clean.csv", index=False)
with open("log", "a") as log: log.write("line{0} ")
with sqlite3.connect("/workspace/runs.db") as db:
    db.executescript("create table if not exists t (n); insert into t values ({0})")
print(db.execute("select n from t").fetchall())
"""
    first, second = (begin(notebooks)[1] for _ in range(2))
    *printed, notice = output_of(first, step.format(1)).splitlines()
    assert printed == ["old", "[(1,)]"]
    assert all(
        part in notice for part in ("warmcell-out", "warmcell changes --apply", '`workspace = "write"`')
    )
    assert output_of(second, step.format(2)).splitlines()[:2] == ["new1", "[(1,), (2,)]"]
    assert output_of(first, step.format(3)) == "new2\n[(1,), (2,), (3,)]\n"
    (notebooks / "warmcell-out/runs.db").unlink()
    assert files_in(project) == USERS | {
        "notebooks/warmcell-out/state.txt": "new3",
        "notebooks/warmcell-out/log": "line1 line2 line3 ",
        "warmcell-out/data/clean.csv": "n\n3\n",
    }
    assert read(begin(project)[1], "notebooks/state.txt") == "new3"


@only_here
def test_files_that_stay_open_follow_another_kernels_writes(begin, notebooks):
    clients = [begin(notebooks)[1] for _ in range(2)]
    for client in clients:
        output_of(
            client,
            "import sqlite3; log = open('log', 'a', buffering=1); db = sqlite3.connect('runs.db')\n"
            "db.executescript('create table if not exists t (n)')",
        )
    for n in range(4):
        code = f"print({n}, file=log); db.executescript('insert into t values ({n})')\n"
        told = output_of(clients[n % 2], code + "print(*db.execute('select count(*) from t').fetchone())")
        assert told.splitlines()[0] == str(n + 1)
    assert sorted(os.listdir(notebooks / "warmcell-out")) == ["log", "runs.db"]
    assert (notebooks / "warmcell-out/log").read_text() == "0\n1\n2\n3\n"


@only_here
def test_a_file_that_was_left_open_hides_no_change(begin, notebooks):
    _, client = begin(notebooks)
    output_of(client, "open('own', 'w').write('kernel'); left = [open('own'), open('state.txt')]")
    for name, path in {"state.txt": notebooks / "state.txt", "own": notebooks / "warmcell-out/own"}.items():
        for content in ("a longer text", "short"):
            path.write_text(content)
            assert read(client, name) == content
    path.unlink()
    assert read(client, "own") == "False"
    path.write_text("again")
    assert (read(client, "own"), path.read_text()) == ("again", "again")


def test_edits_and_removals_on_the_host_win_on_either_layer(begin, notebooks):
    _, client = begin(notebooks)
    original, saved = notebooks / "state.txt", notebooks / "warmcell-out/state.txt"
    for change, then in [
        (lambda: saved.write_text("edited copy"), "edited copy"),
        (saved.unlink, "old"),
        (lambda: original.write_text("edited original"), "edited original"),
        (original.unlink, "False"),
    ]:
        output_of(client, "open('state.txt', 'w').write('kernel')")
        assert saved.read_text() == read(client, "state.txt") == "kernel"
        change()
        assert read(client, "state.txt") == then

    original.write_text("first")
    output_of(client, "os.remove('state.txt')")
    assert (read(client, "state.txt"), original.read_text()) == ("False", "first")
    original.write_text("second")
    assert read(client, "state.txt") == "second"


@only_here
def test_what_a_kernel_renames_or_removes_is_gone_for_the_next(begin, project, notebooks):
    first, second = (begin(notebooks)[1] for _ in range(2))
    output_of(first, "!mkdir -p out/deep; echo -n 1 | tee out/a out/deep/b part gone")
    listing = "!find . -type f -not -path './warmcell-out/*' | sort | xargs"
    assert output_of(second, listing).strip() == "./gone ./out/a ./out/deep/b ./part ./run.sh ./state.txt"
    output_of(second, "!rm -r out gone ../data; mkdir out; echo -n 2 >out/c; mv part whole")
    assert files_in(project) == USERS | {
        "notebooks/warmcell-out/out/c": "2",
        "notebooks/warmcell-out/whole": "1",
    }
    assert output_of(first, listing).strip() == "./out/c ./run.sh ./state.txt ./whole"
    assert read(first, "../data/s.csv") == USERS["data/s.csv"]


@only_here
@pytest.mark.parametrize("workspace", ["read", "write"])
def test_folders_are_handed_on_and_may_change_places_with_files(begin, project, notebooks, workspace):
    first, second = (begin(notebooks, workspace=workspace)[1] for _ in range(2))
    told = output_of(first, "!mkdir -p ../results/empty d; echo -n 1 | tee d/p z; ln -s z link")
    assert "link stays in this kernel" in told
    output_of(second, "open('../results/empty/x', 'w').write('x')")
    assert "warmcell" not in output_of(first, "!rm -r d z; echo -n 2 >d; mkdir z; echo -n 3 >z/p")
    assert [read(second, name) for name in ("d", "z/p", "../results/empty/x")] == ["2", "3", "x"]
    output_of(first, "!rm -r ../results")
    assert list(project.rglob("results")) == []


@only_here
def test_a_removal_of_the_users_folder_is_owned_up_to_and_hides_no_later_result(begin, notebooks):
    first, second = (begin(notebooks)[1] for _ in range(2))
    assert "data is yours, so it stays on the host" in output_of(first, "!rm -r ../data")
    assert read(first, "../data/s.csv") == "False"
    output_of(second, "open('../data/new', 'w').write('n')")
    assert read(first, "../data/new") == "n"
    output_of(first, "!rm -r ../data; mkdir ../data; touch ../data/only")
    assert output_of(first, "print(os.listdir('../data'))") == "['only']\n"


@only_here
def test_a_write_that_keeps_size_and_time_comes_back(begin, notebooks):
    manager, client = begin(notebooks)
    saved = notebooks / "warmcell-out/t"
    for content in ("111", "222"):
        output_of(client, f"!echo -n {content} >t; touch -d @9 t")
        assert saved.read_text() == content
    before = saved.stat()
    manager.restart_kernel()
    assert (read(client, "t"), saved.stat().st_ino) == ("222", before.st_ino)


@only_here
def test_queued_cells_are_not_left_to_read_an_old_version_unawares(begin, notebooks):
    manager, client = begin(notebooks)
    output_of(client, "open('q', 'w').write('kernel')")
    client.execute("input()", allow_stdin=True)
    client.get_stdin_msg()
    client.execute("open('q').read()")
    (notebooks / "warmcell-out/q").write_text("edited")
    wait_for(lambda: len(manager.provisioner.bridged._sharing._cells) == 2)
    client.input("")
    assert "q has changed on the host" in next_output(client, "stream")["content"]["text"]
    next_output(client, "execute_result")


@only_here
def test_two_kernels_that_write_one_file_at_once_lose_no_version(begin, notebooks):
    slow, quick = (begin(notebooks)[1] for _ in range(2))
    slow.execute("open('result', 'w').write('slow'); input()", allow_stdin=True)
    slow.get_stdin_msg()
    output_of(quick, "open('result', 'w').write('quick')")
    slow.input("")
    wait_for((notebooks / "warmcell-out/result-2").exists)
    while "saved as notebooks/warmcell-out/result-2" not in slow.get_iopub_msg()["content"].get("text", ""):
        pass
    assert files_in(notebooks / "warmcell-out") == {"result": "quick", "result-2": "slow"}
    assert read(slow, "result") == "quick"


@only_here
def test_a_folder_that_is_renamed_is_followed(begin, project, notebooks, tmp_path):
    _, client = begin(notebooks)
    assert read(client, "state.txt") == "old"
    renamed = notebooks.rename(project / "analysis")
    told = output_of(client, "print(open('run.sh').read()[-3:]); open('new', 'w').write('n')")
    assert (told.splitlines()[0], f"is now {renamed}" in told) == ("ran", True)
    assert ((renamed / "warmcell-out/new").read_text(), notebooks.exists()) == ("n", False)

    shutil.move(renamed, tmp_path / "away")
    assert "has been moved or removed" in output_of(client, "open('late', 'w').write('l')")
    assert sorted(os.listdir(project)) == [".env", ".git", "data", "src"]
    shutil.move(tmp_path / "away", renamed)
    output_of(client, "pass")
    assert (renamed / "warmcell-out/late").read_text() == "l"


@only_here
def test_a_project_in_a_read_only_part_of_the_guest_lasts_through_a_sleep(begin, notebooks, monkeypatch):
    for root in ("/Users/ada/proj", "/usr/src/proj", "/usr/lib"):
        monkeypatch.setattr("warmcell.jupyter.share.relay.models.Project", _shown_at(root))
        manager, client = begin(notebooks)
        handle = manager.provisioner.bridged.handle
        asyncio.run(portal.call(handle.suspend()))
        place = "/mnt/project" if root == "/usr/lib" else root
        code = f"import os, sqlite3; print(os.getcwd(), open('{place}/src/mylib.py').read())\n!./run.sh"
        assert output_of(client, code).splitlines() == [f"{place}/notebooks answer = 42", "ran"]
        manager.shutdown_kernel()


@only_here
def test_a_project_whose_path_is_not_utf8_is_shared_too(begin, project):
    root = project.rename(project.with_name(os.fsdecode(b"caf\xe9")))
    _, client = begin(root / "notebooks")
    assert output_of(client, "!pwd; cat ../src/mylib.py").split() == [
        "/mnt/project/notebooks",
        "answer",
        "=",
        "42",
    ]


def _shown_at(root):
    return lambda _, notebook_folder: Place(root, notebook_folder)


def test_an_overwrite_in_place_can_be_undone(begin, project, notebooks):
    _, client = begin(notebooks, workspace="write")
    for content in ("first", "second"):
        output_of(client, f"!echo -n {content} | tee state.txt ../data/s.csv")
    assert files_in(project) == USERS | {"notebooks/state.txt": "second", "data/s.csv": "second"}
    assert warmcell("changes", "--undo", cwd=notebooks).returncode == 0
    assert files_in(project).items() > USERS.items()
    assert read(client, "state.txt") == "old"


@only_here
def test_only_the_notebooks_folder_is_shared_if_the_setting_says_so(begin, notebooks):
    _, client = begin(notebooks, project_root="notebook")
    assert (read(client, "state.txt"), read(client, "../data/s.csv")) == ("old", "False")


@only_here
def test_a_failure_that_the_sandbox_causes_is_explained(begin, project, notebooks, tmp_path):
    (tmp_path / "there").touch()
    (notebooks / "link").symlink_to(tmp_path / "there")
    _, client = begin(notebooks)

    def explanation(code):
        lines = failure_of(client, code).splitlines()
        return "".join(line for line in lines if line.startswith("warmcell: "))

    assert "`pass_env`" in explanation("open('../.env')") == explanation("open('../.absent')")
    assert "`project_root`" in explanation("open('../../there')") == explanation("open('../../absent')")
    output_of(client, "import duckdb, numpy as np, pandas as pd, polars as pl")
    for use in ("np.loadtxt", "pd.read_json", "pd.DataFrame().to_csv", "pl.read_csv", "duckdb.read_csv"):
        assert "`project_root`" in explanation(f"{use}('/elsewhere/x.json')"), use
    assert "link is a link that leads out" in explanation("open('link')")
    assert "`shutil.move`" in explanation("import os; os.rename('../src', '../lib')")
    assert "no network" in explanation("import urllib.request as r; r.urlopen('http://data.invalid/x.csv')")
    assert "`%pip install`" in explanation("import not_in_the_image")
    assert explanation("open('mistyped.csv')") == explanation("1 / 0") == ""
    assert "hidden files are never saved" in output_of(client, "open('.gitignore', 'w').write('x')")


@only_here
def test_a_shell_runs_the_projects_scripts(begin, project, notebooks):
    write_files(project, {"src/tool": "#!/usr/bin/env python3\nimport sys; print(sys.argv); sys.exit(3)"})
    (project / "src/tool").chmod(0o755)
    _, client = begin(notebooks)
    script = "./run.sh | tr a-z A-Z; cd ../src; ./tool 'a b'; echo $?; "
    script += "./mylib.py 2>/dev/null; echo $? x/y; echo $_"
    assert output_of(client, f"%%bash\n{script}") == "RAN\n['./tool', 'a b']\n3\n126 x/y\nx/y\n"


@only_here
def test_mapping_a_file_works_or_is_explained(begin, notebooks, template):
    _, client = begin(notebooks)
    cells = {
        "import numpy as np; np.memmap('m', mode='w+', shape=4)[:] = 7": "Copy the file to /tmp",
        "import sqlite3; db = sqlite3.connect('w.db')\n"
        "db.executescript('pragma journal_mode = wal; create table t (n)')": "locking_mode = EXCLUSIVE",
    }
    cells["import polars as pl; pl.read_csv('../data/s.csv')"] = "Copy the file to /tmp"
    cells["import subprocess; subprocess.run('./run.sh')"] = "Name the script's interpreter"
    for code, way_round in cells.items():
        if template.backend.name == "gvisor":
            assert way_round in failure_of(client, code)
        else:
            output_of(client, code)
    output_of(
        client,
        "db.close(); db = sqlite3.connect('x.db'); db.executescript("
        "'pragma locking_mode = exclusive; pragma journal_mode = wal; create table t (n)'); db.close()",
    )
    assert (notebooks / "warmcell-out/x.db").stat().st_size > 0
