"""Vanna's `ask`, with the model's plotting code in a VM. Needs warmcell[vanna]."""

import sqlite3
from pathlib import Path
from tempfile import TemporaryDirectory

from vanna.legacy.base import VannaBase
from vanna.legacy.mock import MockEmbedding, MockLLM, MockVectorDB

from warmcell.integrations.vanna import SandboxedPlots


class MyVanna(SandboxedPlots, MockVectorDB, MockLLM, MockEmbedding):  # yours has a real store and model
    def __init__(self) -> None:
        VannaBase.__init__(self)
        plotting = "import socket; fig = px.bar(df, x='region', y='units', title=socket.gethostname())"
        self.script = iter(["SELECT * FROM sales;", plotting])

    def submit_prompt(self, prompt, **_):
        return next(self.script)


with TemporaryDirectory() as folder:
    path = str(Path(folder, "shop.db"))
    sqlite3.connect(path).executescript("CREATE TABLE sales AS SELECT 'north' AS region, 12 AS units")
    vanna = MyVanna()
    vanna.connect_to_sqlite(path)
    _, _, figure = vanna.ask("Units by region?", print_results=False, auto_train=False)

print(f"a {figure.data[0].type} chart, drawn on {figure.layout.title.text}")
