"""Figures beside their targets: printed, as JSON, and as a chart."""

import dataclasses
import json
import math
import os
import platform
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Self


@dataclasses.dataclass
class Side:
    """One contender's samples."""

    name: str
    samples: list[float]

    @property
    def p50(self) -> float:
        return statistics.median(self.samples)

    @property
    def p95(self) -> float:
        return sorted(self.samples)[math.ceil(0.95 * len(self.samples)) - 1]

    def __str__(self) -> str:
        return f"{self.p50:.1f}" if len(self.samples) == 1 else f"{self.p50:.1f} (p95 {self.p95:.1f})"


@dataclasses.dataclass
class Row:
    name: str
    value: float
    target: float | None = None
    detail: str = ""
    sides: Sequence[Side] = ()

    @classmethod
    def ratio(cls, name: str, ours: Side, theirs: Side, target: float | None, unit: str = "ms") -> Self:
        return cls(
            name, ours.p50 / theirs.p50, target, f"{ours} {unit}; {theirs.name} {theirs}", (ours, theirs)
        )

    @property
    def met(self) -> bool:
        return self.target is None or self.value <= self.target

    def __str__(self) -> str:
        verdict = "" if self.target is None else f"{'met' if self.met else 'MISSED':6} {self.target:g}"
        return f"{self.name:52} {self.value:7.3f}  {verdict:11}  {self.detail}"


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 30
    return f"{os.cpu_count()} cores of {name}, {memory} GiB, Linux {platform.release().partition('-')[0]}"


def write_json(results: dict[str, list[Row]], path: Path) -> None:
    def plain(row: Row) -> dict[str, object]:
        sides = [{**dataclasses.asdict(side), "p50": side.p50, "p95": side.p95} for side in row.sides]
        return {**dataclasses.asdict(row), "met": row.met, "sides": sides}

    backends = {backend: list(map(plain, rows)) for backend, rows in results.items()}
    path.write_text(json.dumps({"version": 1, "hardware": hardware(), "backends": backends}, indent=1))


def draw(results: dict[str, list[Row]], path: Path) -> None:
    """Each ratio to a peer, as a bar from parity, with its target marked."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.2 + 4.2 * len(results), 5), layout="constrained")
    figure.suptitle(f"warmcell against its peers, as a ratio of medians: left is better\n{hardware()}")
    panels = figure.subplots(1, len(results), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (backend, all_rows) in zip(panels, results.items(), strict=True):
        rows = [row for row in reversed(all_rows) if row.sides]
        colours = [("#2a78b5" if row.met else "#d1603d") if row.target else "#a0a0a0" for row in rows]
        bars = axes.barh([row.name for row in rows], [row.value - 1 for row in rows], 0.6, 1, color=colours)
        axes.bar_label(bars, [f"{row.value:.2g}" for row in rows], padding=3, fontsize=9)
        marked = [(row.target, at) for at, row in enumerate(rows) if row.target]
        axes.vlines([x for x, _ in marked], *([at + by for _, at in marked] for by in (0.3, 0.5)), color="k")
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.set(
            title=backend, xscale="log", xlabel="A tick marks the target. Orange misses it; grey has none"
        )
        axes.xaxis.set_major_formatter("{x:g}")
        axes.use_sticky_edges = False
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
