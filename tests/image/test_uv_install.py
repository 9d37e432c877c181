"""The real uv, against an index on loopback: the files that it is given, and what its failures become."""

import os
from unittest import mock

import pytest

from fake.index import Index
from warmcell.errors import BuildError, InvalidInput
from warmcell.image import uv_install


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    with Index(tmp_path_factory.mktemp("index")) as index, mock.patch.dict(os.environ, index.env):
        index.add("apple", "1.0", requires=["pear<2"])
        index.add("pear", "1.0")
        index.add("pear", "2.0")
        index.add("ipykernel", "6.29")
        index.add("ipykernel", "7.4")
        yield index


@pytest.fixture
def install(index, tmp_path, tmp_path_factory):
    async def install(content, name="requirements.txt"):
        (tmp_path / name).write_bytes(content)
        home = tmp_path_factory.getbasetemp() / "uv-home"
        home.mkdir(mode=0o700, exist_ok=True)
        found = await uv_install.run(["-r", name], tmp_path / "site", home, build=None, cwd=tmp_path)
        return {one.name: one.version for one in found.values()}

    return install


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("requirements.txt", "-c pins.txt\r\npear\r\n".encode("utf-16")),
        ("requirements.in", b"pear<2\nwindows-only; sys_platform == 'win32'\nold; python_version < '3.13'"),
        ("pyproject.toml", b"[project]\r\nname = 'a'\r\nversion = '1'\r\ndependencies = ['pear<2']"),
        ("script.py", b"# /// script\n# dependencies = ['pear<2']\n# ///\n"),
    ],
)
async def test_each_kind_of_file_is_read_for_the_guests_python(install, tmp_path, name, content):
    (tmp_path / "pins.txt").write_text("pear<2")
    assert await install(content, name) == {"pear": "1.0"}


@pytest.mark.parametrize(
    ("line", "kind", "message"),
    [
        ("aple", InvalidInput, "there is no package named 'aple' .* check its spelling"),
        ("pear==9", InvalidInput, "there is no pear==9 .* another version"),
        ("apple\npear==2", InvalidInput, "no set of versions .*\n(.*\n)*.*apple depend on pear<2"),
        ("ipykernel==6.29\nipykernel>=7.4", InvalidInput, "an image needs ipykernel.* remove their pin"),
        ("pear=1", InvalidInput, "a requirement cannot be read.*\n.*requirements.txt"),
        ("--frob", InvalidInput, "a requirement cannot be read"),
        ("-r gone.txt", InvalidInput, r"the requirements name \S+/gone.txt, .* correct the path"),
        ("-e ./gone", InvalidInput, r"the requirements name /\S+/gone, "),
        ("-e .", InvalidInput, r"/\S+ cannot be installed, since it has no pyproject.toml"),
        (
            "pear==1.0 --hash=sha256:" + "0" * 64,
            BuildError,
            "the download of pear==1.0 does not have the hash",
        ),
        ("x @ {}x-1-py3-none-any.whl", BuildError, "a download failed(.*\n)*.*404"),
    ],
)
async def test_a_failure_gives_its_cause_and_the_fix(install, index, line, kind, message):
    with pytest.raises(kind, match=f"^{message}"):
        await install(line.format(index.url).encode())
