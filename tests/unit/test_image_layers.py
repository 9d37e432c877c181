"""Recipes that extend others, how they are stored, and the recipe for a project. Nothing is built."""

import json
from unittest import mock

import pytest
from msgspec.structs import replace

from warmcell.errors import InvalidInput, NotFound
from warmcell.image import images, layers, project, recipe, rootfs
from warmcell.image.recipe import Hooks, Layer, Recipe
from warmcell.settings import Settings
from warmcell.storage.artifacts import digest


def extend(home, name, parent, **fields):
    resolved = layers.resolve(home, Recipe(name=name, extends=parent, **fields))
    images.remember(home, resolved)
    return resolved


def test_a_child_has_its_parents_recipe_and_then_its_own(tmp_path):
    default = images.built_in()
    extend(tmp_path, "a", "default", python=["x"], preload=["x", "numpy"], size={"cpus": 2, "disk_mib": 99})
    child = extend(tmp_path, "b", "a", debian=["jq"], size={"cpus": 4}, hooks=Hooks(ready="1"))
    assert child.layers == [Layer(python=["x"]), Layer(debian=["jq"])]
    assert (child.preload, child.size) == ([*default.preload, "x"], {"cpus": 4, "disk_mib": 99})
    assert child.hooks.cells("ready") == [*default.hooks.cells("ready"), "1"]
    assert rootfs.inputs(child, 0) == rootfs.inputs(default)
    images.forget(tmp_path, "a")
    assert images.recipe_named(tmp_path, "b") == child


def test_a_missing_parent_a_cycle_and_a_long_chain_are_refused(tmp_path):
    with pytest.raises(NotFound, match="no image named 'gone'"):
        extend(tmp_path, "a", "gone")
    extend(tmp_path, "n0", "default")
    for depth in range(layers.MAX_DEPTH):
        extend(tmp_path, f"n{depth + 1}", f"n{depth}")
    with pytest.raises(InvalidInput, match="n0 extends n1 extends n0"):
        extend(tmp_path, "n0", "n1")
    with pytest.raises(InvalidInput, match="chain of more than"):
        extend(tmp_path, "last", f"n{layers.MAX_DEPTH}")


def test_additions_to_the_default_go_on_top_of_a_later_releases_default(tmp_path):
    added = [Layer(python=["x"], is_added=True)]
    images.remember(tmp_path, replace(images.built_in(), debian=["of-an-earlier-release"], layers=added))
    assert images.recipe_named(tmp_path, "default") == replace(images.built_in(), layers=added)
    assert json.loads((tmp_path / "recipes/default.json").read_text())["version"] == 2


async def test_an_add_that_another_overtakes_keeps_both(tmp_path):
    settings, others = Settings(home=tmp_path), [["second"]]

    async def prepare(*_, **__):
        if others:
            await layers.add(settings, others.pop(), print, debian=False)

    with mock.patch.object(layers, "prepare", prepare):
        await layers.add(settings, ["first"], print, debian=False)
    assert [layer.python for layer in images.recipe_named(tmp_path, "default").layers] == [
        ["second"],
        ["first"],
    ]


def test_a_recipe_stored_before_there_were_layers_names_the_root_that_it_did(tmp_path):
    stored = {
        "name": "old",
        "version": 1,
        "debian": ["jq"],
        "python": ["numpy"],
        "requirements": "--pre\nsix\n",
    }
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/old.json").write_text(json.dumps(stored))
    assert digest(rootfs.inputs(images.recipe_named(tmp_path, "old"))) == "1597e06147870f0f1f075753"


@pytest.mark.parametrize("key", ["layers", "is_built_in", "requirements_file"])
def test_what_is_worked_out_cannot_be_written_in_a_recipe(tmp_path, key):
    (tmp_path / "r.toml").write_text(f"{key} = []")
    with pytest.raises(InvalidInput, match=f"unknown key '{key}'"):
        recipe.load(tmp_path / "r.toml")


PROJECT = "[project]\nname = 'a'\ndependencies = ['x']\n"
BUILT = "[build-system]\nrequires = []\n"


@pytest.mark.parametrize(
    ("pyproject", "chosen", "is_installed"),
    [
        (PROJECT, "pyproject.toml", False),
        (PROJECT + BUILT, "pyproject.toml", True),
        (PROJECT + BUILT + "[tool.uv]\npackage = false", "pyproject.toml", False),
        ("[tool.ruff]", "requirements.txt", False),
    ],
)
async def test_a_projects_list_is_found_in_its_folder(tmp_path, pyproject, chosen, is_installed):
    (folder := tmp_path / "Café Sales").mkdir()
    (folder / "pyproject.toml").write_text(pyproject)
    (folder / "requirements.txt").write_text("y\n")
    with mock.patch.object(project, "prepare", mock.AsyncMock()):
        name = await project.build_image(Settings(home=tmp_path), folder, print)
        assert await project.build_image(Settings(home=tmp_path, image=name), folder, print) == name
    [layer] = images.recipe_named(tmp_path, name).layers
    assert name.startswith("caf-sales-")
    assert layer.requirements_file == str(folder / chosen)
    assert layer.python == [f"-e {folder.as_uri()}"] * is_installed


@pytest.mark.parametrize(("name", "complaint"), [(".", "lists no packages"), ("gone.txt", "there is no")])
async def test_a_project_with_no_list_is_refused(tmp_path, name, complaint):
    with pytest.raises(NotFound, match=complaint):
        await project.build_image(Settings(home=tmp_path), tmp_path / name, print)
