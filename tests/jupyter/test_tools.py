"""The tools that people already have."""

import base64
import io
import json
import os
import subprocess
import sys

import nbclient
import nbformat
import pexpect
import pytest
from jupyter_client.manager import run_kernel
from PIL import Image

from helpers import DEADLINE, ROOT, output_of, warmcell
from warmcell.protocol import kernelspec

pytestmark = pytest.mark.usefixtures("template")


def test_nbclient_runs_the_example():
    notebook = nbclient.execute(nbformat.read(ROOT / "examples/sales.ipynb", 4), timeout=DEADLINE)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    charts = [output.data["image/png"] for output in outputs if "image/png" in output.get("data", {})]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert [Image.open(io.BytesIO(base64.b64decode(chart))).width > 300 for chart in charts] == [True] * 3
    assert any("<table" in output.get("data", {}).get("text/html", "") for output in outputs)
    [notice] = [output.text for output in outputs if output.get("name") == "stderr"]
    assert notice.startswith("warmcell: saved as warmcell-out/summary.xlsx")


def test_nbclient_sees_a_crash_as_a_dead_kernel_with_its_cause():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("import os; os.abort()")])
    with pytest.raises(nbclient.exceptions.DeadKernelError):
        nbclient.execute(notebook, kernel_name="warmcell")
    assert "signal 6" in notebook.cells[0].outputs[-1].evalue


def test_papermill(tmp_path):
    cells = [
        nbformat.v4.new_code_cell("n = 1", metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell("n * 2"),
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "in.ipynb")
    options = ["-k", "warmcell", "-l", "python", "-p", "n", "21"]
    subprocess.run(
        [sys.executable, "-m", "papermill", "in.ipynb", "out.ipynb", *options], cwd=tmp_path, check=True
    )
    assert nbformat.read(tmp_path / "out.ipynb", 4).cells[-1].outputs[0].data["text/plain"] == "42"


def test_jupyter_console():
    arguments = ["-m", "jupyter_console", "--kernel", "warmcell", "--simple-prompt", "--no-confirm-exit"]
    console = pexpect.spawn(sys.executable, arguments, env=os.environ | {"TERM": "dumb"}, timeout=DEADLINE)
    console.expect_exact("In [1]")
    console.sendline("import socket; socket.gethostname()")
    console.expect("warmcell-[0-9a-f]{12}")
    console.expect_exact("In [2]")
    console.sendeof()
    console.expect(pexpect.EOF)
    assert console.wait() == 0


def test_the_shipped_kernelspec_is_the_one_that_the_code_describes():
    assert json.loads((ROOT / "kernelspec/kernel.json").read_text()) == kernelspec.spec()


def test_an_installed_kernelspec_starts_a_vm(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("CHOSEN", "yes")
    monkeypatch.chdir(tmp_path)
    flags = ["--image", "default", "--workspace", "write", "--pass-env", "CHOSEN", "--project-root", "."]
    assert warmcell("kernelspec", "install", "--name", "boxed", *flags).returncode == 0
    assert (tmp_path / "kernels/boxed/logo-64x64.png").exists()
    with run_kernel(kernel_name="boxed") as client:
        output_of(client, "!echo $CHOSEN $USER $PWD >written")
    assert (tmp_path / "written").read_text() == f"yes user {tmp_path}\n"
