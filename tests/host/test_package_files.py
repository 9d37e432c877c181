"""The agent's transaction on a folder of packages, cut short at each of its steps."""

import contextlib
import itertools
import os
from pathlib import Path

from warmcell_guest.agent.packages.distributions import Distribution
from warmcell_guest.agent.packages.transaction import Transaction

OLD = {"a/x.py": "old", "a/gone/y.py": "old", "a-1.dist-info/RECORD": "a/x.py,,\na/gone/y.py,,\n../out,,\n"}
OTHERS = {"shared/theirs.py": "theirs"}
NEW = {"a/x.py": "new", "shared/ours.py": "new", "b/z.py": "new", "a-2.dist-info/RECORD": "a/x.py,,\n"}


class Killed(BaseException):
    pass


def fill(folder, files):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(content)


def content_of(folder):
    """An empty folder counts as a file, since Python would import it."""
    paths = (path for path in folder.rglob("*") if path.is_file() or not any(path.iterdir()))
    return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in paths}


def test_a_kill_at_any_step_leaves_the_old_files_and_none_leaves_the_new(tmp_path, monkeypatch):
    fill(tmp_path, {"out": "not ours to remove"})
    root, rename = tmp_path / "site", os.rename

    def rename_until_killed(*paths):
        if next(steps) == last:
            raise Killed
        rename(*paths)

    fill(root, OLD | OTHERS)
    for last in itertools.count():  # noqa: B007
        steps, transaction = itertools.count(), Transaction(str(root))
        fill(transaction.new, NEW)
        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            patch.setattr(os, "rename", rename_until_killed)
            transaction.prepare(Distribution("1", str(root), "a-1.dist-info").paths())
            transaction.commit()
            break
        Transaction(str(root)).clean_up()
        assert content_of(root) == OLD | OTHERS
    transaction.clean_up()
    assert (last, content_of(root), (tmp_path / "out").exists()) == (8, NEW | OTHERS, True)


def test_a_namespace_is_not_among_a_packages_modules(tmp_path):
    files = [
        "ns/a/__init__.py",
        "ns/a/b/__init__.py",
        "one.py",
        "_c.cpython-313-x86_64-linux-gnu.so",
        "x.txt",
    ]
    fill(tmp_path, {"a-1.dist-info/RECORD": "".join(f"{name},,\n" for name in files)})
    assert Distribution("1", str(tmp_path), "a-1.dist-info").modules() == ["_c", "ns.a", "one"]
