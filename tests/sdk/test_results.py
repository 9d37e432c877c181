"""Results that a model can use."""

import json

import msgspec
import pytest

from helpers import Peer
from warmcell import Sandbox


@pytest.fixture(scope="module")
def shared(template):
    with Sandbox() as box:
        box.run("import matplotlib.pyplot as plt, numpy as np, pandas as pd, seaborn as sns")
        box.run("df = pd.DataFrame({'k': list('aab'), 'g': list('uvu'), 'n': [1, 2, 4], 'm': [3, 5, 7]})")
        yield box


def test_each_kind_of_result(box):
    ran = box.run(
        "import pandas as pd, plotly.express as px\n"
        "df = pd.DataFrame({'n': [1, 2]}); px.bar(df).show(); df.plot(title='T')\n"
        "display(df); df.to_csv('out.csv')"
    )
    assert (ran.images[0][:4], ran.plotly[0]["data"][0]["type"], ran.files) == (
        b"\x89PNG",
        "bar",
        ["out.csv"],
    )
    assert ("<table" in ran.html[-1], ran.tables[0].rows, ran.charts[0].title) == (True, [[1], [2]], "T")
    assert "[line chart, title 'T']\n  n: x=[0.0, 1.0] y=[1.0, 2.0]" in ran.render()


def test_a_table_is_strict_json_and_bounded(shared):
    ran = shared.run(
        "import decimal\npd.DataFrame({'f': [np.nan, np.inf], 't': pd.to_datetime(['2024-01-02', None]), "
        "'o': [decimal.Decimal('1.10'), 10**30], 's': ['x' * 999, None], "
        "3: pd.array([1, None])}, index=['a', 'b'])"
    )
    json.loads(msgspec.json.encode(ran), parse_constant=pytest.fail)
    [table] = ran.tables
    assert [(column.name, column.type) for column in table.columns][1::4] == [
        ("f", "float64"),
        ("3", "Int64"),
    ]
    assert table.rows == [
        ["a", None, "2024-01-02T00:00:00", "1.10", "x" * 500 + "…", 1],
        ["b", None, None, str(10**30), None, None],
    ]
    [table] = shared.run("pd.Series(range(10**5), name='n')").tables
    assert (len(table.rows), table.total_rows, table.truncated) == (100, 10**5, True)
    assert shared.run("df.groupby(['k', 'g']).n.sum()").tables[0].rows[-1] == ["b", "u", 4]


@pytest.mark.parametrize(
    ("code", "kind", "series"),
    [
        ("plt.plot([1, 2], [3, np.nan], label='l'); plt.axhline(1)", "line", [("l", [1, 2], [3, None])]),
        ("plt.plot(['a', 'b'], [1, 2], 'o')", "scatter", [(None, ["a", "b"], [1, 2])]),
        ("plt.plot(pd.to_datetime(['2024-01-02']), [1])", "line", [(None, ["2024-01-02T00:00:00"], [1])]),
        (
            "pd.Series([1, 2, 3], pd.date_range('2024', periods=3, freq='MS')).plot()",
            "line",
            [(None, ["2024-01", "2024-02", "2024-03"], [1, 2, 3])],
        ),
        ("df.set_index('k').n.plot()", "line", [("n", list("aab"), [1, 2, 4])]),
        (
            "df.plot.bar(x='k', width=1)",
            "bar",
            [("n", list("aab"), [1, 2, 4]), ("m", list("aab"), [3, 5, 7])],
        ),
        ("plt.barh(['a', 'b'], [1, 2])", "bar", [(None, [1, 2], ["a", "b"])]),
        ("plt.bar([2020, 2021], [1, 2])", "bar", [(None, [2020, 2021], [1, 2])]),
        ("sns.barplot(df, x='k', y='n', hue='g')", "bar", [("u", ["a", "b"], [1, 4]), ("v", ["a"], [2])]),
        ("df.plot.scatter('n', 'm', c='n')", "scatter", [(None, [1, 2, 4], [3, 5, 7])]),
        ("plt.hist([0, 1, 1, 4], bins=2, label='h')", "histogram", [("h", [0, 2, 4], [3, 1])]),
        ("plt.pie([1, 3], labels=['a', 'b'])", "pie", [(None, ["a", "b"], [0.25, 0.75])]),
        ("plt.imshow([[1]])", "other", []),
    ],
)
def test_a_chart_as_data(shared, code, kind, series):
    [chart] = shared.run(f"{code}; plt.title('T'); plt.xlabel('X'); plt.ylabel('Y'); plt.show()").charts
    assert (chart.kind, chart.title, chart.x_label, chart.y_label) == (kind, "T", "X", "Y")
    assert [(one.label, one.x, one.y) for one in chart.series] == series


def test_a_long_series_is_sampled(shared):
    [chart] = shared.run("plt.plot(np.arange(50_000)); plt.show()").charts
    assert (chart.truncated, chart.series[0].points, chart.series[0].y[-1]) == (True, 50_000, 49_950)


async def test_a_notebook_gets_only_the_usual_forms(kernel):
    peer = Peer(kernel)
    await peer.execute("import pandas; pandas.DataFrame({'a': [1]})")
    assert set((await peer.next("execute_result")).read(dict)["data"]) == {"text/plain", "text/html"}
