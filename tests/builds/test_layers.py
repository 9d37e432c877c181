"""Images that are made from others: `image add`, `extends`, and a project's own packages."""

import io
import os
import shutil
import tarfile
import tomllib
from unittest import mock

import pytest
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

from fake.index import Index, make_wheel
from helpers import DEADLINE, output_of, warmcell, write_files
from warmcell import Sandbox
from warmcell.errors import BuildError
from warmcell.image import images

pytestmark = pytest.mark.timeout(900)

BASE = """
preload = ["colorsys"]
size = {memory_mib = 384, disk_mib = 64}
hooks = {on_clone = "import os; os.environ['ORDER'] = 'base'"}
"""
# A build backend that needs nothing from an index. It packs the project's modules, and notes its network.
BACKEND = """
import glob, os, socket, tomllib, zipfile

def build_wheel(folder, *_, **__):
    project = tomllib.load(open("pyproject.toml", "rb"))["project"]
    name, info = project["name"], project["name"] + "-1.dist-info"
    assert name != "rotten", "it has gone off"
    files = {os.path.basename(path): open(path).read() for path in glob.glob("src/*.py")}
    files[name + "_built.py"] = f"interfaces = {[name for _, name in socket.if_nameindex()]}"
    requires = "".join(f"Requires-Dist: {one}\\n" for one in project["dependencies"])
    files[info + "/METADATA"] = f"Metadata-Version: 2.1\\nName: {name}\\nVersion: 1\\n{requires}"
    files[info + "/WHEEL"] = "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
    files[info + "/RECORD"] = "".join(f"{path},,\\n" for path in [*files, info + "/RECORD"])
    with zipfile.ZipFile(f"{folder}/{name}-1-py3-none-any.whl", "w") as wheel:
        for path, content in files.items():
            wheel.writestr(path, content)
    return f"{name}-1-py3-none-any.whl"
"""


def source_of(name, dependencies=()):
    return {
        "backend.py": BACKEND,
        f"src/{name}.py": "origin = 'copy'",
        "pyproject.toml": f"""
            project = {{name = "{name}", version = "1", dependencies = {list(dependencies)}}}
            build-system = {{requires = [], build-backend = "backend", backend-path = ["."]}}
        """,
    }


class Lab:
    def __init__(self, folder):
        self.folder, self.home = folder, folder / "home"
        self.env = {"WARMCELL_HOME": str(self.home), "WARMCELL_BACKEND": "gvisor"}

    def image(self, *arguments, status=0):
        done = warmcell("image", *arguments, env=self.env, cwd=self.folder)
        assert done.returncode == status, done.stderr
        return done

    def build(self, name, recipe, status=0):
        (self.folder / f"{name}.toml").write_text(recipe)
        return self.image("build", "--recipe", f"{name}.toml", status=status)

    def sandbox(self, image):
        return Sandbox(home=self.home, image=image, backend="gvisor")

    def copy_of_base(self, name):
        assert "Fetching" not in self.build(name, 'extends = "base"').stderr
        return name


@pytest.fixture(scope="module")
def lab(template, tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("lab"))
    shutil.copytree(template.image.tools.path.parent, lab.home / "tools", symlinks=True)  # to save a download
    shutil.copy(template.home / "key", lab.home)
    lab.build("base", BASE)
    yield lab
    shutil.rmtree(lab.folder)


@pytest.fixture
def index(lab, tmp_path_factory):
    """It has none of what the base image has, so a build that downloads any of that again fails."""
    folder = tmp_path_factory.mktemp("index")
    with Index(folder) as index, mock.patch.dict(os.environ, index.env):
        index.add("apple", "1.0", requires=["pear", "traitlets"], command="apple")
        index.add("pear", "1.0", {"pear/old.py": ""}, command="pear")
        index.add("pear", "2.0")
        index.add("plum", "1.0")
        for name in ("seed", "rotten"):
            (folder / name).mkdir()
            with tarfile.open(folder / name / f"{name}-1.tar.gz", "w:gz") as archive:
                for path, content in (source_of(name) | {"PKG-INFO": f"Name: {name}\nVersion: 1\n"}).items():
                    member = tarfile.TarInfo(f"{name}-1/{path}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content.encode()))
        yield index


def test_add_fetches_only_what_is_new_and_replaces_a_package_whole(lab, index):
    name = lab.copy_of_base("fruit")
    misspelt = lab.image("add", "--image", name, "aple", status=1).stderr
    assert ("there is no package named 'aple'" in misspelt, "Unpacking" in misspelt) == (True, False)
    added = lab.image("add", "--image", name, "apple", "pear==1.0")
    assert "Fetching Debian" not in added.stderr
    assert {path.split("/")[1] for path in index.requests if path.endswith(".whl")} == {"apple", "pear"}
    assert lab.image("add", "--image", name, "Apple").stderr == ""
    lab.image("add", "--image", name, "pear>1")
    with lab.sandbox(name) as box:
        look = "import apple, os, pear; pear.version, os.listdir(pear.__path__[0] + '/__pycache__')"
        assert box.run(look).text == "('2.0', ['__init__.cpython-313.pyc'])"
        assert box.shell("apple; which pear; pip freeze | grep pear").stdout == "apple 1.0\npear==2.0\n"
    with lab.sandbox("base") as box:
        assert box.run("import apple").error.name == "ModuleNotFoundError"
    assert "warmcell image add --image fruit -- 'pear>1'" in lab.build(name, 'extends = "base"').stderr


def test_add_takes_debians_packages(lab):
    name = lab.copy_of_base("tools")
    lab.image("add", "--image", name, "--debian", "jq")
    with lab.sandbox(name) as box:
        assert box.shell("jq -n 6*7; python -c 'print(1)'; ls /debs /wheels").stdout == "42\n1\n"
    pins = tomllib.loads(lab.image("record", name).stdout)
    assert {"jq", "libc6"} <= {pin.partition("=")[0] for pin in pins["debian"]}
    assert "extends" not in pins


def test_an_add_that_fails_says_why_and_changes_nothing(lab):
    before = images.recipe_named(lab.home, "base")
    failed = lab.image("add", "--image", "base", "--debian", "no-such-thing", status=1)
    assert "has no package named 'no-such-thing'" in failed.stderr
    assert images.recipe_named(lab.home, "base") == before


def test_extends_keeps_the_parent_and_takes_requirements_as_pip_does(lab, index):
    files = {
        "requirements.txt": "\ufeff-r lists/base.txt\r\n-e .  # this project\r\nseed\r\n",
        "lists/base.txt": "-c pins.txt\napple\n./own-3-py3-none-any.whl\n",
        "lists/pins.txt": "pear<2\n",
    }
    write_files(lab.folder / "my shop", source_of("shop", ["plum"]) | files)
    make_wheel(lab.folder / "my shop", "own", "3")
    recipe = """
        extends = "base"
        requirements = "my shop/requirements.txt"
        preload = ["apple"]
        hooks = {on_clone = "os.environ['ORDER'] += ' child'"}
    """
    assert "Building seed 1 from source" in lab.build("child", recipe).stderr
    with lab.sandbox("child") as box:
        look = "import os, sys; {'colorsys', 'apple'} <= set(sys.modules), os.environ['ORDER']"
        assert box.run(look).text == "(True, 'base child')"
        look = "import own, pear, plum, shop, seed_built; pear.version, shop.origin, seed_built.interfaces"
        assert box.run(look).text == "('1.0', 'copy', ['lo'])"
        assert box.info().warmcell.size["memory_mib"] == 384
    assert lab.build("child", recipe).stderr == ""
    write_files(lab.folder / "my shop", {"lists/pins.txt": "pear>9\n"})
    assert "no set of versions meets" in lab.build("child", recipe, status=1).stderr


def test_a_project_gets_a_kernelspec_that_keeps_additions_and_prefers_its_own_code(lab, index, tmp_path):
    def install(source):
        env = lab.env | {"JUPYTER_DATA_DIR": str(tmp_path / "jupyter")}
        flags = ["--name", "shop", "--image", "base", "--packages", source]
        done = warmcell("kernelspec", "install", *flags, env=env, cwd=root)
        assert done.returncode == 0, done.stderr
        argv = specs.get_kernel_spec("shop").argv
        return argv[argv.index("--image") + 1]

    specs = KernelSpecManager(kernel_dirs=[str(tmp_path / "jupyter/kernels")])
    write_files(root := tmp_path / "shop", source_of("shop", ["pear<2"]))
    name = install(".")
    lab.image("add", "--image", name, "plum")
    write_files(root, source_of("shop", ["pear>=2"]))
    assert install("pyproject.toml") == name
    with lab.sandbox(name) as box:
        assert box.shell("python -c 'import shop; print(shop.origin)'").stdout == "copy\n"

    write_files(root, {"src/shop.py": "origin = 'folder'", "notebooks/n.ipynb": ""})
    manager = KernelManager(kernel_name="shop", kernel_spec_manager=specs)
    manager.start_kernel(env=os.environ | lab.env, cwd=root / "notebooks")
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(DEADLINE)
        assert (
            output_of(client, "import pear, plum, shop; print(pear.version, shop.origin)") == "2.0 folder\n"
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def test_a_running_kernel_gets_a_source_package_or_the_reason_why_not(lab, index):
    with lab.sandbox("base") as box:
        assert box.install("seed").installed == {"seed": "1"}
        assert box.run("import seed_built; seed_built.interfaces").text == "['lo']"
        with pytest.raises(
            BuildError, match=r"(?s)cannot build rotten 1.*gone off.*version that has a wheel"
        ):
            box.install("rotten")


def test_docopt_which_has_no_wheel_is_built_with_setuptools(lab):
    with lab.sandbox("base") as box:
        assert box.install("docopt==0.6.2").installed == {"docopt": "0.6.2"}
        assert box.run("import docopt; docopt.docopt('Usage: x N', ['7'])['N']").text == "'7'"
