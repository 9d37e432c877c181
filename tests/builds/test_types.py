"""mypy holds both sides of the Link to the same calls."""

import re
import subprocess

from helpers import ROOT

MISTAKES = """
from warmcell.link.link import Link
from warmcell_guest.agent.dispatch import serves
from warmcell_guest.shared import calls

async def host(link: Link) -> str:
    await link.call(calls.Signal(number=2))
    await link.call(calls.Signal(number="2"))  # wrong
    return await link.call(calls.CpuSeconds())  # wrong

class Guest:
    @serves(calls.Signal)
    def right(self, *, number: int) -> None: ...
    @serves(calls.Signal)  # wrong
    def argument(self, *, signal: int) -> None: ...
    @serves(calls.CpuSeconds)  # wrong
    def result(self) -> str: return ""
"""


def test_a_mistake_on_either_side_is_found(tmp_path):
    (tmp_path / "mistakes.py").write_text(MISTAKES)
    report = subprocess.run(
        ["mypy", tmp_path / "mistakes.py"], cwd=ROOT, capture_output=True, text=True
    ).stdout
    wrong = {str(number) for number, line in enumerate(MISTAKES.split("\n"), 1) if "# wrong" in line}
    assert set(re.findall(r"mistakes\.py:(\d+): error", report)) == wrong, report
