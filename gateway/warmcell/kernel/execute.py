"""Runs one cell for a caller that is not a Jupyter client."""

import asyncio
import contextlib

from warmcell import waiting
from warmcell.errors import InvalidInput, KernelDead, LinkError, Unavailable, WarmcellError
from warmcell.execution import Error, Execution, Listener
from warmcell.kernel import files, mail
from warmcell.kernel.collector import Collector
from warmcell.kernel.kernel import Kernel
from warmcell.kernel.lifecycle import State
from warmcell.message import Message
from warmcell.workspace import all_changes
from warmcell_guest import media
from warmcell_guest.wire import Lane

INTERRUPTS = 10  # a second apart, before a cell that will not stop is given up on
_START_PATIENCE = 10.0
_REPLY_PATIENCE = 3.0  # after `idle`


async def execute(
    kernel: Kernel,
    code: str,
    *,
    timeout: float | None = None,
    store_history: bool = True,
    listener: Listener | None = None,
) -> Execution:
    """Run `code` once earlier cells have finished. `timeout` counts from when it begins.

    A timeout, or cancelling this call, interrupts the cell; if that does not stop it, the kernel is
    restarted. A slow `listener` slows the cell, and hears even what the Execution has no room for.
    """
    if kernel.turn.locked() and kernel.state is State.SUSPENDED:
        await kernel.resume()  # the call ahead of us is frozen
    async with kernel.turn:
        # A notebook's cell may be running. Sent behind it, ours could neither be withdrawn nor interrupted.
        await kernel.recovered()
        await kernel.resume()
        life = kernel.life
        while not await life.link.changes.until(lambda: not life.activity.occupied or life.over, 1):
            pass
        await kernel.recovered()
        await _changed(kernel)
        run = _Run(kernel, listener)
        try:
            return await run.run({"code": code, "store_history": store_history}, timeout)
        except (asyncio.CancelledError, Exception):
            await waiting.uninterrupted(run.abandon())
            raise
        finally:
            run.close()


async def _changed(kernel: Kernel) -> list[str]:
    return sorted({change.path async for change in all_changes(lambda: files.changed(kernel))})


class _Run:
    def __init__(self, kernel: Kernel, listener: Listener | None) -> None:
        self._kernel = kernel
        self._life = kernel.life
        self._listener = listener
        self._client = kernel.clients.add()
        self._collector = Collector()
        self._changes = waiting.Changes()
        self._tasks: list[asyncio.Task[None]] = []
        self._sent: Message | None = None

    async def run(self, cell: dict[str, object], timeout: float | None) -> Execution:
        content = {**cell, "silent": False, "allow_stdin": False, "stop_on_error": False}
        request = Message.new(
            Lane.SHELL,
            "execute_request",
            content,
            session=self._client.id.decode(),
            metadata={media.WANTS_DATA: True},
        )
        await mail.send(self._kernel, self._client, request)
        self._sent, self._life = request, self._kernel.life
        self._listen()

        # A kernel that is stuck, and not just behind another client's cell, must not outlast the timeout.
        while not await self._changes.until(lambda: self._collector.begun or self._ended(), _START_PATIENCE):
            if timeout and not self._life.activity.working:
                break
        if not await self._changes.until(self._ended, timeout):
            return await self._time_out(timeout or 0)
        return await self._conclude()

    async def abandon(self) -> None:
        if self._sent:
            self._drop_listener()
            with contextlib.suppress(WarmcellError):
                await self._stop_cell()

    def close(self) -> None:
        self._client.close()
        for task in self._tasks:
            task.cancel()

    def _listen(self) -> None:
        assert self._sent is not None
        for task in self._tasks:
            task.cancel()
        self._tasks = [
            asyncio.create_task(work) for work in (self._collect(self._sent), self._await_end_of_life())
        ]
        for task in self._tasks:
            task.add_done_callback(lambda _: self._changes.notify())

    def _drop_listener(self) -> None:
        """It may have failed, or be so slow that it hides the cell's end from us."""
        if self._listener:
            self._listener = None
            self._listen()

    def _ended(self) -> bool:
        return any(task.done() for task in self._tasks)

    async def _collect(self, request: Message) -> None:
        collector = self._collector
        while not (collector.idle and collector.replied):
            try:
                message = await asyncio.wait_for(
                    self._client.receive(), _REPLY_PATIENCE if collector.idle else None
                )
            except TimeoutError:
                collector.give_up_on_reply()
                return
            if not message:
                return
            if message.parent_id == request.id:
                try:
                    event = collector.add(message)
                except InvalidInput:
                    event, collector.execution.truncated = None, True
                self._changes.notify()
                if event and self._listener:
                    await self._listener(event)

    async def _await_end_of_life(self) -> None:
        kernel = self._kernel
        await kernel.changes.until(
            lambda: kernel.life is not self._life or kernel.state is State.DEAD or kernel.retired
        )

    async def _conclude(self) -> Execution:
        if self._tasks[0].done():
            self._tasks[0].result()  # what the listener raised is the caller's
        execution = self._collector.finish()
        if self._collector.idle and self._collector.replied:
            with contextlib.suppress(KernelDead, LinkError, Unavailable):
                execution.files = await _changed(self._kernel)
        elif self._kernel.retired:
            raise Unavailable("the gateway is stopping; the cell is frozen, and goes on when it is back")
        else:
            cause = self._life.over or self._client.closed
            execution.status, execution.error = "died", Error("KernelDead", f"the kernel has ended: {cause}")
        return execution

    async def _time_out(self, timeout: float) -> Execution:
        stopped = await self._stop_cell()
        execution = await self._conclude()
        outcome = (
            "was interrupted"
            if stopped
            else "would not stop, so the kernel was restarted and its variables are lost"
        )
        traceback = execution.error.traceback if execution.error else []
        execution.status = "timeout"
        execution.error = Error(
            "TimeoutError", f"the cell ran for its `timeout` of {timeout:g} s and {outcome}", traceback
        )
        return execution

    async def _stop_cell(self) -> bool:
        """Say whether an interrupt was enough. ipykernel loses one that comes just before a cell begins."""
        while not (self._collector.begun or self._ended()) and self._life.activity.working:
            await asyncio.sleep(0.05)  # another client's cell slipped in ahead, and is not ours to stop
        for _ in range(INTERRUPTS):
            if self._ended() or self._collector.idle:
                await self._changes.until(self._ended, 2 * _REPLY_PATIENCE)
                return True
            with contextlib.suppress(KernelDead, LinkError):
                await self._kernel.signal()
            if await self._changes.until(self._ended, 1):
                return True
            self._drop_listener()
        await self._kernel.restart()
        return False
