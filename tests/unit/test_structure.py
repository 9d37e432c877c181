"""Rules about the source that import-linter cannot state."""

import ast
import re

from helpers import ROOT

SOURCE = ROOT / "gateway/warmcell"


def faults(code):
    """Where code assigns to a Kernel, or reaches through one."""
    for node in ast.walk(ast.parse(code)):
        is_of_a_kernel = isinstance(node, ast.Attribute) and re.search(
            r"\b_?kernel$", ast.unparse(node.value)
        )
        if is_of_a_kernel and (isinstance(node.ctx, ast.Store) or re.match("process$|_", node.attr)):
            yield ast.unparse(node)


def test_the_rule_finds_what_it_forbids():
    found = faults("self.kernel.state = kernel.process.link, managed.kernel._lock, kernel.id")
    assert sorted(found) == ["kernel.process", "managed.kernel._lock", "self.kernel.state"]


def test_nothing_outside_its_package_changes_a_kernel_or_reaches_through_it():
    with_only_handles = {"server", "sdk", "jupyter", "integrations"}
    others = [
        path for path in SOURCE.glob("*/**/*.py") if not {"kernel", *with_only_handles} & set(path.parts[-3:])
    ]
    assert SOURCE / "manager/managed.py" in others
    assert [(path.name, fault) for path in others for fault in faults(path.read_text())] == []
