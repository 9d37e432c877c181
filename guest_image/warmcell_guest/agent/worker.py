"""The thread that does the agent's slow work, so that its loop is never held up."""

import contextlib
import os
import queue
import threading
import traceback
from collections import deque
from collections.abc import Callable

Job = Callable[[], object]


class Worker:
    """Runs jobs one at a time, in the order that they were submitted.

    A job hands what only the loop may do to `post`. When `descriptor` is readable, call `run_posted`.
    """

    def __init__(self) -> None:
        self.descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._posted: deque[Job] = deque()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, job: Job) -> None:
        self._jobs.put(job)

    def post(self, job: Job) -> None:
        self._posted.append(job)
        os.eventfd_write(self.descriptor, 1)

    def run_posted(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.descriptor)
        while self._posted:
            attempt(self._posted.popleft())

    def _work(self) -> None:
        while True:
            attempt(self._jobs.get())


def attempt(job: Job) -> None:
    """Run a job for a thread that must go on. An exception is shown on the console."""
    try:
        job()
    except Exception:
        with contextlib.suppress(Exception):
            traceback.print_exc()
