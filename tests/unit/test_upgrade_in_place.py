"""A process keeps the agent and the default recipe that it began with, whatever is installed over them."""

import shutil
from pathlib import Path

import warmcell_guest
from warmcell.image import images, initrd, recipe


def test_the_guests_files_are_read_once(tmp_path, monkeypatch):
    before = initrd.guest_sources(), images.recipe_named(tmp_path, "default")
    newer = shutil.copytree(Path(warmcell_guest.__file__).parent, tmp_path / "newer")
    (newer / "agent.py").write_text("a later release")
    (newer / "recipe/requirements.txt").write_text("pandas==99")
    monkeypatch.setattr(warmcell_guest, "__file__", str(newer / "__init__.py"))
    monkeypatch.setattr(recipe, "DEFAULT", newer / "recipe/default.toml")
    assert (initrd.guest_sources(), images.recipe_named(tmp_path, "default")) == before
