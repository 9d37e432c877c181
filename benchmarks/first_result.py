"""Time from asking for a kernel to its first result: warmcell beside a stock local ipykernel.

Both are started by the same KernelManager, alternately, and run the same first cell, which imports pandas
and pyplot. The clock stops when the result arrives. Exits with 1 if the ratio misses the target.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
import time

from jupyter_client.manager import AsyncKernelManager

from report import hardware
from warmcell.image.prepare import prepare
from warmcell.settings import Settings

CELL = "import pandas as pd, matplotlib.pyplot as plt; 1 + 1"
TARGET = 0.5


async def first_result(kernelspec: str) -> float:
    start = time.perf_counter()
    manager = AsyncKernelManager(kernel_name=kernelspec)
    await manager.start_kernel(stderr=subprocess.DEVNULL)
    client = manager.client()
    client.start_channels()
    try:
        # Not `wait_for_ready`, which ends with a fixed 200 ms sleep. The welcome says that we are subscribed.
        await client.get_iopub_msg(timeout=60)
        client.execute(CELL)
        while (message := await client.get_iopub_msg(timeout=60))["msg_type"] != "execute_result":
            if message["msg_type"] == "error":
                raise RuntimeError(message["content"]["evalue"])
        return time.perf_counter() - start
    finally:
        client.stop_channels()
        await manager.shutdown_kernel(now=True)


async def main(rounds: int) -> bool:
    backend = (await prepare(Settings.load(), print)).backend
    times: dict[str, list[float]] = {"warmcell": [], "python3": []}
    for _ in range(rounds + 1):
        for kernelspec, samples in times.items():
            samples.append(await first_result(kernelspec))
    print(f"{hardware()}; {', '.join(backend.describe().values())}; {rounds} rounds")
    medians = []
    for label, (_, *samples) in zip(("warmcell", "stock ipykernel"), times.values(), strict=True):
        medians.append(statistics.median(samples))  # the first round only fills the disk cache
        print(f"{label:16} median {medians[-1]:.3f} s   range {min(samples):.3f} to {max(samples):.3f} s")
    ratio = medians[0] / medians[1]
    print(f"ratio {ratio:.2f}, target {TARGET}: {'met' if ratio <= TARGET else 'MISSED'}")
    return ratio <= TARGET


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    sys.exit(0 if asyncio.run(main(parser.parse_args().rounds)) else 1)
