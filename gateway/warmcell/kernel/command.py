"""Runs one shell command to its end, as a process of its own.

As for a cell, the work is a task that the caller waits for only as long as its timeout allows.
"""

import asyncio
import codecs
import contextlib
import functools

from warmcell._util import aio
from warmcell.errors import GuestError, KernelDead, NotFound, Unavailable
from warmcell.execution import CommandResult, Error, Listener, Status
from warmcell.kernel import files, processes
from warmcell.kernel.collector import Collector
from warmcell.kernel.kernel import Kernel
from warmcell.protocol.processes import Command, NewProcess, Output
from warmcell.workspace import all_changes
from warmcell_guest.shared import calls

STOP_TIMEOUT = 5.0  # seconds past its timeout that a call waits for its command to be killed


async def run_command(kernel: Kernel, command: Command, listener: Listener | None = None) -> CommandResult:
    """Run a command with bash. A timeout, an interrupt or cancelling this call kills its process group."""
    call = _Call(kernel, command, listener)
    work = aio.spawn(call.run(), logged=False)
    try:
        await asyncio.wait([work], timeout=command.timeout)
        if not work.done():
            outcome = "and the command was killed" if call.has_begun else "before the command could start"
            call.stop(
                "timeout", Error("TimeoutError", f"the `timeout` of {command.timeout:g} s ran out {outcome}")
            )
            if call.has_begun:
                await asyncio.wait([work], timeout=STOP_TIMEOUT)
        if work.done():
            work.result()
        return call.result()
    finally:
        call.stop("error", Error("Cancelled", "the caller has left"))


class _Call:
    def __init__(self, kernel: Kernel, command: Command, listener: Listener | None) -> None:
        self.has_begun = False
        self._kernel = kernel
        self._wanted = NewProcess(command.command, command.cwd, command.env, stdin=False, followed=True)
        self._listener = listener
        self._id = processes.new_id()
        self._interrupts = kernel.interrupts
        self._collector = Collector()
        self._decoders = {
            name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")
        }
        self._exit_code: int | None = None
        self._files: list[str] = []
        self._stopped: tuple[Status, Error] | None = None

    def stop(self, status: Status, error: Error) -> None:
        if self._exit_code is None and not self._stopped:
            self._stopped = status, error
            self._kernel.changes.notify()

    def result(self) -> CommandResult:
        output = self._collector.finish()
        status, error = self._stopped or ("error" if self._exit_code else "ok", None)
        return CommandResult(
            self._exit_code, output.stdout, output.stderr, status, error, self._files, output.truncated
        )

    async def run(self) -> None:
        kernel = self._kernel
        async with kernel.command_turn:
            if self._stopped:
                return
            await kernel.recovered()
            await kernel.call(calls.TrackChanges(since=self._id))
            process = kernel.process
            try:
                if not self._stopped:
                    await self._run_process()
            except KernelDead as error:
                self.stop("died", Error("KernelDead", str(error)))
            finally:
                if kernel.process is process and not process.over:
                    with contextlib.suppress(GuestError, KernelDead, Unavailable):
                        await self._clean_up()

    async def _run_process(self) -> None:
        kernel, self.has_begun = self._kernel, True
        await processes.start(kernel, self._wanted, id=self._id)
        reader = asyncio.create_task(self._read())
        reader.add_done_callback(lambda _: kernel.changes.notify())
        await kernel.changes.until(
            lambda: reader.done() or self._stopped or kernel.interrupts != self._interrupts
        )
        if reader.done():
            reader.result()
        else:
            self.stop("error", Error("KeyboardInterrupt", ""))
            reader.cancel()
            await asyncio.wait([reader])

    async def _read(self) -> None:
        try:
            exit_code = await processes.read_output(self._kernel, self._id, self._hear, follow=True)
        except NotFound as error:
            self.stop("error", Error("NotFound", str(error)))
            return
        for name, decoder in self._decoders.items():
            await self._say(name, decoder.decode(b"", final=True))
        if not self._stopped:
            self._exit_code = exit_code

    async def _hear(self, output: Output) -> None:
        await self._say(output.type, self._decoders[output.type].decode(output.data))

    async def _say(self, stream: str, text: str) -> None:
        if text:
            event = self._collector.add_text(stream, text)
            if self._listener:
                await self._listener(event)

    async def _clean_up(self) -> None:
        """Forget the process, which kills it if it is running, and note the files that have changed."""
        kernel = self._kernel
        with contextlib.suppress(NotFound):
            await processes.remove(kernel, self._id)
        try:
            changes = all_changes(functools.partial(files.changed, kernel, self._id))
            self._files = sorted({change.path async for change in changes})
        except GuestError as error:
            self._collector.add_text("stderr", files.not_saved_yet(error))
        finally:
            await kernel.call(calls.UntrackChanges(since=self._id))
