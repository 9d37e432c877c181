"""No resume stalls, whenever the snapshot was taken. `scripts/test lab --resumes N` sets the count."""

import collections
import contextlib
import os
import random
import re
import statistics
import subprocess
import time

import httpx

from helpers import DEADLINE, WARMCELL

RESUMES = int(os.environ.get("LAB_RESUMES", "12"))
RESUMES_PER_GATEWAY = 30
TOKEN = "a-token-for-the-lab-and-nowhere-else"

# A snapshot of a guest that is reading often falls in the middle of an interrupt.
SET_UP = """
import mmap, os, threading
count, reading = 0, threading.Event()
with open("block", "wb") as file: file.write(bytes(4096))
def read():
    block, buffer = os.open("block", os.O_RDONLY | os.O_DIRECT), mmap.mmap(-1, 4096)
    while reading.wait(): os.preadv(block, [buffer], 0)
threading.Thread(target=read, daemon=True).start()
"""
# It needs the memory, and interrupts from both the disk and the Link.
COUNT = """
reading.clear()
count += 1
with open("count", "ab", buffering=0) as file: file.write(b"."); os.fsync(file)
print(count, os.path.getsize("count"))
"""


@contextlib.contextmanager
def serving(folder):
    """Run `warmcell serve`, and give a client of it. Leaving stops it, which suspends its kernels."""
    command = [*WARMCELL, "serve", "--port=0", "--pool=0", f"--token={TOKEN}", f"--state-dir={folder}/state"]
    with (
        (folder / "log").open("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            url = re.search(r"http://[\d.:]+", process.stdout.readline())
            assert url, "the gateway did not start"
            headers = {"Authorization": f"token {TOKEN}"}
            with httpx.Client(base_url=url[0], headers=headers, timeout=2 * DEADLINE) as http:
                yield http
            process.terminate()
            assert process.wait(DEADLINE) == 0
        except BaseException:
            process.kill()
            print(*(folder / "log").read_text().splitlines()[-20:], sep="\n")
            raise


class CountingKernel:
    """A kernel on a gateway that counts its resumes, in memory and on disk."""

    def __init__(self, http):
        self.http = http
        self.path = f"/api/kernels/{http.post('/api/kernels', json={}).raise_for_status().json()['id']}"
        self.seconds = []  # from each request that woke it to the answer
        self.execute(SET_UP)

    def post(self, route, **body):
        response = self.http.post(f"{self.path}/{route}", json=body)
        assert response.is_success, response.text
        return response.json()

    def execute(self, code):
        execution = self.post("execute", code=code, timeout=DEADLINE)
        assert execution["status"] == "ok", execution
        return execution["stdout"]

    def resume(self):
        assert self.http.get(self.path).json()["warmcell"]["state"] == "suspended"
        start, count = time.monotonic(), len(self.seconds) + 1
        assert self.execute(COUNT) == f"{count} {count}\n"
        self.seconds.append(time.monotonic() - start)


def suspend_at_once(kernel, draws):
    kernel.post("suspend")


def suspend_after_a_pause(kernel, draws):
    time.sleep(draws.uniform(0, 0.3))  # to vary what the guest is doing, not to wait for anything
    kernel.post("suspend")


def suspend_while_reading(kernel, draws):
    kernel.execute("reading.set()")
    kernel.post("suspend")


def roll_back(kernel, draws):
    kernel.post("checkpoints", name="before")
    kernel.execute(COUNT)
    kernel.post("checkpoints/before/rollback")


WAYS_TO_SLEEP = [*[suspend_at_once] * 4, *[suspend_after_a_pause, suspend_while_reading] * 2, roll_back]


def test_no_resume_stalls(template, tmp_path):
    draws, ways, start = random.Random(0), collections.Counter(), time.monotonic()
    with serving(tmp_path) as http:
        kernel = CountingKernel(http)
    while (left := RESUMES - len(kernel.seconds)) > 0:
        with serving(tmp_path) as kernel.http:
            kernel.resume()
            ways["restart_the_gateway"] += 1
            for way in draws.choices(WAYS_TO_SLEEP, k=min(left, RESUMES_PER_GATEWAY) - 1):
                way(kernel, draws)
                kernel.resume()
                ways[way.__name__] += 1
                if len(kernel.seconds) % 10 == 0:
                    print(f"{len(kernel.seconds)} resumes", flush=True)
    print(f"{len(kernel.seconds)} resumes in {time.monotonic() - start:.0f} s, none stalled: {dict(ways)}")
    median, slowest = statistics.median(kernel.seconds), max(kernel.seconds)
    print(f"A resume and a cell took {median:.1f} s at the median, and {slowest:.1f} s at most")
