"""What the default image holds."""

import pytest

from helpers import run, value

LABEL = "Latin кириллица ελληνικά 漢字 かな 한글"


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


@pytest.mark.parametrize("style", ["", "import seaborn; seaborn.set_theme()"])
async def test_a_chart_has_a_glyph_for_every_label(kernel, style):
    draw = "import matplotlib.pyplot as plt; plt.title({!r}); plt.show()"
    drawn = await run(kernel, f"{style}\n{draw.format(LABEL)}")
    assert ("image/png" in drawn.results[0].data, drawn.stderr) == (True, "")
    assert "missing from font" in (await run(kernel, draw.format("\U00013000"))).stderr


async def test_preloads_are_imported_but_not_named(kernel):
    code = "import sys\n'pandas' in sys.modules, 'matplotlib.pyplot' in sys.modules, 'pd' in dir()"
    assert await value(kernel, code) == (True, True, False)
