"""A new user with no privileges installs the wheel, far from the checkout, and builds from nothing."""

import json
import mmap
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from gateways import Gateway
from helpers import ROOT

pytestmark = pytest.mark.timeout(900)

CANARY = os.urandom(16).hex()
STRANGER = 54321


class User:
    def __init__(self, folder):
        self.folder, self.home = folder, folder / "home"
        self.as_user = {"user": STRANGER, "group": STRANGER, "extra_groups": []} if os.geteuid() == 0 else {}
        inherited = {
            name: text
            for name, text in os.environ.items()
            if not name.startswith(("WARMCELL_", "PYTHON", "XDG_"))
        }
        ours = {"HOME": str(folder), "WARMCELL_HOME": str(self.home), "WARMCELL_IMAGE": "small"}
        self.env = (
            inherited | ours | {"PATH": "/usr/bin:/bin", "WARMCELL_MEMORY_MIB": "512", "API_KEY": CANARY}
        )

    def warmcell(self, *arguments, status=0):
        command = [self.folder / "env/bin/warmcell", *arguments]
        result = subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, text=True, **self.as_user
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr


@pytest.fixture(scope="module")
def user():
    with tempfile.TemporaryDirectory() as name:
        new = User(folder := Path(name))
        python = "/usr/bin/python3" if new.as_user else sys.executable  # root's own may be out of reach
        for command in (
            ["build", "--wheel", "--out-dir", "dist", ROOT],
            ["venv", "--python", python, "env"],
            [
                "pip",
                "install",
                "--python",
                "env",
                "--link-mode=copy",
                "--requirements",
                ROOT / "requirements/run.txt",
            ],
            ["pip", "install", "--python", "env", "--find-links", "dist", "--no-index", "warmcell"],
        ):
            subprocess.run([sys.executable, "-m", "uv", "--quiet", *command], cwd=folder, check=True)
        shutil.copy(ROOT / "tests/small.toml", folder)
        if new.as_user:
            os.chown(folder, STRANGER, STRANGER)
        new.first_build = new.warmcell("image", "build", "--recipe", "small.toml")
        assert "Fetching Debian" in new.first_build
        yield new


def test_run(user):
    assert user.warmcell("run", "-c", "import os; print(os.getcwd())") == "/workspace\n"
    assert user.home.stat().st_uid != 0


def test_the_wheel_has_the_kernelspec_and_only_our_names(user):
    [record] = user.folder.glob("env/lib/*/site-packages/warmcell-*/RECORD")
    paths = [line.partition(",")[0] for line in record.read_text().splitlines()]
    assert all(
        "warmcell"
        in path.removeprefix("../../../bin/").removeprefix("../../../share/jupyter/kernels/").split("/")[0]
        for path in paths
    )
    assert (user.folder / "env/share/jupyter/kernels/warmcell/kernel.json").exists()
    assert list(user.folder.glob("env/lib/*/site-packages/warmcell_frontend/index.html"))


def test_doctor(user):
    report = json.loads(user.warmcell("doctor", "--json"))
    checks = {check["name"]: check for check in report["checks"]}
    assert (report["ok"], checks["jail"]["status"], checks["image"]["status"]) == (True, "ok", "ok")
    assert report["accelerator"] in checks["backend"]["detail"]
    mentions = [
        text.count('`backend = "gvisor"`')
        for text in (user.first_build, *(c["detail"] for c in report["checks"]))
    ]
    assert (mentions[0], sum(mentions[1:])) == ((1, 1) if report["accelerator"] == "tcg" else (0, 0))
    if user.as_user:
        assert (checks["cgroups"]["status"], "Delegate=yes" in checks["cgroups"]["detail"]) == ("warn", True)


@pytest.mark.parametrize("backend", ["auto", "gvisor"])
def test_verify_passes(user, backend):
    user.warmcell("image", "build", "--backend", backend)
    report = json.loads(user.warmcell("verify", "--json", "--backend", backend))
    assert (report["backend"] == "gvisor") == (backend == "gvisor")
    assert report["checks"][-1]["status"] == "warn" or not user.as_user  # that there are no caps
    assert [check["name"] for check in report["checks"] if check["status"] == "ok"][:13] == [
        *("network", "dns", "host files", "host environment", "namespaces", "kernel modules", "fork bomb"),
        *("memory", "disk", "cpu timeout", "leftovers", "vmm jail", "clones"),
    ]


def test_no_secret_of_the_builders_is_in_the_image_or_the_template(user):
    def holders(secret):
        found = set()
        for path in (
            path for kind in ("roots", "images", "templates") for path in user.home.glob(f"{kind}/*/*")
        ):
            if path.is_file():
                with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
                    found |= {path.name} if content.find(secret) >= 0 else set()
        return found

    assert {"memory", "initrd"} <= holders(b"PYTHONPATH=/run/warmcell")
    assert holders(CANARY.encode()) == holders((user.home / "key").read_bytes()[-32:]) == set()


def test_a_suspended_kernel_outlives_the_removal_of_its_image(user):
    def gateway():
        program = [user.folder / "env/bin/warmcell"]
        return Gateway(
            user.folder, program=program, launch={"env": user.env, "cwd": user.folder, **user.as_user}
        )

    with gateway() as first:
        first.execute(kernel := first.create(), "x = 7")
    templates = list(user.home.glob("templates/*/memory"))
    user.warmcell("image", "remove", "small")
    [template] = filter(Path.exists, templates)
    (user.folder / "other.toml").write_text("name = 'small'\npython = ['numpy']")
    user.warmcell("image", "build", "--recipe", "other.toml")
    assert user.warmcell("image", "prune") == "Freed 0 MiB.\n"
    with gateway() as second:
        assert second.execute(kernel, "x")["text"] == "7"
        second.http.delete(kernel)
    user.warmcell("image", "prune")
    assert not template.exists()


def test_list_prune_and_remove(user):
    assert "512 MiB" in user.warmcell("image", "list").partition("small")[2]
    assert user.warmcell("image", "prune") == "Freed 0 MiB.\n"
    assert user.warmcell("image", "remove", "small") != "Freed 0 MiB.\n"
    assert list(user.home.glob("templates/*/memory")) == []
    assert "no image named 'small'" in user.warmcell("run", "-c", "1", status=1)
