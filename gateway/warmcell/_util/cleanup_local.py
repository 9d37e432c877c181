"""Removes a process's jails, temporary folders and cgroups once it has ended, however it ended.

Run as a script, with NUL-terminated orders on a pipe that only that process writes to. An order is a path,
or +N to kill the process group N, or -N to take that back.
"""

import os
import time


def remove(path: str) -> None:
    if path.startswith("/sys/fs/cgroup/"):
        # A cgroup's files cannot be unlinked, and its folder only once its processes are gone.
        for folder, _, _ in os.walk(path, topdown=False):
            with open(f"{folder}/cgroup.procs") as members:  # a jail that was still being made
                for pid in members:
                    os.kill(int(pid), 9)
            os.rmdir(folder)
    else:
        import shutil  # only now: this script starts while a user waits for a first result

        shutil.rmtree(path)


def read_orders() -> tuple[list[str], set[int]]:
    """The paths and the process groups, once the pipe has closed."""
    paths, groups, rest = [], set(), b""
    while data := os.read(0, 1 << 16):
        *orders, rest = (rest + data).split(b"\0")
        for order in orders:
            if order.startswith(b"+"):
                groups.add(int(order))
            elif order.startswith(b"-"):
                groups.discard(-int(order))
            else:
                paths.append(os.fsdecode(order))
    return paths, groups


def main() -> None:
    paths, groups = read_orders()
    for group in groups:
        try:  # noqa: SIM105 (contextlib is slow to import)
            os.killpg(group, 9)
        except OSError:
            pass
    for path in paths:
        for _ in range(200):
            try:
                remove(path)
                break
            except OSError:
                if not os.path.exists(path):
                    break
                time.sleep(0.05)


if __name__ == "__main__":
    main()
