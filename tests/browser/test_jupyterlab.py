"""JupyterLab on the `warmcell` kernel, in Chromium."""

import json
import os
import subprocess
import sys

import nbformat
import psutil
from playwright.sync_api import expect

from helpers import vmms, wait_for

CELLS = [
    "import pandas as pd\nsales = pd.read_csv('sales.csv')\nsales.plot.bar(x='city', figsize=(5, 1.5));",
    "import ipywidgets\nipywidgets.interact(lambda n: f'twice is {2 * n}', n=(0, 10));",
    "f'still {len(sales)} rows'",
]


def test_a_csv_a_chart_a_slider_and_a_sleep(page, template, tmp_path):
    (folder := tmp_path / "work").mkdir()
    (folder / "sales.csv").write_text("city,units\nOslo,3\n東京,5\nΑθήνα,2\n")
    metadata = {"kernelspec": {"name": "warmcell", "display_name": "Python (warmcell)", "language": "python"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)), metadata=metadata),
        folder / "n.ipynb",
    )
    command = [
        sys.executable,
        "-m",
        "jupyterlab",
        "--allow-root",
        "--no-browser",
        "--ip=127.0.0.1",
        "--port=0",
    ]
    command += ["--IdentityProvider.token=t", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    env = os.environ | {"JUPYTER_RUNTIME_DIR": str(tmp_path), "WARMCELL_IDLE_SUSPEND": "4"}
    with subprocess.Popen(command, cwd=folder, env=env) as lab:
        try:
            info = tmp_path / f"jpserver-{lab.pid}.json"
            wait_for(
                lambda: (
                    info.exists()
                    and info.read_text().endswith("}")
                    and psutil.Process(lab.pid).net_connections()
                )
            )
            page.goto(json.loads(info.read_text())["url"] + "lab/tree/n.ipynb?token=t")
            expect(page.get_by_text("Python (warmcell) | Idle")).to_be_visible()
            cells = page.locator(".jp-Notebook .jp-CodeCell")

            def run(number):
                cells.nth(number).locator(".cm-content").press("Control+Enter")
                return cells.nth(number).locator(".jp-OutputArea").first

            expect(run(0).locator("img")).to_be_visible()
            expect(widget := run(1)).to_contain_text("twice is 10")
            widget.get_by_role("slider").press("ArrowRight")
            expect(widget).to_contain_text("twice is 12")
            for wake, expected in (
                (lambda: run(2), "still 3 rows"),
                (lambda: widget.get_by_role("slider").press("ArrowRight") or widget, "twice is 14"),
            ):
                wait_for(lambda: not vmms(lab.pid))
                expect(page.get_by_text("Python (warmcell) | Idle")).to_be_visible()
                expect(wake()).to_contain_text(expected)
        finally:
            lab.terminate()
