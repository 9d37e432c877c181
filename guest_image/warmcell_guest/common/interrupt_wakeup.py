"""Makes Python notice an interrupt that it has slept through.

Its handler for a signal only sets a flag. If that happens just before a call such as `time.sleep` blocks,
nothing looks at the flag until the call returns. With one processor that moment is long, and follows every
`print`. So after an interrupt we send a signal that does nothing but make Python look.
"""

import contextlib
import os
import signal
import threading

_WAKEUP = signal.SIGURG
_PAUSES = (0.1, 0.4, 1.5)  # a nudge can be slept through too


def accept() -> None:
    """In the kernel process."""
    signal.signal(_WAKEUP, lambda *_: None)


class Waker:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._superseded = threading.Event()

    def begin(self) -> None:
        self._superseded.set()
        self._superseded = threading.Event()
        threading.Thread(target=self._wake, args=[self._superseded], daemon=True).start()

    def _wake(self, superseded: threading.Event) -> None:
        for pause in _PAUSES:
            if not superseded.wait(pause):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._pid, _WAKEUP)
