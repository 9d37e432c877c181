"""The real Vanna, SQLite and a scripted model."""

import json
import sqlite3
import types

import plotly.graph_objects as go
import plotly.io
import pytest
from vanna.legacy.mock import MockEmbedding, MockLLM, MockVectorDB
from vanna.tools import file_system as file_tools
from vanna.tools import python as python_tools

from warmcell.integrations import figures
from warmcell.integrations.vanna import SandboxedPlots, SandboxFileSystem

pytestmark = pytest.mark.usefixtures("template")


class Stock(MockVectorDB, MockLLM, MockEmbedding):
    def submit_prompt(self, prompt, **_):
        return next(self.script)


class Boxed(SandboxedPlots, Stock):
    pass


@pytest.fixture
def ask(tmp_path):
    with sqlite3.connect(tmp_path / "shop.db") as database:
        database.executescript(
            "create table t (kind, n, odd); insert into t values ('a', 1, 1), ('b', 2, 'x')"
        )

    def ask(kind, plotting):
        vanna = kind.__new__(kind)
        super(MockEmbedding, vanna).__init__()
        vanna.script = iter(["SELECT * FROM t;", f"```python\n{plotting}\n```"])
        vanna.connect_to_sqlite(str(tmp_path / "shop.db"))
        return vanna.ask("How many?", print_results=False, auto_train=False, visualize=True)[2]

    return ask


def test_a_chart_comes_back_as_from_stock_vanna(ask):
    stock, boxed = (
        ask(kind, "fig = px.pie(df, names='kind', values='n', title='T')") for kind in (Stock, Boxed)
    )
    assert json.loads(boxed.to_json()) == json.loads(stock.to_json())
    assert (boxed.data[0].type, boxed.layout.template) == ("pie", plotly.io.templates["plotly_dark"])


def test_code_that_fails_gets_vannas_fallback_and_code_with_no_figure_gets_none(ask):
    assert ask(Boxed, "1 / 0").to_json() == ask(Stock, "1 / 0").to_json()
    assert ask(Boxed, "x = 1") is None


@pytest.mark.parametrize(("kind", "escapes"), [(Stock, True), (Boxed, False)])
def test_plotting_code_reaches_the_host_only_with_stock_vanna(ask, tmp_path, monkeypatch, kind, escapes):
    monkeypatch.setenv("CANARY", "sing")
    read = ask(kind, "import os\nfig = px.bar(df, x='kind', title=os.environ.get('CANARY', 'nothing'))")
    ask(kind, f"open({str(tmp_path / 'canary')!r}, 'w').close()")
    assert (read.layout.title.text, (tmp_path / "canary").exists()) == (
        "sing" if escapes else "nothing",
        escapes,
    )


def test_remote_addresses_are_stripped_and_the_rest_stays(ask):
    url, dot = "http://leak.invalid/x", "data:image/png;base64,AAAA"
    assert url not in ask(Boxed, f"fig = px.bar(df, x='kind').add_layout_image(source='{url}')").to_json()
    hostile = {
        "data": [
            {"type": "choropleth", "geojson": "//leak.invalid"},
            {"type": "image", "source": url, "name": "<" + "style=(" * 10_000},
            {"type": "sankey", "link": {"source": [0, 1]}},
            {"type": "bar", "x": ["http://label.example"], "text": [f"<span style='cursor:url({url})'>a"]},
            {"type": "scattermap", "marker": {"symbol": [url]}},
        ],
        "layout": {
            "images": [{"source": dot}, {"source": "data:image/svg+xml;base64,leak"}],
            "map_style": url,
            "map2": {"style": {"sprite": url}, "layers": [{"source": [url]}]},
            "template": {"layout": {"images": [{"source": url}]}},
            "updatemenus": [{"buttons": [{"method": "relayout", "args": ["images[0].source", url]}]}],
        },
        "frames": [{"layout": {"images": [{"source": url}]}}],
    }
    assert go.Figure(hostile).to_json().count("leak") > 8
    safe = figures.from_json(json.dumps(hostile).encode())
    assert "leak" not in safe.to_json()
    assert (safe.layout.images[0].source, safe.data[2].link.source, safe.data[3].x) == (
        dot,
        (0, 1),
        ("http://label.example",),
    )


async def test_vanna_2s_tools_work_in_a_vm_for_each_user(monkeypatch):
    monkeypatch.setenv("CANARY", "sing")
    files = SandboxFileSystem()
    assert [name for name in file_tools.FileSystem.__abstractmethods__ if not hasattr(files, name)] == []
    ada, bob = (types.SimpleNamespace(user=types.SimpleNamespace(id=name)) for name in ("ada", "bob"))

    async def use(tool, context, **arguments):
        return await tool(files).execute(context, tool(files).get_args_schema()(**arguments))

    try:
        script = (
            "import os, sys, time; print(sys.argv[1], os.environ.get('CANARY')); time.sleep(int(sys.argv[2]))"
        )
        assert (await use(file_tools.WriteFileTool, ada, filename="d/job.py", content=script)).success
        assert not (await use(file_tools.WriteFileTool, ada, filename="d/job.py", content="")).success
        ran = await use(python_tools.RunPythonFileTool, ada, filename="d/job.py", arguments=["a b; c", "0"])
        assert (ran.success, "a b; c None" in ran.result_for_llm) == (True, True)
        late = await use(
            python_tools.RunPythonFileTool, ada, filename="d/job.py", arguments=["", "99"], timeout_seconds=1
        )
        assert "timed out" in late.error
        assert "does not exist" in (await use(python_tools.RunPythonFileTool, bob, filename="d/job.py")).error
        assert (await files.list_files("d", ada), await files.is_directory("d", ada)) == (["job.py"], True)
        assert await files.read_file("d/job.py", ada) == script
        [match] = await files.search_files("'canary", ada, include_content=True)
        assert (match.path, match.snippet) == ("d/job.py", script)
    finally:
        await files.close()
