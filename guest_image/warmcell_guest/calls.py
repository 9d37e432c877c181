"""What the host can ask of the agent, on the Link's AGENT lane.

A call is a JSON object `{"id", "call", "args"}` and any binary parts. Its answer is `{"id", "result"}`
or `{"id", "error", "errno"}`, and any binary parts. The one message that is not an answer is `{"exit"}`.
"""

import contextlib
import json
import signal
from collections.abc import Callable

from warmcell_guest import freezing, system
from warmcell_guest.changes import Changes
from warmcell_guest.files import Files
from warmcell_guest.media import FILES_WRITTEN
from warmcell_guest.platforms import Platform
from warmcell_guest.wire import Lane, Parts
from warmcell_guest.workload import Workload
from warmcell_guest.workspace import Workspace

_SHUTDOWN_REQUEST = [
    b"<IDS|MSG>",
    b"",
    b'{"msg_id": "halt", "msg_type": "shutdown_request", "version": "5.3"}',
    b"{}",
    b"{}",
    b'{"restart": true}',
]


class Calls:
    def __init__(
        self,
        platform: Platform,
        workload: Workload,
        workspace: Workspace,
        to_kernel: Callable[[Lane, Parts], None],
    ) -> None:
        self._platform = platform
        self._identity = system.Identity()
        self._workload = workload
        self._workspace = workspace
        self._to_kernel = to_kernel
        self._files = Files(workspace)
        self._changes = {"cell": Changes(), "share": Changes()}  # by who is asking

    def answer(self, parts: Parts) -> Parts:
        request = json.loads(parts[0])
        try:
            result = getattr(self, "on_" + request["call"])(*parts[1:], **request["args"])
        except Exception as error:  # if process 1 ends, so does the VM
            cause = getattr(error, "strerror", None) or repr(error)
            return [
                json.dumps(
                    {"id": request["id"], "error": cause, "errno": getattr(error, "errno", None)}
                ).encode()
            ]
        if isinstance(result, bytes):
            return [json.dumps({"id": request["id"]}).encode(), result]
        return [json.dumps({"id": request["id"], "result": result}, ensure_ascii=False).encode()]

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
        self._workspace.take_up(used_disk=used_disk, client=share_with)
        self._workload.run_hook(
            hook, {"session": session, "env": env, "keep_random_state": keep_random_state}
        )

    def on_hook(self, *, hook: str) -> None:
        self._workload.run_hook(hook)

    def on_refresh(self, *, superseded: list[str], touched: list[str]) -> None:
        """The shared folder has newer files than our `superseded` ones, and other names in `touched`."""
        for action, paths in ((self._files.remove, superseded), (self._files.touch, touched)):
            for path in paths:
                with contextlib.suppress(OSError):
                    action(path)
        self._workspace.look_again()
        self._workspace.share.ask_again()

    def on_wake(self, *, now_ns: int) -> None:
        self._platform.set_clock(now_ns)
        self._workspace.share.ask_again()

    def on_flush(self) -> None:
        if self._workspace.share.client and self._changes["share"].are_waiting(self._workspace.own):
            self._workspace.share.tell(FILES_WRITTEN)
        self._platform.sync()

    def on_settle(self) -> None:
        freezing.freeze()
        self._platform.settle()

    def on_halt(self, *, grace: float) -> None:
        """End the user's processes, giving ipykernel `grace` seconds to close its files."""
        if grace:
            self._workload.signal(signal.SIGINT)
            self._to_kernel(Lane.CONTROL, _SHUTDOWN_REQUEST)
            self._workload.wait(grace)
        self._workload.group.kill()
        self._platform.sync()

    def on_signal(self, *, number: int) -> None:
        self._workload.signal(number)

    def on_cpu_seconds(self) -> float:
        return self._workload.group.cpu_seconds()

    def on_changed_files(self, *, since: str = "cell") -> list[tuple[str, int, int]]:
        self._platform.keep_files()
        return self._changes[since].since_last(self._workspace.own)

    def on_list_files(self, *, path: str, after: str) -> list[dict[str, object]]:
        return self._files.entries(path, after)

    def on_remove_file(self, *, path: str) -> None:
        self._files.remove(path)
        self._workspace.look_again()

    def on_open_file(self, *, handle: int, path: str) -> int | None:
        return self._files.open(handle, path)

    def on_read_file(self, *, handle: int) -> bytes:
        return self._files.read(handle)

    def on_create_file(self, *, handle: int) -> None:
        self._files.create(handle)

    def on_write_file(self, data: bytes, *, handle: int) -> None:
        self._files.write(handle, data)

    def on_publish_file(self, *, handle: int, path: str) -> None:
        self._files.publish(handle, path)
        self._workspace.look_again()

    def on_close_file(self, *, handle: int) -> None:
        self._files.close(handle)
