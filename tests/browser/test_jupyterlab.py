"""JupyterLab on the `warmcell` kernel, in Chromium."""

import contextlib
import json
import os
import subprocess
import sys

import nbformat
import psutil
from playwright.sync_api import expect

from fake.index import Index
from helpers import files_in, vmms, wait_for, write_files

LAB = [
    *(sys.executable, "-m", "jupyterlab", "--allow-root", "--no-browser", "--ip=127.0.0.1", "--port=0"),
    *("--IdentityProvider.token=t", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]
SALES = "city,units\nOslo,3\n東京,5\nΑθήνα,2\n"


def notebook(*cells):
    metadata = {"kernelspec": {"name": "warmcell", "display_name": "Python (warmcell)", "language": "python"}}
    return nbformat.writes(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=metadata)
    )


@contextlib.contextmanager
def jupyterlab(root, **variables):
    runtime = root.with_name("runtime")
    env = os.environ | {"JUPYTER_RUNTIME_DIR": str(runtime)} | variables
    with subprocess.Popen(LAB, cwd=root, env=env) as lab:
        try:
            info = runtime / f"jpserver-{lab.pid}.json"
            wait_for(lambda: info.exists() and info.read_text().endswith("}"))
            wait_for(psutil.Process(lab.pid).net_connections)
            lab.url = json.loads(info.read_text())["url"]
            yield lab
        finally:
            lab.terminate()


def open_notebook(page, lab, path):
    page.goto(f"{lab.url}lab/tree/{path}?token=t&reset")
    expect(page.get_by_text("Python (warmcell) | Idle")).to_be_visible()


def run(page, number):
    cell = page.locator(".jp-NotebookPanel:visible .jp-CodeCell").nth(number)
    # An error shows before its cell has ended, and ipykernel aborts whatever is sent until then.
    expect(page.locator(".jp-NotebookPanel:visible").get_by_text("[*]:")).to_have_count(0)
    expect(page.get_by_text("Python (warmcell) | Idle")).to_be_visible()
    cell.locator(".cm-content").press("Control+Enter")
    return cell.locator(".jp-OutputArea").first


def test_a_csv_a_chart_a_slider_and_a_sleep(page, template, tmp_path):
    cells = [
        "import pandas as pd\nsales = pd.read_csv('sales.csv')\nsales.plot.bar(x='city', figsize=(5, 1.5));",
        "import ipywidgets\nipywidgets.interact(lambda n: f'twice is {2 * n}', n=(0, 10));",
        "f'still {len(sales)} rows'",
    ]
    write_files(root := tmp_path / "work", {"sales.csv": SALES, "n.ipynb": notebook(*cells)})
    with jupyterlab(root, WARMCELL_IDLE_SUSPEND="4") as lab:
        open_notebook(page, lab, "n.ipynb")
        expect(run(page, 0).locator("img")).to_be_visible()
        expect(widget := run(page, 1)).to_contain_text("twice is 10")
        widget.get_by_role("slider").press("ArrowRight")
        expect(widget).to_contain_text("twice is 12")
        for wake, expected in (
            (lambda: run(page, 2), "still 3 rows"),
            (lambda: widget.get_by_role("slider").press("ArrowRight") or widget, "twice is 14"),
        ):
            wait_for(lambda: not vmms(lab.pid))
            expect(page.get_by_text("Python (warmcell) | Idle")).to_be_visible()
            expect(wake()).to_contain_text(expected)


def test_two_notebooks_hand_results_on_and_a_package_is_added_in_the_middle(page, template, tmp_path):
    """The project has no `.git`, so its root is the server's."""
    clean = "import sys; sys.path.append('../src')\nimport pandas as pd, cleaning\n"
    clean += "cleaning.large(pd.read_csv('../data/sales.csv')).to_csv('../data/clean.csv', index=False)"
    report = [
        "import pandas as pd\nclean = pd.read_csv('../data/clean.csv')\nprint(*clean.city)",
        "import shout",
        "%pip install shout",
        "import shout\nshout.loud(clean.city[0])",
    ]
    files = {
        "data/sales.csv": SALES,
        "src/cleaning.py": "def large(sales): return sales[sales.units > 2]",
        "notebooks/1-clean.ipynb": notebook(clean),
        "notebooks/2-report.ipynb": notebook(*report),
    }
    write_files(root := tmp_path / "project", files)
    (tmp_path / "index").mkdir()
    with Index(tmp_path / "index") as index, jupyterlab(root, WARMCELL_PIP_ALLOW="shout", **index.env) as lab:
        index.add("shout", "1.0", {"shout/__init__.py": "def loud(text): return text.upper()"})
        open_notebook(page, lab, "notebooks/1-clean.ipynb")
        expect(run(page, 0)).to_contain_text("saved as warmcell-out/data/clean.csv")
        page.shoot("project-clean")
        open_notebook(page, lab, "notebooks/2-report.ipynb")
        for number, shown in enumerate(["Oslo 東京", "`%pip install` it", "shout-1.0", "'OSLO'"]):
            expect(run(page, number)).to_contain_text(shown)
    assert files_in(root / "warmcell-out") == {"data/clean.csv": "city,units\nOslo,3\n東京,5\n"}
