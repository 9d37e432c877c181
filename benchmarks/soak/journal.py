"""What happened in a soak: the counts, and each violation with what led to it."""

import collections
import statistics
import sys
import time
from collections.abc import Iterable, Iterator

from report import Row
from soak.model import Kernel


class Journal:
    def __init__(self) -> None:
        self.kills = 0
        self.stops = collections.Counter[str]()
        self.seconds = collections.defaultdict[str, list[float]](
            list
        )  # of each acknowledged request, by kind
        self.in_flight_at_kills = collections.Counter[str]()
        self.memories = collections.Counter[str]()  # "kept" and "lost", as each new gateway reports them
        self.violations: list[str] = []
        self._began = time.monotonic()

    def note(self, kernel: Kernel, event: str) -> None:
        kernel.history.append(f"{time.strftime('%H:%M:%S')} {event}")

    def violation(self, what: str, kernel: Kernel | None = None) -> None:
        """It is shown at once too, since a soak is long."""
        about = f"kernel {kernel.id}: " if kernel else ""
        heading = f"{time.strftime('%H:%M:%S')}, after {self.stops.total()} stops: {about}{what}"
        self.violations.append("\n    ".join([*heading.splitlines(), *(kernel.history if kernel else ())]))
        print(f"VIOLATION at {self.violations[-1]}", file=sys.stderr, flush=True)

    def rows(self, kinds: Iterable[str], seed: int) -> Iterator[Row]:
        seconds = time.monotonic() - self._began
        stops = ", ".join(f"{count} by {how}" for how, count in sorted(self.stops.items()))
        yield Row("Kills", self.kills, detail=f"in {seconds:.0f} s, with seed {seed}. Stops: {stops}")
        for kind in kinds:
            median = f"{statistics.median(self.seconds[kind]):.2f} s each; " if self.seconds[kind] else ""
            detail = f"{median}{self.in_flight_at_kills[kind]} in flight at a kill"
            yield Row(f"Acknowledged: {kind}", len(self.seconds[kind]), detail=detail)
        detail = f"{self.memories['lost']} more had `memory_lost`"
        yield Row("Kernels found with their memory after a stop", self.memories["kept"], detail=detail)
        yield Row("Violations", len(self.violations), 0, "".join(f"\n  {text}" for text in self.violations))
