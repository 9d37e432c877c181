"""What the host can ask of the agent, on the Link's AGENT lane.

A call is a JSON object `{"id", "call", "args"}` and any binary parts. Its answer is `{"id", "result"}`
or `{"id", "error", "errno"}`, and any binary parts. The one message that is not an answer is `{"exit"}`.

Quick calls are answered by the agent's loop, at once. All others go to its Worker, and so are done and
answered in the order that they came.
"""

import contextlib
import json
import signal
from collections.abc import Callable
from functools import partial
from typing import Any

from warmcell_guest.agent import system
from warmcell_guest.agent.fs.files import FileAccess
from warmcell_guest.agent.fs.workspace import Workspace
from warmcell_guest.agent.platforms import Platform
from warmcell_guest.agent.worker import Worker
from warmcell_guest.agent.workload import Workload
from warmcell_guest.common import immortalize
from warmcell_guest.shared import wire
from warmcell_guest.shared.extensions import FILES_WRITTEN
from warmcell_guest.shared.wire import Lane, Parts

_QUICK_CALLS = frozenset({"signal", "cpu_seconds", "wake", "identify", "settle"})
_SHUTDOWN_REQUEST = [
    b"<IDS|MSG>",
    b"",
    b'{"msg_id": "halt", "msg_type": "shutdown_request", "version": "5.3"}',
    b"{}",
    b"{}",
    b'{"restart": true}',
]


class Handlers:
    def __init__(
        self,
        platform: Platform,
        workload: Workload,
        workspace: Workspace,
        worker: Worker,
        to_kernel: Callable[[Lane, Parts], None],
        to_host: Callable[[Parts], None],
    ) -> None:
        """`to_kernel` and `to_host` are called only in the loop's thread."""
        self._platform = platform
        self._identity = system.Identity()
        self._workload = workload
        self._workspace = workspace
        self._to_kernel = to_kernel
        self._to_host = to_host
        self._worker = worker
        self._files = FileAccess(platform, workspace)

    def receive(self, parts: Parts) -> None:
        request = json.loads(parts[0])
        if request["call"] in _QUICK_CALLS and not request["args"].get("used_disk"):
            self._to_host(self._answer(request, parts[1:]))
        else:
            self._worker.submit(lambda: self._post(self._answer(request, parts[1:])))

    def report_exit(self, code: int) -> None:
        """Tell the host that ipykernel has ended, once its files are saved. It may kill us on hearing."""
        out_of_memory = code == -signal.SIGKILL and self._workload.group.oom_kills() > 0
        report = {"exit": {"code": code, "out_of_memory": out_of_memory}}
        self._worker.submit(self._kill_and_sync)
        self._worker.submit(partial(self._post, [json.dumps(report).encode()]))

    def _post(self, message: Parts) -> None:
        self._worker.post(partial(self._to_host, message))

    def _answer(self, request: dict[str, Any], data: Parts) -> Parts:
        try:
            result = getattr(self, "on_" + request["call"])(*data, **request["args"])
            if isinstance(result, bytes):
                return [json.dumps({"id": request["id"]}).encode(), result]
            answer = [json.dumps({"id": request["id"], "result": result}, ensure_ascii=False).encode()]
            if not wire.fits(Lane.AGENT, answer):
                raise ValueError("the answer is too large")
            return answer
        except Exception as error:  # every call gets an answer
            cause, number = getattr(error, "strerror", None) or repr(error), getattr(error, "errno", None)
            return [json.dumps({"id": request["id"], "error": cause, "errno": number}).encode()]

    def _kill_and_sync(self) -> None:
        self._workload.group.kill()
        self._platform.sync()

    def on_identify(
        self,
        entropy: bytes,
        *,
        now_ns: int,
        names: dict[str, str],
        session: str,
        env: dict[str, str] | None = None,
        used_disk: bool = False,
        share_with: str | None = None,
        keep_random_state: bool = False,
        hook: str = "on_clone",
    ) -> None:
        """Make this clone unique. The host sends it nothing else until this is answered.

        A copy of a kernel that is in use gets no `env`.
        """
        self._platform.set_clock(now_ns)
        self._platform.reseed(entropy)
        self._identity.renew(**names)
        self._files.close_all()
        self._workspace.attach(used_disk=used_disk, client=share_with)
        self._workload.run_hook(
            hook, {"session": session, "env": env, "keep_random_state": keep_random_state}
        )
        if used_disk:
            self._worker.submit(self._workspace.scan)  # the start does not wait for it

    def on_hook(self, *, hook: str) -> None:
        self._workload.run_hook(hook)

    def on_refresh(self, *, superseded: list[str], touched: list[str]) -> None:
        """The shared folder has newer files than our `superseded` ones, and other names in `touched`."""
        for action, paths in ((self._files.remove, superseded), (self._files.touch, touched)):
            for path in paths:
                with contextlib.suppress(OSError):
                    action(path)
        self._workspace.invalidate()
        self._workspace.share.ask_again()

    def on_wake(self, *, now_ns: int) -> None:
        self._platform.set_clock(now_ns)
        self._workspace.share.ask_again()

    def on_flush(self) -> None:
        if self._workspace.share.client:
            self._workspace.find_changes()
            if self._workspace.changes["share"].are_waiting():
                self._workspace.share.tell(FILES_WRITTEN)
        self._platform.sync()

    def on_settle(self) -> None:
        immortalize.freeze()
        self._platform.settle()

    def on_halt(self, *, grace: float) -> None:
        """End the user's processes, giving ipykernel `grace` seconds to close its files.

        If the files cannot be saved as they are, this fails before it ends anything.
        """
        self._platform.sync()
        if grace:
            self._workload.signal(signal.SIGINT)
            self._worker.post(partial(self._to_kernel, Lane.CONTROL, _SHUTDOWN_REQUEST))
            self._workload.wait(grace)
        self._kill_and_sync()

    def on_signal(self, *, number: int) -> None:
        self._workload.signal(number)

    def on_cpu_seconds(self) -> float:
        return self._workload.group.cpu_seconds()

    def on_changed_files(self, *, since: str = "cell") -> list[tuple[str, int, int]]:
        """If the files cannot be saved this fails, and the next call reports them."""
        self._workspace.find_changes()
        self._platform.keep_files()
        return self._workspace.changes[since].take()

    def on_list_files(self, *, path: str, after: str) -> list[dict[str, object]]:
        return self._files.entries(path, after)

    def on_remove_file(self, *, path: str) -> bool:
        """Answers true, to say that no `flush` is needed."""
        try:
            self._files.remove(path)
        finally:
            self._workspace.invalidate()
        self._platform.commit()
        return True

    def on_open_file(self, *, handle: int, path: str) -> int | None:
        return self._files.open(handle, path)

    def on_read_file(self, *, handle: int) -> bytes:
        return self._files.read(handle)

    def on_create_file(self, *, handle: int) -> None:
        self._files.create(handle)

    def on_write_file(self, data: bytes, *, handle: int) -> None:
        self._files.write(handle, data)

    def on_publish_file(self, *, handle: int, path: str) -> bool:
        """Answers true, to say that no `flush` is needed."""
        try:
            self._files.publish(handle, path)
        finally:
            self._workspace.invalidate()
        return True

    def on_close_file(self, *, handle: int) -> None:
        self._files.close(handle)
