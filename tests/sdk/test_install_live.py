"""Packages that are added to a running kernel: by a caller, and by a cell's own pip."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from jupyter_client.manager import run_kernel

from fake.index import Index, make_wheel
from gateways import Gateway
from helpers import output_of, wait_for, warmcell
from warmcell import Installation, Sandbox
from warmcell.errors import GuestError, InvalidInput


@pytest.fixture(scope="module", autouse=True)
def index(template, tmp_path_factory):
    with Index(tmp_path_factory.mktemp("index")) as index, mock.patch.dict(os.environ, index.env):
        hook = {"apple.pth": "import os; os.environ['APPLE'] = 'ripe'\n"}
        index.add("apple", "1.0", hook, requires=["pear", "numpy", "plum; extra == 'more'"], command="apple")
        index.add("pear", "1.0", {"pear/old/__init__.py": ""}, command="pear")
        index.add("pear", "2.0")
        index.add("plum", "1.0")
        index.add("fig", "1.0")
        index.add("numpy", "0.1")
        index.add("quince", "1.0", requires=["numpy<1"])
        yield index


@pytest.fixture(scope="module")
def gateway(index, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), "--pip-allow", "apple") as running:
        yield running


def test_a_package_arrives_beside_the_variables_and_lasts(box):
    box.run("kept = 7")
    assert box.install("apple") == Installation({"apple": "1.0", "pear": "2.0"})
    look = "import os, apple, pear; pear.version, os.environ['APPLE']"
    first = box.run(f"{look}, kept")
    assert (first.text, first.files, box.files.list()) == ("('2.0', 'ripe', 7)", [], [])
    assert box.install("apple", "numpy") == Installation()
    box.suspend()
    with box.fork() as child:
        assert child.install("apple[more]").installed == {"plum": "1.0"}
        child.restart()
        assert child.run(f"import plum; {look}").text == "('2.0', 'ripe')"
        assert child.shell("apple").stdout == "apple 1.0\n"
    assert box.run("import plum").error.name == "ModuleNotFoundError"


def test_a_replaced_package_goes_whole_and_asks_for_a_restart_if_it_was_imported(caplog):
    with Sandbox() as box:
        box.install("pear==2.0")
        assert box.install("pear==1.0") == Installation({"pear": "1.0"}, {"pear": "2.0"})
        assert box.run("import pear.old; pear.version").text == "'1.0'"
        assert box.install("pear>1").needs_restart == ["pear"]
        assert "already imported pear 1.0: restart it to use 2.0" in caplog.text
        assert box.shell("cd ~/.local; find . -name old -o -name 'pear-1*' -o -path ./bin/pear").stdout == ""
        box.restart()
        assert box.run("import pear; pear.version").text == "'2.0'"


def test_an_install_that_fails_changes_nothing():
    with Sandbox() as box:
        box.install("pear==1.0")
        listing = "cd ~/.local; find . | sort"
        before = box.shell(listing).stdout
        with pytest.raises(InvalidInput, match=r"replace numpy .* with 0\.1.*image add fig quince"):
            box.install("fig", "quince")
        box.shell("chmod a-w ~/.local/bin")  # so that it fails after the first files have moved
        with pytest.raises(GuestError, match=r"nothing was installed.*Permission denied"):
            box.install("fig", "pear==2.0")
        box.shell("chmod u+w ~/.local/bin")
        assert box.shell(listing).stdout == before
        box.shell("rm -r .warmcell-packages")
        assert box.install("pear").installed == {"pear": "2.0"}
        assert box.run("import pear; pear.version").text == "'2.0'"


def test_pip_fetches_nothing_by_default_and_keeps_a_wheel_of_the_cells_own(index, tmp_path):
    with Sandbox() as box:
        index.requests.clear()
        assert "    warmcell image add 'fig>=1'\n" in box.run("%pip install -q numpy 'fig>=1'").stderr
        for encoding in ("utf-8-sig", "utf-16"):
            box.files.write("list.txt", "numpy\r\nfig  # a fruit\r\n".encode(encoding))
            assert "    warmcell image add fig\n" in box.run("%pip install -r list.txt").stderr
        assert index.requests == []
        box.files.upload(wheel := make_wheel(tmp_path, "own", "3", command="own"))
        box.shell("mkdir ~/.local/bin; echo 'echo mine' > ~/.local/bin/mine; chmod +x ~/.local/bin/mine")
        assert "Successfully installed own" in box.run(f"%pip install {wheel.name}").stdout
        box.restart()
        assert box.run("import own; own.version").text == "'3'"
        lines = box.shell("own; mine; pip freeze").stdout.splitlines()
        assert lines[:2] == ["own 3", "mine"]
        assert {"own", "numpy", "ipykernel"} <= {line.split("==")[0].split()[0] for line in lines}


def test_with_pip_allow_a_cell_installs_even_across_a_suspend_and_can_be_interrupted(index):
    with Sandbox(pip_allow="*") as box, ThreadPoolExecutor() as pool:

        def held(cell):
            index.is_open.clear()
            index.requests.clear()
            running = pool.submit(box.run, cell)
            wait_for(lambda: index.requests)
            return running

        try:
            running = held("%pip install fig")
            box.interrupt()
            assert running.result().error.name == "KeyboardInterrupt"
            running = held("%pip install pear==1.0\nimport pear; pear.version")
            box.suspend()
        finally:
            index.is_open.set()
        box.resume()
        assert (running.result().stdout, running.result().text) == (
            "Successfully installed pear-1.0\n",
            "'1.0'",
        )
        assert box.run("!pip install -U plum").stdout.strip() == "Successfully installed plum-1.0"
        assert box.shell("pip uninstall -qy pear; ls ~/.local/bin").stdout == ""
        assert box.run("import fig").error.name == "ModuleNotFoundError"


def test_a_gateway_allows_some_names_and_gives_the_command_for_the_rest(gateway):
    with Sandbox(url=gateway.url, token=gateway.token) as box:
        assert box.shell("pip install apple && apple").stdout.endswith("\napple 1.0\n")
        *_, command = box.run("%pip install 'apple[more]' fig").stderr.splitlines()
        assert command.split() == ["warmcell", "install", box.id, "'apple[more]'", "fig"]
        access = {"WARMCELL_URL": gateway.url, "WARMCELL_TOKEN": gateway.token}
        assert warmcell("install", box.id[:8], "fig", env=access).stdout == "Successfully installed fig-1.0\n"
        assert box.run("import fig; fig.version").text == "'1.0'"
    entries = map(json.loads, (gateway.state_dir / "audit.jsonl").read_text().splitlines())
    assert [
        (entry["action"], entry["packages"], entry.get("outcome"))
        for entry in entries
        if entry["kernel"] == box.id and "packages" in entry
    ] == [
        ("pip install", ["apple"], "installed"),
        ("pip install", ["apple[more]", "fig"], "refused"),
        ("install", ["fig"], None),
    ]


@pytest.mark.parametrize("way", ["provisioner", "launcher", "remote"])
def test_a_notebook_installs_and_its_folder_gets_none_of_it(way, request, tmp_path, monkeypatch):
    monkeypatch.setenv("WARMCELL_WORKSPACE", "write")
    name = "warmcell"
    if way == "remote":
        monkeypatch.setenv("WARMCELL_URL", request.getfixturevalue("gateway").url)
        monkeypatch.setenv("WARMCELL_TOKEN", request.getfixturevalue("gateway").token)
    else:
        monkeypatch.setenv("WARMCELL_PIP_ALLOW", "Apple")
    if way == "launcher":
        name = "launched"
        warmcell("kernelspec", "install", "--name", name, check=True)
    with run_kernel(kernel_name=name, cwd=str(tmp_path)) as client:
        output_of(client, "%pip install apple\nimport apple; open('seen', 'w').write(apple.version)")
        wait_for((tmp_path / "seen").exists)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("seen", "1.0")]


def test_a_kernel_that_keeps_its_home_keeps_its_packages_there_too(gateway):
    def shell(kernel, command):
        return gateway.http.post(f"{kernel}/commands", json={"command": command}).json()["stdout"]

    with gateway.kernel(keep_home=True) as kernel:
        assert "Successfully installed" in shell(kernel, "echo kept > ~/note; pip install apple")
        assert gateway.http.post(f"{kernel}/save", json={"name": "orchard"}).status_code == 201
        gateway.http.post(f"{kernel}/restart")
        with gateway.kernel(start_from="orchard") as copy:
            gateway.http.post(f"{copy}/restart")
            for one in (kernel, copy):
                assert shell(one, "bash -lc apple; cat ~/note /workspace/note") == "apple 1.0\nkept\nkept\n"
                assert gateway.execute(one, "import apple, os; os.getcwd()")["text"] == "'/home/user'"
