"""Removes a process's jails, temporary folders and cgroups once it has ended, however it ended.

Run as a script, with NUL-terminated orders on a pipe that only that process writes to. An order is a path,
or +N to kill the process group N, or -N to take that back, or @T to kill the groups, even while the process
lives, for as long as CLOCK_BOOTTIME is past T.
"""

import os
import select
import time

NEVER = float("inf")
WATCH_INTERVAL = 0.05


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
    paths: list[str] = []
    groups: set[int] = set()
    rest, deadline = b"", NEVER
    while True:
        if not select.select([0], [], [], None if deadline == NEVER else WATCH_INTERVAL)[0]:
            data = b""
        elif not (data := os.read(0, 1 << 16)):
            return paths, groups
        *orders, rest = (rest + data).split(b"\0")
        for order in orders:
            if order.startswith(b"+"):
                groups.add(int(order))
            elif order.startswith(b"-"):
                groups.discard(-int(order))
            elif order.startswith(b"@"):
                deadline = float(order[1:])
            else:
                paths.append(os.fsdecode(order))
        if time.clock_gettime(time.CLOCK_BOOTTIME) > deadline:
            kill(groups)


def kill(groups: set[int]) -> None:
    for group in groups:
        try:  # noqa: SIM105 (contextlib is slow to import)
            os.killpg(group, 9)
        except OSError:
            pass


def main() -> None:
    paths, groups = read_orders()
    kill(groups)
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
