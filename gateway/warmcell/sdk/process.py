"""What `box.start` gives: a program that runs in the kernel's VM, beside its cells."""

import asyncio
import codecs
import io
from collections.abc import Awaitable, Callable

import msgspec

from warmcell import workspace
from warmcell._util import portal
from warmcell.errors import InvalidInput, TimedOut
from warmcell.models import Signal
from warmcell.protocol.fields import Seconds
from warmcell.protocol.processes import Output, ProcessModel, TerminalSize
from warmcell.sdk.arguments import checked
from warmcell.sdk.decorators import on_background
from warmcell.service import KernelHandle

SIGKILL = 9  # Linux's number, which the `signal` module lacks on Windows


class _Wait(msgspec.Struct):
    timeout: Seconds | None


class AsyncProcess:
    """A process in a sandbox. It lives through suspends, and ends with a restart or a rollback."""

    def __init__(self, handle: Callable[[], Awaitable[KernelHandle]], model: ProcessModel) -> None:
        self.id = model.id
        self.pid = model.pid
        self.command = model.command
        self._handle = handle

    def __repr__(self) -> str:
        return f"<process {self.pid}: {self.command!r}>"

    @on_background
    async def info(self) -> ProcessModel:
        return await (await self._handle()).process(self.id)

    @on_background
    async def poll(self) -> int | None:
        """Its exit code, or None while it runs."""
        return (await self.info()).exit_code

    @on_background
    async def output(self) -> str:
        """What it has written so far, stdout and stderr together. The last MiB is kept."""
        written = io.BytesIO()

        async def sink(output: Output) -> None:
            written.write(output.data)

        await (await self._handle()).read_output(self.id, sink)
        return written.getvalue().decode(errors="replace")

    @on_background
    async def follow(self, on_output: Callable[[str], object]) -> int:
        """Give `on_output` what it has written and all that it goes on to write, and return its exit code."""
        decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}

        async def sink(output: Output) -> None:
            text = decoders[output.type].decode(output.data)
            if text:
                await portal.in_caller(lambda: on_output(text))

        await (await self._handle()).read_output(self.id, sink, follow=True)
        return await self.wait()

    @on_background
    async def write(self, data: bytes | str = b"", *, close: bool = False) -> None:
        """Write to its stdin, waiting while it does not read. With `close`, it then finds the end."""
        try:
            source = io.BytesIO(data.encode() if isinstance(data, str) else data)
        except (TypeError, UnicodeEncodeError) as error:
            raise InvalidInput(f"a process's input must be bytes or Unicode text: {error}") from None
        await (await self._handle()).write_input(self.id, workspace.chunks(source), close=close)

    @on_background
    async def wait(self, timeout: float | None = None) -> int:
        """Its exit code: for a signal, 128 and the number. After `timeout` it runs on, and this raises."""
        try:
            async with asyncio.timeout(checked(_Wait, timeout=timeout).timeout or None):
                handle = await self._handle()
                model = await (handle.process if timeout == 0 else handle.wait_for_process)(self.id)
            if model.exit_code is not None:
                return model.exit_code
        except TimeoutError:
            pass
        raise TimedOut(f"process {self.pid} is still running after {timeout:g} s; wait again, or kill it")

    @on_background
    async def kill(self, signal: int = SIGKILL) -> None:
        """Signal it and its children. One that has ended is left as it is."""
        await (await self._handle()).signal_process(self.id, checked(Signal, number=signal).number)

    @on_background
    async def resize(self, columns: int, rows: int) -> None:
        """Resize the terminal of a process that has `pty`."""
        await (await self._handle()).resize_terminal(
            self.id, checked(TerminalSize, columns=columns, rows=rows)
        )

    @on_background
    async def remove(self) -> None:
        """Kill it if it is running, and forget it and its output."""
        await (await self._handle()).remove_process(self.id)
