"""Runs one cell for a caller that is not a Jupyter client.

The work is a task of its own, which holds the kernel's turn until the cell is over. The caller waits for it
only as long as its timeout allows. So the call is bounded, and yet no cell is left running with nobody to
stop it.
"""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any

import msgspec

from warmcell._util import aio
from warmcell.errors import GuestError, InvalidInput, KernelDead, Unavailable, Unsupported, WarmcellError
from warmcell.execution import Error, Execution, Listener
from warmcell.kernel import dispatch, files
from warmcell.kernel.collector import Collector
from warmcell.kernel.kernel import Kernel
from warmcell.kernel.lifecycle import State
from warmcell.protocol.factory import is_for_abandoned
from warmcell.protocol.message import Message
from warmcell.workspace import all_changes
from warmcell_guest.shared import extensions
from warmcell_guest.shared.wire import Capability, Lane

INTERRUPTS = 10  # a second apart, before a cell that will not stop is given up on
STOP_TIMEOUT = 15.0  # seconds past its timeout that a call waits for its cell to be stopped
EXIT_TIMEOUT = 30.0  # seconds that ipykernel may take to end after `exit()`, before it is made to

_LISTING_TIMEOUT = 2.0  # and after that, for the names of the cell's files
_REPLY_TIMEOUT = 3.0  # after `idle`
_INTERRUPTS_BEFORE_BLAMING_CLIENTS = 2


async def execute(
    kernel: Kernel,
    code: str,
    *,
    timeout: float | None = None,
    store_history: bool = True,
    env: Mapping[str, str] = {},
    forms: str = "warmcell",
    listener: Listener | None = None,
) -> Execution:
    """Run `code` once earlier cells have finished. `timeout` counts from now, and so includes that wait.

    A timeout, or cancelling this call, interrupts the cell, or withdraws it if it has not been sent. If
    interrupts do not stop it, the kernel is restarted. A slow `listener` slows the cell, and hears even
    what the Execution has no room for. `env` is set while the cell runs.
    """
    call = _Call(kernel, {"code": code, "store_history": store_history}, env, forms, listener)
    try:
        execution = await call.result(timeout)
        if not code.startswith(extensions.SERVICE_CALL):  # nobody would see it
            execution.restarted = kernel.take_restarted() or call.was_cut_off_by_restart
        return execution
    finally:
        call.leave()


class _Call:
    def __init__(
        self,
        kernel: Kernel,
        cell: dict[str, object],
        env: Mapping[str, str],
        forms: str,
        listener: Listener | None,
    ) -> None:
        self._kernel = kernel
        self._env = env
        self._forms = forms
        self._process = kernel.process
        self._listener = listener
        self._collector = Collector()
        self._changes = aio.Notifier()
        self._request: Message | None = None  # once it has been sent
        self._watchers: list[asyncio.Task[None]] = []
        self._failure: Exception | None = None  # the listener's
        self._unread: str | None = None  # why the listener was given up on
        self._must_stop = self._is_over = self._has_called_exit = False
        self._outcome = "will be interrupted as soon as the kernel can be reached"
        self._work = aio.spawn(self._run(cell), logged=False)
        self._work.add_done_callback(lambda _: self._changes.notify())

    @property
    def was_cut_off_by_restart(self) -> bool:
        """Whether a new process has taken the place of the cell's, even at someone's request."""
        kernel = self._kernel
        is_new = kernel.state in (State.STARTING, State.RUNNING) and kernel.process is not self._process
        return bool(self._request) and is_new

    async def result(self, timeout: float | None) -> Execution:
        done = self._work.done
        if await self._changes.until(done, timeout):
            return self._report(self._work.result())
        if not self._request:
            return self._timed_out(timeout, "before the kernel was free, so the cell was not run")
        was_running = not self._is_over
        self._stop()
        await self._changes.until(lambda: self._is_over or done() or self._is_out_of_reach(), STOP_TIMEOUT)
        if self._is_over and not await self._changes.until(done, _LISTING_TIMEOUT):
            self._collector.execution.truncated = True
        execution = self._work.result() if done() else self._so_far()
        if was_running:
            return self._timed_out(timeout, f"and the cell {self._outcome}")
        return self._report(execution)

    def leave(self) -> None:
        """Note that the caller has gone, with its result or without."""
        self._drop_listener()
        if self._request:
            self._stop()
        else:
            self._work.cancel()

    def _report(self, execution: Execution) -> Execution:
        if self._failure:
            raise self._failure
        if self._unread:
            execution.status = "error"
            execution.error = Error("OutputNotRead", f"{self._unread}, so the cell {self._outcome}")
        return execution

    def _so_far(self) -> Execution:
        """A copy of the Execution, since the work may go on after the caller has left."""
        execution = self._collector.finish()
        return msgspec.structs.replace(execution, results=list(execution.results))

    def _timed_out(self, timeout: float | None, how: str) -> Execution:
        execution = self._so_far()
        message = f"the `timeout` of {timeout:g} s ran out {how}"
        if self._kernel.waiting_for:
            message += f"; the kernel is waiting for {self._kernel.waiting_for}"
        traceback = execution.error.traceback if execution.error else []
        execution.status, execution.error = "timeout", Error("TimeoutError", message, traceback)
        return execution

    async def _run(self, cell: dict[str, object]) -> Execution:
        kernel = self._kernel
        if kernel.cell_turn.locked() and kernel.state is State.SUSPENDED:
            await kernel.resume()  # the call ahead of us is frozen
        async with kernel.cell_turn:
            await self._wait_until_free()
            await self._changed_files()  # what came before is not this cell's
            self._subscriber = kernel.subscribe()
            self._subscriber.on_stall = self._give_up_on_listener
            try:
                await self._send(cell)
                await self._changes.until(lambda: self._has_ended() or self._must_stop)
                if not self._has_ended():
                    await self._stop_cell()
                self._is_over = True
                self._changes.notify()
                return await self._conclude()
            finally:
                self._subscriber.close()
                for watcher in self._watchers:
                    watcher.cancel()

    async def _wait_until_free(self) -> None:
        """Wait for other clients' cells. Sent behind one, ours could not be withdrawn or interrupted."""
        kernel = self._kernel
        await kernel.recovered()
        await kernel.resume()
        process = kernel.process
        while not await process.link.changes.until(lambda: not process.activity.occupied or process.over, 1):
            pass
        await kernel.recovered()

    async def _changed_files(self) -> list[str]:
        paths = set()
        try:
            async for change in all_changes(lambda: files.changed(self._kernel)):
                paths.add(change.path)
        except KernelDead:
            if not self._request:
                raise
            self._collector.execution.truncated = True  # it has ended just after the cell, as at `exit()`
        except GuestError as error:
            notice = files.not_saved_yet(error)
            if self._request:
                self._collector.execution.stderr += notice
            return []
        return sorted(paths)

    async def _send(self, cell: dict[str, object]) -> None:
        content = {**cell, "silent": False, "allow_stdin": False, "stop_on_error": False}
        session = self._subscriber.id.decode()
        metadata: dict[str, object] = {extensions.WANTS_DATA: "e2b" if self._forms == "e2b" else True}
        if self._env:
            async with self._kernel.awake() as link:
                if not link.supports(Capability.CELLS):
                    raise Unsupported(
                        "this kernel began under an earlier warmcell, which had no `env` for one cell; "
                        "restart this kernel to use it"
                    )
            metadata[extensions.CELL_ENV] = dict(self._env)
        request = Message.new(Lane.SHELL, "execute_request", content, session=session, metadata=metadata)
        await dispatch.send(self._kernel, self._subscriber, request)
        self._request, self._process = request, self._kernel.process
        self._listen()

    def _listen(self) -> None:
        assert self._request is not None
        for watcher in self._watchers:
            watcher.cancel()
        self._watchers = [
            asyncio.create_task(work) for work in (self._collect(self._request), self._await_exit())
        ]
        for watcher in self._watchers:
            watcher.add_done_callback(lambda _: self._changes.notify())

    async def _collect(self, request: Message) -> None:
        collector = self._collector
        while not (collector.idle and collector.replied):
            try:
                async with asyncio.timeout(_REPLY_TIMEOUT if collector.idle else None):
                    message = await self._subscriber.receive()
            except TimeoutError:
                collector.give_up_on_reply()
                return
            if not message:
                return
            if message.parent_id == request.id and not is_for_abandoned(message):
                await self._hear(message)

    async def _hear(self, message: Message) -> None:
        try:
            event = self._collector.add(message)
            self._has_called_exit |= _announces_exit(message)
        except InvalidInput:
            event, self._collector.execution.truncated = None, True
        self._changes.notify()
        if event and self._listener:
            try:
                await self._listener(event)
            except Exception as error:
                self._failure, self._listener = error, None
                self._stop()

    async def _await_exit(self) -> None:
        kernel = self._kernel
        await kernel.changes.until(
            lambda: kernel.process is not self._process or kernel.state is State.DEAD or kernel.state.is_final
        )

    def _has_ended(self) -> bool:
        return any(watcher.done() for watcher in self._watchers)

    def _is_behind_another(self) -> bool:
        """Whether another client's cell has slipped in ahead. That one is not ours to stop."""
        return not self._collector.begun and bool(self._process.activity.working) and not self._has_ended()

    def _is_out_of_reach(self) -> bool:
        return self._is_behind_another() or bool(self._process.waiting_for)

    def _stop(self) -> None:
        self._must_stop = True
        self._changes.notify()

    def _drop_listener(self) -> None:
        """Go on without the listener, which may be so slow that it hides the cell's end."""
        if self._listener:
            self._listener = None
            if self._request and not self._has_ended():
                self._listen()

    def _give_up_on_listener(self, reason: str) -> None:
        if self._listener:
            self._unread = reason.replace("this client", "the caller")
            self._drop_listener()
            self._stop()

    async def _stop_cell(self) -> None:
        """Interrupt the cell, several times: ipykernel loses an interrupt just before a cell begins."""
        while self._is_behind_another():
            await asyncio.sleep(0.05)
        for attempt in range(1, INTERRUPTS + 1):
            if not self._collector.idle:
                with contextlib.suppress(WarmcellError):
                    await self._kernel.interrupt_cell()
            if await self._changes.until(self._has_ended, 1):
                break
            self._drop_listener()
            if attempt >= _INTERRUPTS_BEFORE_BLAMING_CLIENTS:
                self._kernel.drop_slow_subscribers()  # the cell may have stopped, behind their output
        if self._has_ended() or self._collector.idle:
            await self._changes.until(self._has_ended)
            self._outcome = "was interrupted"
            return
        self._outcome = "would not stop, so the kernel is being restarted and its variables are lost"
        try:
            await self._kernel.restart(unasked=True)
        except WarmcellError as error:
            self._outcome = f"would not stop, and the kernel could not be restarted: {error}"
        else:
            self._outcome = "would not stop, so the kernel was restarted and its variables are lost"

    async def _conclude(self) -> Execution:
        execution = self._collector.finish()
        if self._collector.idle and self._collector.replied:
            with contextlib.suppress(Unavailable):
                execution.files = await self._changed_files()
            if self._has_called_exit:
                await self._see_exit_through()
        elif self._kernel.state is State.RELEASED:
            raise Unavailable("the gateway is stopping; the cell is frozen, and goes on when it is back")
        else:
            cause = self._process.over or self._subscriber.closed
            execution.status, execution.error = "died", Error("KernelDead", f"the kernel has ended: {cause}")
            await self._kernel.recovered()
        return execution

    async def _see_exit_through(self) -> None:
        """ipykernel replies first and exits afterwards. A cell that was sent in between would be lost."""
        try:
            async with asyncio.timeout(EXIT_TIMEOUT):
                await self._await_exit()
        except TimeoutError:
            with contextlib.suppress(WarmcellError):
                await self._kernel.restart(unasked=True)
        await self._kernel.recovered()


class _Payload(msgspec.Struct):
    source: str = ""
    keepkernel: Any = False


class _Payloads(msgspec.Struct):
    payload: list[_Payload] = []


def _announces_exit(message: Message) -> bool:
    if message.type != "execute_reply" or b"ask_exit" not in message.content:
        return False
    return any(one.source == "ask_exit" and not one.keepkernel for one in message.read(_Payloads).payload)
