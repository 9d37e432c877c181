"""How much host memory a large upload takes, in the gateway and the VM together."""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from report import gateway, hardware


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024)
    size, samples = parser.parse_args().mib, []
    with tempfile.TemporaryDirectory() as folder, gateway(Path(folder)) as server:
        kernel = server.create()
        processes = [server.process, *server.process.children(recursive=True)]

        def noise() -> Iterator[bytes]:
            for _ in range(size):
                samples.append(
                    sum(info.rss - info.shared for info in (p.memory_info() for p in processes)) >> 20
                )
                yield os.urandom(1 << 20)

        start = time.perf_counter()
        server.http.put(f"{kernel}/files/noise", content=noise()).raise_for_status()
        seconds = time.perf_counter() - start
        [stored] = server.http.get(f"{kernel}/files/").json()
    print(f"{hardware()}; {stored['size'] >> 20} MiB stored in {seconds:.0f} s")
    early = max(samples[: size // 10])
    print(f"private memory: {samples[0]} MiB before, {early} by a tenth, {max(samples)} at most")


if __name__ == "__main__":
    main()
