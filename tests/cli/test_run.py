"""warmcell run"""

import json

import nbformat
import pytest
from PIL import Image

from helpers import warmcell

pytestmark = pytest.mark.usefixtures("template")


def test_a_script_reads_a_file_and_its_chart_and_files_are_saved(tmp_path):
    (tmp_path / "sales é.csv").write_text("n\n1\n2\n")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/total.txt").write_text("mine")
    (tmp_path / "job.py").write_text(
        "import pandas as pd\ntable = pd.read_csv('sales é.csv')\ntable.plot()\n"
        "print(table.n.sum(), file=open('total.txt', 'w'), flush=True)\nprint('done')"
    )
    result = warmcell("run", "job.py", "--file", "sales é.csv", "--out", "out", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "done\n")
    assert Image.open(tmp_path / "out/chart-1.png").width > 300
    texts = {path.name: path.read_text() for path in tmp_path.glob("out/*.txt")}
    assert texts == {"total.txt": "mine", "total-2.txt": "3\n"}


def test_a_notebook_stops_at_its_first_error(tmp_path):
    cells = [nbformat.v4.new_code_cell(code) for code in ("print(1)", "1 / 0", "print(3)")]
    cells.insert(0, nbformat.v4.new_markdown_cell("# Title"))
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "n.ipynb")
    result = warmcell("run", "n.ipynb", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "1\n")
    assert "ZeroDivisionError: division by zero" in result.stderr


def test_json_is_all_that_is_printed(tmp_path):
    execution = json.loads(warmcell("run", "--json", "-c", "print('a'); 1 + 1", cwd=tmp_path).stdout)
    assert (execution["status"], execution["stdout"], execution["text"]) == ("ok", "a\n", "2")
    assert list(tmp_path.iterdir()) == []


def test_a_timeout():
    result = warmcell("run", "--timeout", "0.5", "-c", "while True: pass")
    assert (result.returncode, "`timeout` of 0.5 s" in result.stderr) == (124, True)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "either a file to run, or -c CODE"),
        (["missing.py"], "does not exist"),
        (["bad.ipynb"], "bad.ipynb"),
        (["-c", "1", "--memory-mib", "2G"], "must be a whole number"),
        (["-c", "1", "--image", "nope"], "warmcell image build --recipe"),
    ],
)
def test_a_mistake_gets_its_cause_and_no_traceback(tmp_path, arguments, complaint):
    (tmp_path / "bad.ipynb").write_text("{}")
    result = warmcell("run", *arguments, cwd=tmp_path)
    assert result.returncode in (1, 2)
    assert complaint in result.stderr
    assert "Traceback" not in result.stderr
