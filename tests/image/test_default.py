"""What the default image holds."""

import pytest

from helpers import run, value

LABEL = "Latin кириллица ελληνικά 漢字 かな 한글 हिन्दी বাংলা தமிழ் తెలుగు ไทย ខ្មែរ አማርኛ العربية עברית"


async def test_the_promised_packages_work(kernel):
    code = """
        import ipywidgets, numpy, openpyxl, pandas as pd, plotly.express as px, pyarrow, scipy.linalg, seaborn
        table = pd.DataFrame({"a": [1, 2]})
        table.to_excel("t.xlsx"); table.to_parquet("t.parquet")
        sums = [int(read.a.sum()) for read in (pd.read_excel("t.xlsx"), pd.read_parquet("t.parquet"))]
        sums, round(scipy.linalg.det([[2, 0], [0, 3]])), px.bar(table).data[0].type
    """
    assert await value(kernel, code) == ([3, 3], 6, "bar")
    assert (await run(kernel, "%%bash\necho $((6 * 7))")).stdout == "42\n"


async def test_what_is_imported_by_habit_is_there_and_is_not_preloaded(kernel):
    names = """
        anywidget bs4 docx duckdb networkx pdfplumber polars pptx psycopg pypdf reportlab requests
        sklearn.linear_model sqlalchemy statsmodels.api sympy tabulate tqdm xlrd xlsxwriter yaml
    """
    modules = names.split()
    assert await value(kernel, f"import sys\n[name for name in {modules} if name in sys.modules]") == []
    code = f"""
        import {", ".join(modules)}, io, pandas as pd, plotly.graph_objects as go, pytz
        [table] = pd.read_html(io.StringIO(pd.DataFrame(dict(a=[1, 2])).to_html(index=False)))
        total = duckdb.sql("select sum(a) from frame", connection=duckdb.connect().register("frame", table))
        total.fetchall(), table.to_markdown()[0], len(go.FigureWidget().data), polars.Series([1, 2]).sum()
    """
    assert await value(kernel, code) == ([(3,)], "|", 0, 3)


async def test_the_usual_commands_work(kernel):
    script = """%%bash -e
        echo 42 > n; zip -q n.zip n; file -b --mime-type n.zip; unzip -p n.zip | jq .+1
        sqlite3 :memory: 'select 44'; curl -s file://$PWD/n; git init -qb main; git branch --show-current
        TZ=Asia/Tokyo date -d @0 +%H; grep -m1 -o BEGIN /etc/ssl/certs/ca-certificates.crt
    """
    expected = ["application/zip", "43", "44", "42", "main", "09", "BEGIN"]
    assert (await run(kernel, script)).stdout.split() == expected


@pytest.mark.parametrize(
    "style",
    [
        "",
        "import seaborn; seaborn.set_theme()",
        "import matplotlib; matplotlib.rcParams['font.sans-serif'] = ['SimHei']",
    ],
)
async def test_a_chart_has_a_glyph_for_every_label(kernel, style):
    draw = "import matplotlib.pyplot as plt; plt.title({!r}); plt.show()"
    drawn = await run(kernel, f"{style}\n{draw.format(LABEL)}")
    assert ("image/png" in drawn.results[0].data, drawn.stderr) == (True, "")
    assert "missing from font" in (await run(kernel, draw.format("\U00013000"))).stderr


async def test_preloads_are_imported_but_not_named(kernel):
    code = "import sys\n'pandas' in sys.modules, 'matplotlib.pyplot' in sys.modules, 'pd' in dir()"
    assert await value(kernel, code) == (True, True, False)
