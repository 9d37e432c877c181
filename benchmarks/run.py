"""Runs the benchmarks on each backend that this host has. Exits with 1 if a target is missed."""

import argparse
import asyncio
import itertools
import random
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

import asleep
import cluster
import data
import doors
import files
import loads
import neighbours
import packages
import report
import scale
import soak
import states
import steps
from races import Races
from report import Row
from warmcell.errors import WarmcellError
from warmcell.image.prepare import prepare
from warmcell.image.template import Template
from warmcell.settings import Settings

BACKENDS = {
    "firecracker": {"backend": "firecracker"},
    "qemu-kvm": {"backend": "qemu", "accelerator": "kvm"},
    "qemu-tcg": {"backend": "qemu", "accelerator": "tcg"},
    "gvisor": {"backend": "gvisor"},
}
DEFAULT_PARTS = (
    *("gateway", "notebooks", "local", "boot", "steps", "states", "data", "files"),
    *("loads", "neighbours", "packages", "doors"),
)
PARTS = (*DEFAULT_PARTS, "asleep", "soak", "cluster", "scale")


def measure(template: Template, backend: str, options: argparse.Namespace) -> Iterator[Row]:
    settings = BACKENDS[backend]
    races = Races(template, settings, options.rounds)
    flags = [f"--{name}={value}" for name, value in settings.items()]
    is_qemu, no_pool = settings["backend"] == "qemu", [*flags, "--pool=0"]
    every = {
        "gateway": races.through_gateways(),
        "notebooks": races.in_a_jupyter_server(),
        "local": races.locally(),
        "boot": races.against_a_cold_boot(rounds=2),
        "steps": steps.measure(template, options.rounds),
        "states": states.measure(no_pool, with_targets=is_qemu),
        "data": data.measure(no_pool, settings),
        "loads": loads.measure(no_pool, with_targets=is_qemu),
        "neighbours": neighbours.measure(no_pool),
        "packages": packages.measure(settings, options.rounds),
        "doors": doors.measure(no_pool),
        "files": files.measure(no_pool),
        "asleep": asleep.measure(no_pool),
        "cluster": cluster.measure(no_pool),
        "scale": scale.measure() if backend == options.backend[-1] else iter(()),  # it has no real VM
        "soak": soak.measure(no_pool, options.kills, options.seed, options.out / f"soak-{backend}.log"),
    }
    return itertools.chain.from_iterable(every[part] for part in options.part)


def main() -> bool:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument("--backend", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument(
        "--part", nargs="+", choices=PARTS, default=DEFAULT_PARTS, help="by default, all but the last four"
    )
    parser.add_argument("--rounds", type=int, choices=range(1, 1001), default=20, metavar="N")
    parser.add_argument("--kills", type=int, default=50, metavar="N", help="of the soak, on each backend")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="for the soak's choices")
    parser.add_argument(
        "--out", type=Path, default=Path("benchmarks/results"), help="for JSON, chart and logs"
    )
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    print(f"{report.hardware()}; {options.rounds} rounds")
    results: dict[str, list[Row]] = {}
    for name in options.backend:
        try:
            template = asyncio.run(prepare(Settings.load(BACKENDS[name]), print))
        except WarmcellError as error:
            print(f"\n{name} is left out: {error}")
            continue
        print(f"\n{f'{name} {template.backend.version}':52} {'figure':>7}  target       median and p95")
        for row in measure(template, name, options):
            print(row, flush=True)
            results.setdefault(name, []).append(row)
            report.write_json(results, options.out / "results.json")
    if any(row.sides for rows in results.values() for row in rows):
        report.draw(results, options.out / "results.png")
    print(f"\nThe results are in {options.out}")
    return bool(results) and all(row.met for rows in results.values() for row in rows)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    sys.exit(0 if main() else 1)
