"""AsyncSandbox, which is also what a Sandbox runs."""

import asyncio
import atexit
import contextlib
import copy
import logging
import os
import secrets
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

import msgspec

from warmcell._util import aio, portal, this_process
from warmcell.errors import HostError, InvalidInput, KernelDead, NotFound, WarmcellError
from warmcell.execution import CommandResult, Error, Event, Execution, Listener, Result
from warmcell.models import (
    Cell,
    CheckpointModel,
    Command,
    Installation,
    KernelModel,
    NewFork,
    NewKernel,
    NewProcess,
    Packages,
    PolicyOptions,
)
from warmcell.protocol import kernelspec
from warmcell.sdk.arguments import checked
from warmcell.sdk.decorators import on_background
from warmcell.sdk.files import AsyncFiles
from warmcell.sdk.process import AsyncProcess
from warmcell.service import KernelHandle, sdk_cells, service_for
from warmcell.settings import Settings
from warmcell_guest.shared import arrow

if TYPE_CHECKING:
    import pandas

__all__ = ["AsyncSandbox", "CommandResult"]

T = TypeVar("T")

OnText = Callable[[str], object] | None

_EXIT_TIMEOUT = 30.0

log = logging.getLogger(__name__)


@this_process.cache
def _unclosed() -> set[KernelHandle]:
    """The kernels that this process has made on gateways, and still holds."""
    return set()


class AsyncSandbox:
    """A kernel in a VM of its own. It starts at `async with`, when awaited, or at its first use.

    With `url` it is on that gateway. `env` reaches only this kernel, and is in no template. The other
    arguments are settings, such as `image`, `memory_mib` or `idle_suspend`; with a gateway, the size and
    the backend are the gateway's.
    """

    def __init__(
        self,
        *,
        url: str | None = None,
        token: str | None = None,
        env: Mapping[str, str] | None = None,
        **settings: object,
    ) -> None:
        self.files = AsyncFiles(self._started)
        self._settings = Settings.load({"url": url, "token": token, **settings}, "the Sandbox's arguments")
        given = {name: getattr(self._settings, name) for name, value in settings.items() if value is not None}
        policy = {name: given.pop(name, None) for name in PolicyOptions.__struct_fields__}
        local_only = ", ".join(sorted(set(given) - {"image"}))
        if self._settings.url and local_only:
            raise InvalidInput(f"{local_only} cannot be set on a gateway; its operator chooses that")
        names_image = self._settings.url and ("image" in given or self._settings.image != "default")
        name = kernelspec.name_for(self._settings.image) if names_image else None
        self._wanted = checked(NewKernel, name=name, env=dict(env or {}), **policy)
        self._handle: KernelHandle | None = None
        self._starting = asyncio.Lock()
        self._is_ours = True
        self._closed = False
        self._pid = os.getpid()

    @classmethod
    @on_background
    async def connect(cls, kernel_id: str, *, url: str | None = None, token: str | None = None) -> Self:
        """A kernel that exists. Leaving a `with` block lets go of it, and only `close` stops it."""
        box = cls(url=url, token=token)
        box._handle = await service_for(box._settings).get(kernel_id)
        box._is_ours = False
        return box

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await portal.call(self._started())
        return self

    async def __aexit__(self, *_: object) -> None:
        await aio.uninterrupted(self.close() if self._is_ours else self.detach())

    @property
    def id(self) -> str:
        if not self._handle:
            raise InvalidInput("the sandbox has not started; await it, or use `async with`")
        return self._handle.id

    @property
    def state(self) -> str:
        """starting, running, suspended or dead. This blocks while it asks a gateway; `info` does not."""
        with contextlib.suppress(NotFound, KernelDead):
            return portal.wait(self.info()).warmcell.state if self._handle or self._closed else "starting"
        return "dead"

    @on_background
    async def info(self) -> KernelModel:
        """Its backend, usage and expiry. Asking does not wake it."""
        return await (await self._started()).describe()

    @on_background
    async def run(
        self,
        code: str,
        timeout: float | None = None,
        *,
        on_stdout: OnText = None,
        on_stderr: OnText = None,
        on_result: Callable[[Result], object] | None = None,
        on_error: Callable[[Error], object] | None = None,
    ) -> Execution:
        """Run a cell, after any that are waiting. An error in it comes back in the Execution.

        `timeout` counts from now, and so includes that wait.
        A timeout, or cancelling this call, interrupts the cell and keeps the variables; one that will not
        stop costs a restart. Callbacks run in the caller's thread as output comes, and hold up the cell.
        """
        cell = checked(Cell, code=code, timeout=timeout)
        listener = _listener(stdout=on_stdout, stderr=on_stderr, result=on_result, error=on_error)
        return await (await self._started()).execute(cell, listener)

    @on_background
    async def shell(
        self,
        command: str,
        timeout: float | None = None,
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        on_stdout: OnText = None,
        on_stderr: OnText = None,
    ) -> CommandResult:
        """Run a command with bash to its end, beside any cell. `cwd` and `env` are as for `start`."""
        wanted = checked(Command, command=command, timeout=timeout, cwd=cwd, env=dict(env or {}))
        return await (await self._started()).shell(wanted, _listener(stdout=on_stdout, stderr=on_stderr))

    @on_background
    async def start(
        self, command: str, *, cwd: str | None = None, env: Mapping[str, str] | None = None, pty: bool = False
    ) -> AsyncProcess:
        """Start a command with bash, and leave it running.

        `cwd` is from /workspace, and `env` adds to the kernel's. With `pty` it has a terminal.
        """
        wanted = checked(NewProcess, command=command, cwd=cwd, env=dict(env or {}), pty=pty)
        return AsyncProcess(self._started, await (await self._started()).start_process(wanted))

    @on_background
    async def processes(self) -> list[AsyncProcess]:
        """What `start` has started, for any client: those that run, and the latest that have ended."""
        return [AsyncProcess(self._started, model) for model in await (await self._started()).processes()]

    @on_background
    async def install(self, *packages: str) -> Installation:
        """Add Python packages, such as "docopt==0.6.2", and keep the variables. The host fetches them.

        All go in, or none. If one replaces what the kernel has imported, it is in `needs_restart`.
        """
        wanted = checked(Packages, packages=packages)
        installation = await (await self._started()).install(wanted)
        if installation.needs_restart:
            log.warning("%s", installation)
        return installation

    @on_background
    async def put_dataframe(self, name: str, frame: "pandas.DataFrame") -> None:
        """Set a variable in the kernel. The frame travels as Arrow."""
        if not name.isidentifier():
            raise InvalidInput(f"{name!r} cannot name a variable")
        data = await _converted(arrow.to_arrow, frame)
        async with self._spare_name() as file:
            await self.files.write(file, data)
            await self._serve("load_frame", name, file)

    @on_background
    async def get_dataframe(self, expression: str) -> "pandas.DataFrame":
        """The value of a variable or an expression in the kernel. The frame travels as Arrow."""
        async with self._spare_name() as file:
            await self._serve("dump_frame", expression, file)
            return await _converted(arrow.from_arrow, await self.files.read(file))

    @on_background
    async def fork(self, *, keep_random_state: bool = False) -> Self:
        """A new sandbox with a copy of this one's memory and files."""
        parent, child = await self._started(), copy.copy(self)
        child.files, child._starting = AsyncFiles(child._started), asyncio.Lock()
        child._is_ours, child._handle = True, None
        await child._adopt(parent.fork(NewFork(keep_random_state=keep_random_state)))
        return child

    @on_background
    async def checkpoint(self, name: str) -> CheckpointModel:
        """Save memory and files under a name, in the place of any checkpoint that has it."""
        return await (await self._started()).checkpoint(name)

    @on_background
    async def checkpoints(self) -> list[CheckpointModel]:
        return await (await self._started()).checkpoints()

    @on_background
    async def rollback(self, name: str) -> None:
        """Put memory and files back as they were at a checkpoint, which stays."""
        await (await self._started()).roll_back(name)

    @on_background
    async def delete_checkpoint(self, name: str) -> None:
        await (await self._started()).delete_checkpoint(name)

    @on_background
    async def suspend(self) -> None:
        """Go to disk now. The next call resumes it."""
        await (await self._started()).suspend()

    @on_background
    async def resume(self) -> None:
        await (await self._started()).resume()

    @on_background
    async def interrupt(self) -> None:
        await (await self._started()).interrupt()

    @on_background
    async def restart(self) -> None:
        """Clear the variables, and keep the files."""
        await (await self._started()).restart()

    @on_background
    async def close(self) -> None:
        """Stop the kernel, and remove its files. Idempotent."""
        async with self._starting:
            if self._handle and not self._closed and not self._is_inherited:
                with contextlib.suppress(NotFound):
                    await self._handle.remove()
            await self.detach()

    @on_background
    async def detach(self) -> None:
        """Let go of the kernel, and leave it for `connect`."""
        self._closed = True
        if self._handle and not self._is_inherited:
            _unclosed().discard(self._handle)
            await self._handle.close()

    @property
    def _is_inherited(self) -> bool:
        """Whether we are a child of `os.fork`, and the kernel is our parent's to use and to close."""
        return self._handle is not None and self._pid != os.getpid()

    async def _started(self) -> KernelHandle:
        if self._is_inherited:
            raise InvalidInput("this sandbox belongs to the parent of this process; make a new one here")
        async with self._starting:
            if self._closed:
                raise KernelDead("the sandbox has been closed")
            if not self._handle:
                await self._adopt(service_for(self._settings).create(self._wanted))
        assert self._handle is not None
        return self._handle

    async def _adopt(self, arriving: Coroutine[Any, Any, KernelHandle]) -> None:
        """If we are cancelled meanwhile, the kernel comes all the same, and has to be stopped."""

        async def arrive() -> None:
            self._handle, self._pid = await arriving, os.getpid()
            if self._settings.url:
                _unclosed().add(self._handle)

        try:
            await aio.uninterrupted(arrive())
        except asyncio.CancelledError:
            aio.spawn(self.close())
            raise

    async def _serve(self, name: str, *arguments: str) -> None:
        cell = checked(Cell, **msgspec.structs.asdict(sdk_cells.call(name, *arguments)))
        error = (await (await self._started()).execute(cell)).error
        if error:
            raise InvalidInput(f"in the kernel, {error.name}: {error.value}")

    @contextlib.asynccontextmanager
    async def _spare_name(self) -> AsyncIterator[str]:
        name = f".warmcell-{secrets.token_hex(6)}.arrow"
        try:
            yield name
        finally:
            with contextlib.suppress(WarmcellError):
                await self.files.remove(name)


def _listener(**callbacks: Callable[[Any], object] | None) -> Listener | None:
    """Gives each event to the callback that is named for its type."""

    async def listener(event: Event) -> None:
        callback = callbacks.get(event["type"])
        if callback:
            shape = {"result": Result, "error": Error}.get(event["type"])
            value = msgspec.convert(event, shape) if shape else event["text"]
            await portal.in_caller(lambda: callback(value))

    return listener if any(callbacks.values()) else None


async def _converted(convert: Callable[[Any], T], value: object) -> T:
    try:
        return await asyncio.to_thread(convert, value)
    except ImportError as error:
        raise HostError(f"{error}; run: pip install 'warmcell[dataframes]'") from error
    except Exception as error:  # pyarrow's and pandas's are of many kinds
        raise InvalidInput(f"this DataFrame cannot travel as Arrow: {error}") from error


@atexit.register
def _suspend_unclosed() -> None:
    """Embedded kernels end with us. Those on a gateway are left with no VM, for `connect` to find."""
    deadline = time.monotonic() + _EXIT_TIMEOUT
    for handle in list(_unclosed()):
        try:
            # A suspend runs to its end once it has been asked for, so even a late one is worth asking for.
            handle.suspend_at_exit(timeout=max(deadline - time.monotonic(), 1))
        except (NotFound, KernelDead):
            pass
        except WarmcellError as error:
            log.warning("kernel %s may be left running until it is idle: %s", handle.id, error)
