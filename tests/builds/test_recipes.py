"""Building an image from a recipe, and what the build checks."""

import json
import shutil
import tomllib
import zipfile

import pytest

from gateways import Gateway
from helpers import warmcell
from warmcell import Sandbox, errors

pytestmark = pytest.mark.timeout(900)

RECIPE = """
name = "lab"
debian = ["jq"]
python = ["numpy"]
preload = ["shop"]
files = {"/usr/local/lib/python3.13/dist-packages/shop.py" = "shop.py", "/opt/data" = "data"}
shared_generators = ["shop.fixed"]
size = {memory_mib = 384, disk_mib = 64}

[hooks]
ready = "import os, shop; note = shop.events.append"
validate = "import shop; assert shop.events == ['clone']"
on_clone = "shop.dice.seed(); shop.Model.noise = shop.default_rng(); note('clone')"
on_suspend = "assert not os.path.exists('/tmp/busy'), 'not now'; note('suspend')"
on_resume = "note('resume')"
"""
SHOP = """
import random
from numpy.random import default_rng
API_KEY = "hunter2hunter2"
events, dice, fixed = [], random.Random(), random.Random(0)
class Model:
    noise = default_rng()
"""


class Lab:
    def __init__(self, folder):
        self.folder, self.home = folder, folder / "home"

    def warmcell(self, *arguments):
        return warmcell(*arguments, env={"WARMCELL_HOME": str(self.home)}, cwd=self.folder)

    def build(self, recipe, backend="gvisor"):
        """What a build checks is the same on every backend, and this one is quick."""
        (self.folder / "recipe.toml").write_text(recipe)
        return self.warmcell("image", "build", "--recipe", "recipe.toml", "--backend", backend)

    def sandbox(self, image="lab"):
        return Sandbox(home=self.home, image=image)


@pytest.fixture(scope="module")
def lab(template, tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("lab"))
    shutil.copytree(template.image.tools.path.parent, lab.home / "tools", symlinks=True)  # to save a download
    shutil.copy(template.home / "key", lab.home)
    (lab.folder / "data").mkdir()
    for name, content in {"shop.py": SHOP, "data/rates.json": '{"eur": 2}', "data/.env": "no"}.items():
        (lab.folder / name).write_text(content)
    lab.built = lab.build(RECIPE, "auto")
    assert lab.built.returncode == 0, lab.built.stderr
    yield lab
    shutil.rmtree(lab.folder)


def test_its_packages_files_and_size(lab):
    with lab.sandbox() as box:
        assert box.shell("jq .eur /opt/data/*; ls -A /opt/data").stdout == "2\nrates.json\n"
        assert box.info().warmcell.size == {"memory_mib": 384, "cpus": 1, "disk_mib": 64}


def test_a_likely_secret_is_named_and_not_shown(lab):
    assert ("shop.API_KEY looks like a secret" in lab.built.stderr, "hunter2" in lab.built.stderr) == (
        True,
        False,
    )


def test_the_hooks_run_when_they_say_and_leave_no_names(lab):
    with lab.sandbox() as box:
        assert box.run("%who_ls").text == "[]"
        box.suspend()
        assert box.run("import shop; shop.events").text == "['clone', 'suspend', 'resume']"
        with box.fork() as child:
            assert child.run("shop.events[3:]").text == "['suspend', 'clone', 'resume']"
            assert child.run("shop.dice.random()").text != box.run("shop.dice.random()").text
        box.shell("touch /tmp/busy")
        with pytest.raises(errors.GuestError, match=r"`on_suspend`.*not now"):
            box.suspend()
        assert box.state == "running"


def test_a_shared_generator_fails_the_build_by_name_and_the_last_image_stays(lab):
    failed = lab.build(RECIPE.replace("on_clone =", "#"))
    assert failed.returncode == 1
    assert "the same random numbers from shop.Model.noise, shop.dice. Seed" in failed.stderr
    assert lab.warmcell("run", "--image", "lab", "-c", "import shop; shop.events").stdout == "['clone']\n"


def test_a_failed_validation_or_a_missing_package_shows_its_cause(lab):
    assert (
        "`validate` hook failed in the guest: AssertionError"
        in lab.build(RECIPE.replace("== ['clone']", "== 1")).stderr
    )
    assert "no-such-package-here" in lab.build(RECIPE.replace('"jq"', '"no-such-package-here"')).stderr


def test_it_is_built_again_from_its_record(lab):
    record = lab.warmcell("image", "record", "lab").stdout
    pins = tomllib.loads(record)
    assert any(pin.startswith("libc6=") for pin in pins["debian"])
    assert [pin for pin in pins["python"] if "==" not in pin] == []
    rebuilt = lab.build(record.replace('name = "lab"', 'name = "again"'))
    assert (rebuilt.returncode, "Installing packages" in rebuilt.stderr) == (0, True), rebuilt.stderr
    assert tomllib.loads(lab.warmcell("image", "record", "again").stdout) == pins | {"name": "again"}
    (lab.folder / "data/new").touch()
    assert "have changed" in lab.build(record).stderr
    (lab.folder / "data/new").unlink()


def test_each_image_is_a_kernelspec(lab, tmp_path, monkeypatch):
    with (
        Gateway(tmp_path, "--home", lab.home, "--image", "lab") as gateway,
        gateway.kernel(name="warmcell-lab") as kernel,
    ):
        assert {"warmcell", "warmcell-lab"} <= gateway.http.get("/api/kernelspecs").json()[
            "kernelspecs"
        ].keys()
        assert gateway.execute(kernel, "import shop")["status"] == "ok"
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))
    lab.warmcell("kernelspec", "install", "--image", "lab")
    assert json.loads((tmp_path / "kernels/warmcell-lab/kernel.json").read_text())["argv"][-2:] == [
        "--image",
        "lab",
    ]


def test_pip_says_how_to_add_a_package_and_installs_a_wheel(lab, tmp_path):
    with zipfile.ZipFile(wheel := tmp_path / "tiny-1-py3-none-any.whl", "w") as archive:
        archive.writestr("tiny.py", "answer = 42")
        archive.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        archive.writestr(
            "tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr("tiny-1.dist-info/RECORD", "")
    with lab.sandbox() as box:
        refusal = box.run("%pip install -q numpy polars").stderr
        assert "warmcell image add polars --image lab\n" in refusal
        assert [box.shell(f"pip install {name}").exit_code for name in ("numpy", "'numpy<1'")] == [0, 1]
        box.files.upload(wheel)
        assert "Successfully installed tiny" in box.run(f"%pip install {wheel.name}").stdout
        assert box.run("import tiny; tiny.answer").text == "42"


def test_a_stock_kernel_has_none_of_the_tricks_and_works_the_same(lab):
    look = "import sys; type(sys.stdout).__module__, sys.getrefcount(shop) > 2**30"
    built = lab.build(RECIPE.replace('"lab"', '"stock"\nstock_kernel = true'))
    assert built.returncode == 0, built.stderr
    with lab.sandbox() as tuned, Sandbox(home=lab.home, image="stock", backend="gvisor") as stock:
        assert tuned.run(f"import shop; {look}").text == "('warmcell_guest.python.output', True)"
        assert stock.run(f"import shop; {look}").text == "('ipykernel.iostream', False)"
        stock.suspend()
        with stock.fork() as child:
            assert child.run("print(shop.events[0])").stdout == "clone\n"
