"""Settings and recipes, as people type them."""

import contextlib
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmcell.errors import InvalidInput
from warmcell.image import recipe
from warmcell.settings import FIELDS, Settings


@pytest.fixture
def config(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WARMCELL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WARMCELL_CONFIG", str(path := tmp_path / "config.toml"))
    path.touch()
    return path


def test_the_defaults(config):
    found = Settings.load()
    assert (found.memory_mib, found.cpus, found.disk_mib, found.idle_suspend) == (2048, 1, 4096, 300)
    assert (found.backend, found.image, found.ip, found.port) == ("auto", "default", "127.0.0.1", 8888)


def test_a_flag_beats_the_environment_which_beats_the_file(config, monkeypatch):
    config.write_bytes("\ufeffcpus = 2\r\nport = 2\r\nmax_kernels = 2\r\n".encode())
    monkeypatch.setenv("WARMCELL_PORT", "3")
    monkeypatch.setenv("WARMCELL_MAX_KERNELS", "3")
    found = Settings.load({"max_kernels": "4", "port": None})
    assert (found.cpus, found.port, found.max_kernels) == (2, 3, 4)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("memory_mb = 1", "did you mean 'memory_mib'"),
        ("memory_mib = '2G'", "must be a whole number from 256"),
        ("cpus = true", "must be a whole number"),
        ("idle_suspend = nan", "must be a number of seconds"),
        ("image = '../x'", "must be a name"),
        ("cpus 2", "line 1"),
        ("cpus = 1\n\n  'backend' = 'qemo'", "line 3, must be one of .*did you mean 'qemu'"),
        ("# pol = 1\npol = 1", "line 2, is not a setting; did you mean 'pool'"),
        ("allowed_origins = ['*']", "a list like https://"),
    ],
)
def test_a_mistake_is_named_with_its_file(config, line, complaint):
    config.write_text(line)
    with pytest.raises(InvalidInput, match=complaint) as refusal:
        Settings.load()
    assert str(config) in str(refusal.value)


def test_the_token_is_never_shown(config):
    with pytest.raises(InvalidInput) as refusal:
        Settings.load({"token": "top secret"})
    assert "secret" not in str(refusal.value) + repr(Settings.load({"token": "secret"}))


@given(st.sampled_from(sorted(FIELDS)), st.text() | st.text("~/\0a") | st.floats() | st.lists(st.integers()))
def test_any_value_is_taken_or_refused_by_name(name, value):
    try:
        Settings.load({name: value}).home.exists()
    except InvalidInput as error:
        assert name in str(error)  # noqa: PT017


def test_a_recipe_is_named_after_its_file_and_takes_in_its_requirements(tmp_path):
    (tmp_path / "wanted.txt").write_text("polars\n")
    (tmp_path / "Lab.toml").write_text("requirements = 'wanted.txt'\n[hooks]\nready = '  x = 1'")
    found = recipe.load(tmp_path / "Lab.toml")
    assert (found.name, found.requirements, found.hooks.cells("ready")) == ("lab", "polars\n", ["x = 1"])


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("preloads = []", "did you mean 'preload'"),
        ("[hooks]\nredy = ''", "did you mean 'ready'"),
        ("debian = 'git'", "Expected `array`"),
        ("debian = ['git; rm']", "not the name of a Debian package"),
        ("python = ['--index-url=x']", "not a Python requirement"),
        ("preload = ['os; 1']", "not the name of a module"),
        ("requirements = 'missing'", "cannot read the requirements file"),
        ("[files]\n'/workspace/x' = 'r.toml'", "not a place on the image's read-only root"),
        ("[files]\n'/opt/../tmp/x' = 'r.toml'", "not a place"),
        ("[files]\n'/opt/x' = 'missing'", "cannot read a file for the image"),
        ("[size]\nmemory = 1", "line 2, has the unknown key 'memory'; did you mean 'memory_mib'"),
        ("[size]\ncpus = 0", "line 2, must be a whole number from 1"),
        ("[hooks]\non_clone = 'a b'", "line 2, has a hook that is not Python"),
        ("version = 2", "reads version 1"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(tmp_path, line, complaint):
    (tmp_path / "r.toml").write_text(line)
    with pytest.raises(InvalidInput, match=complaint):
        recipe.load(tmp_path / "r.toml")


@given(at=st.integers(0, 300), junk=st.binary(max_size=3))
def test_a_damaged_recipe_is_refused_or_is_still_a_recipe(tmp_path_factory, at, junk):
    path, whole = tmp_path_factory.getbasetemp() / "damaged.toml", recipe.DEFAULT.read_bytes()
    path.with_name("requirements.txt").touch()
    path.write_bytes(whole[:at] + junk + whole[at + 1 :])
    with contextlib.suppress(InvalidInput):
        assert recipe.load(path).version == 1
