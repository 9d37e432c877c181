"""A remote notebook's kernel reads a file beside it, and saves another. It runs under any release."""

import tempfile
from pathlib import Path

from jupyter_client.manager import run_kernel

with tempfile.TemporaryDirectory() as project:
    (folder := Path(project, "notebooks")).mkdir()
    Path(project, ".git").mkdir()
    (folder / "in").write_text("read")
    with run_kernel(kernel_name="warmcell", cwd=str(folder)) as client:
        client.execute_interactive("!cat in >out", output_hook=lambda _: None)
    print((folder / "warmcell-out/out").read_text())
