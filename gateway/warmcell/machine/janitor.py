"""Removes a process's temporary folders and cgroups once it has ended, however it ended.

Run as a script, with NUL-separated paths on a pipe that only that process writes to.
"""

import os
import sys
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
        import shutil  # only now: the janitor starts while a user waits for a first result

        shutil.rmtree(path)


def main() -> None:
    for path in map(os.fsdecode, sys.stdin.buffer.read().split(b"\0")[:-1]):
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
