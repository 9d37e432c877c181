"""An execution as text for a model, within a budget."""

import json
from typing import TYPE_CHECKING

from warmcell._util import text

if TYPE_CHECKING:
    from warmcell.execution import Chart, Error, Execution, Result

MIN_BUDGET = 200

_POINTS_SHOWN = 12


def render(execution: "Execution", budget: int) -> str:
    """The error may take half of the budget, or whatever the output leaves."""
    sections = [
        execution.stdout,
        execution.stderr and f"[stderr]\n{execution.stderr}",
        *map(_result, execution.results),
        execution.files and f"[files written: {', '.join(execution.files)}]",
        execution.truncated and "[there was more output than is kept]",
    ]
    output = "\n".join(section.rstrip("\n") for section in sections if isinstance(section, str) and section)
    output = text.without_colour(output)
    if not execution.error:
        return shorten(output, budget) or "[no output]"
    error = _error(execution.error, max(budget // 2, budget - len(output) - 1))
    return f"{shorten(output, budget - len(error) - 1)}\n{error}".lstrip("\n")


def shorten(whole: str, budget: int) -> str:
    """Its head and its tail, in at most `budget` characters."""
    if len(whole) <= budget:
        return whole
    kept = budget - len(_gap(len(whole)))
    if kept <= 0:
        return whole[: max(budget, 0)]
    return whole[: kept - kept // 2] + _gap(len(whole) - kept) + whole[len(whole) - kept // 2 :]


def _gap(characters: int) -> str:
    return f"\n[... {characters} characters left out ...]\n"


def _error(error: "Error", budget: int) -> str:
    summary = f"{error.name}: {error.value}".rstrip(": ")
    trace = "\n".join(error.traceback).strip("-\n").rstrip().removesuffix(":").removesuffix(summary).rstrip()
    summary = shorten(summary, budget)
    return f"{shorten(trace, budget - len(summary) - 1)}\n{summary}".lstrip("\n")


def _result(result: "Result") -> str:
    if result.charts:
        return "\n".join(map(_chart, result.charts))
    if result.plotly:
        return "[a plotly figure]"
    if any(kind.startswith("image/") for kind in result.data):
        return "[an image]"
    plain = result.data.get("text/markdown") or result.data.get("text/plain")
    if result.html and str(plain).startswith("<IPython.core.display."):
        return result.html
    return plain if isinstance(plain, str) else f"[{', '.join(result.data)}]"


def _chart(chart: "Chart") -> str:
    def points(values: list[object]) -> str:
        shown = [
            float(f"{value:.6g}") if isinstance(value, float) else value for value in values[:_POINTS_SHOWN]
        ]
        return json.dumps(shown, ensure_ascii=False)[:-1] + (", ...]" if len(values) > _POINTS_SHOWN else "]")

    labels = {"title": chart.title, "x": chart.x_label, "y": chart.y_label}
    heading = ", ".join(
        [f"{chart.kind} chart", *(f"{name} {label!r}" for name, label in labels.items() if label)]
    )
    rows = [f"  {one.label or one.kind}: x={points(one.x)} y={points(one.y)}" for one in chart.series]
    return "\n".join([f"[{heading}]", *rows])
