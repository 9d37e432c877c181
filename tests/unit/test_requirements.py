"""Requirements as people write them: which name only an index, where the rest lead, and when they change."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import InvalidRequirement, Requirement

from warmcell.errors import InvalidInput
from warmcell.image import recipe, requirements

NAMES = st.from_regex(r"[a-z][a-z0-9]{0,5}([-_][a-z0-9]{1,3})?", fullmatch=True)
BY_NAME = st.tuples(
    NAMES,
    st.sampled_from(["", "[a]", " [a, b-c]"]),
    st.sampled_from(["", "==1.0", " >= 1, != 2.*", "~=1!2.0rc1", " (<3)", "==1+cpu"]),
    st.sampled_from(["", "; python_version < '3.14'", ' ; os_name == "posix" and extra != "x"']),
).map("".join)
PIECES = [*"a1.-_ /\\@:;[]=<>#'\n\0é~$", "-e ", "-r", "file:", "git+", "://", ".whl", ".tar.gz", "os_name"]
JUNK = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


def load(folder, name="requirements.txt"):
    (folder / "recipe.toml").write_text(f"requirements = '{name}'")
    return recipe.load(folder / "recipe.toml")


@given(BY_NAME)
def test_a_name_with_extras_versions_and_markers_is_by_name(line):
    assert requirements.is_by_name(line)
    assert requirements.anchored(line, Path("/nowhere")) == line


@given(NAMES, JUNK)
def test_what_is_by_name_has_no_url_path_or_second_line(name, junk):
    line = (name + junk).strip()
    if requirements.is_by_name(line):
        assert not set(line) & set("/\\@\n\0$")
        try:
            parsed = Requirement(line)
        except InvalidRequirement:  # uv refuses it too
            return
        assert (parsed.url, parsed.name.endswith((".whl", ".tar.gz"))) == (None, False)


@pytest.mark.parametrize("line", [".", "-e x", "--pre", "a/b", "a.whl", "a.ZIP[x]", "a @ file:///a", ""])
def test_a_path_or_an_option_is_not_by_name(line):
    assert not requirements.is_by_name(line)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (".", "{}"),
        ("-e .[dev]", "-e {}[dev]"),
        ("./my lib ; os_name == 'posix'", "{}/my%20lib ; os_name == 'posix'"),
        ("lib @ ./my lib", "lib @ {}/my%20lib"),
        ("a-1-py3-none-any.whl", "{}/a-1-py3-none-any.whl"),
        ("a @ git+https://example.com/a", "a @ git+https://example.com/a"),
    ],
)
def test_a_path_is_made_to_mean_the_same_anywhere(tmp_path, line, expected):
    (tmp_path / "my lib").mkdir()
    (tmp_path / "a-1-py3-none-any.whl").touch()
    anchored = requirements.anchored(line, tmp_path)
    assert anchored == expected.format(tmp_path.as_uri())
    assert requirements.anchored(anchored, Path("/elsewhere")) == anchored


@given(
    st.lists(BY_NAME, min_size=1, max_size=4),
    st.sampled_from(["\n", "\r\n", "  # why\n\n", " \\\n    --hash=sha256:00\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_plain_list_is_taken_in_however_it_was_saved(tmp_path_factory, lines, ending, encoding):
    folder, text = tmp_path_factory.getbasetemp(), "".join(line + ending for line in lines)
    (folder / "requirements.txt").write_bytes(text.encode(encoding))
    found = load(folder)
    assert (found.requirements, found.sources_digest) == (text.replace("\r\n", "\n"), "")


@given(JUNK)
def test_any_line_gives_a_layer_or_a_refusal(tmp_path_factory, junk):
    folder = tmp_path_factory.getbasetemp() / "junk"
    folder.mkdir(exist_ok=True)
    line = f"./a{junk}".replace("..", ".")  # so that it leads to no real folder
    (folder / "list.txt").write_text(f"{line}\n-r a{junk}")
    for layer in (recipe.Layer(python=[line]), recipe.Layer(requirements="list.txt")):
        try:
            assert recipe.checked_layer(layer, folder, "here").sources_digest
        except InvalidInput as error:
            assert "here" in str(error) or "not a Python requirement" in str(error)  # noqa: PT017


@pytest.mark.parametrize(
    ("changed", "matters"),
    [
        ("lists/base.txt", True),
        ("lists/pins.txt", True),
        ("lib/code.py", True),
        ("lib/analysis.ipynb", False),
        ("lib/.env", False),
        ("lib/env/module.py", False),
        ("unrelated.txt", False),
    ],
)
def test_an_image_is_out_of_date_when_what_its_requirements_lead_to_changes(tmp_path, changed, matters):
    for name in ("lists", "lib/env"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "lib/env/pyvenv.cfg").touch()
    (tmp_path / "requirements.txt").write_text("-r lists/base.txt\n-e ./lib\n")
    (tmp_path / "lists/base.txt").write_text("--constraint=pins.txt\n-r ../requirements.txt\n")
    before = load(tmp_path)
    with (tmp_path / changed).open("a") as file:
        file.write("polars\n")
    assert (before.requirements, before.requirements_file) == ("", os.fspath(tmp_path / "requirements.txt"))
    assert (load(tmp_path) != before) == matters


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("uv.lock", "version = 1", "uv export"),
        ("Pipfile", "[packages]", "pipenv requirements"),
        ("environment.yml", "name: x", "pip list"),
        ("pyproject.toml", "[tool.ruff]", "lists no packages"),
        ("pyproject.toml", "[project", "pyproject.toml"),
    ],
)
def test_a_file_that_uv_cannot_install_from_is_refused_with_the_fix(tmp_path, name, content, complaint):
    (tmp_path / name).write_text(content)
    with pytest.raises(InvalidInput, match=complaint):
        load(tmp_path, name)


@pytest.mark.parametrize(
    ("name", "content", "is_lock"),
    [
        ("pylock.dev.toml", "", True),
        ("r.txt", "--require-hashes\r\n", True),
        ("r.txt", "# --require-hashes", False),
    ],
)
def test_a_lock_is_told_from_a_list_that_may_be_added_to(tmp_path, name, content, is_lock):
    (tmp_path / name).write_text(content)
    assert requirements.File(tmp_path / name).is_lock() == is_lock
