"""AsyncSandbox, which is also what a Sandbox runs."""

import asyncio
import builtins
import contextlib
import copy
import logging
import os
import secrets
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

import msgspec

from warmcell._util import aio, portal
from warmcell.errors import HostError, InvalidInput, KernelDead, NotFound, WarmcellError
from warmcell.execution import CommandResult, Error, Event, Execution, Listener, Result
from warmcell.models import (
    MAX_PAGE,
    Cell,
    CheckpointModel,
    Installation,
    KernelModel,
    KernelQuery,
    KernelUpdate,
    NewFork,
    NewKernel,
    NewPreview,
    Packages,
    Ports,
)
from warmcell.protocol.catalog import StateModel
from warmcell.protocol.processes import Command, NewProcess
from warmcell.sdk import at_exit
from warmcell.sdk.arguments import checked, new_kernel
from warmcell.sdk.decorators import on_background
from warmcell.sdk.files import AsyncFiles
from warmcell.sdk.ports import Forward
from warmcell.sdk.process import AsyncProcess
from warmcell.service import KernelHandle, sdk_cells, service_for
from warmcell.settings import Settings
from warmcell_guest.shared import arrow

if TYPE_CHECKING:
    import pandas

__all__ = ["AsyncSandbox", "CommandResult"]

T = TypeVar("T")

OnText = Callable[[str], object] | None

log = logging.getLogger(__name__)


class AsyncSandbox:
    """A kernel in a VM of its own. It starts at `async with`, when awaited, or at its first use.

    With `url` it is on that gateway. `env` reaches only this kernel, and is in no template. `labels` are for
    `list` to find it by. The other arguments are settings, such as `image`, `memory_mib` or `idle_suspend`.
    A gateway gives the smallest of its sizes that fits, and its own backend.

    It can reach nothing but the hosts in `allow`, through a proxy, and the `services`, each of which is a
    URL or a Service. On a gateway, both must be within its `egress_allow`.

    `start_from` names a state that `save` has saved. Each of `datasets` is read-only at /data/NAME.
    """

    def __init__(
        self,
        *,
        url: str | None = None,
        token: str | None = None,
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        **settings: object,
    ) -> None:
        self.files = AsyncFiles(self._started)
        self._settings = Settings.load({"url": url, "token": token, **settings}, "the Sandbox's arguments")
        self._wanted = new_kernel(self._settings, settings, env=dict(env or {}), labels=dict(labels or {}))
        self._id: str | None = None
        self._handle: KernelHandle | None = None
        self._starting = asyncio.Lock()
        self._is_ours = True  # whether leaving a `with` block closes it
        self._is_new = self._closed = False
        self._pid = os.getpid()

    @classmethod
    def named(cls, name: str, **options: Any) -> Self:
        """The owner's kernel of that name. If there is none, it is made with these options, as by Sandbox.

        Callers who race get the same one. Leaving a `with` block suspends it, unless another caller has it at
        work, and only `close` removes it. With no `url` it is kept under `home`, for any process to find.
        """
        box = cls(**options)
        box._wanted = checked(NewKernel, **msgspec.structs.asdict(box._wanted) | {"alias": name or ""})
        box._is_ours = False
        return box

    @classmethod
    @on_background
    async def connect(
        cls, kernel_id: str, *, url: str | None = None, token: str | None = None, **settings: Any
    ) -> Self:
        """A kernel that exists. Leaving a `with` block lets go of it, and only `close` stops it."""
        box = cls(url=url, token=token, **settings)
        box._id, box._is_ours = kernel_id, False
        await box._started()
        return box

    @classmethod
    @on_background
    async def list(
        cls,
        *,
        labels: Mapping[str, str] | None = None,
        name: str | None = None,
        limit: int | None = None,
        after: KernelModel | None = None,
        **settings: Any,
    ) -> builtins.list[KernelModel]:
        """The kernels that have all these labels, oldest first. None is woken.

        For a page, give `limit`, and `after` the last of the page before. `settings` are such as `url`.
        """
        service = service_for(Settings.load(settings, "the arguments of `list`"))
        label = [
            f"{key}={value}" for key, value in checked(NewKernel, labels=dict(labels or {})).labels.items()
        ]
        found: builtins.list[KernelModel] = []
        while True:
            last = found[-1] if found else after
            most = MAX_PAGE if limit is None else min(limit - len(found), MAX_PAGE)
            query = checked(KernelQuery, label=label, alias=name, limit=most, after=last and last.cursor)
            found += (page := await service.kernels(query))
            if len(page) < most or len(found) == limit:
                return found

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await portal.call(self._started())
        return self

    async def __aexit__(self, *_: object) -> None:
        await aio.uninterrupted(self._leave())

    @property
    def id(self) -> str:
        if not self._id:
            raise InvalidInput("the sandbox has not started; await it, or use `async with`")
        return self._id

    @property
    def is_new(self) -> bool:
        """Whether this object made the kernel. Of callers who race for a name, it is true for one."""
        return self._is_new

    @property
    def state(self) -> str:
        """starting, running, suspended or dead. This blocks while it asks a gateway; `info` does not."""
        with contextlib.suppress(NotFound, KernelDead):
            return portal.wait(self.info()).warmcell.state if self._id or self._closed else "starting"
        return "dead"

    @on_background
    async def info(self) -> KernelModel:
        """Its backend, usage and expiry. Asking does not wake it."""
        return await (await self._started()).describe()

    @on_background
    async def update(self, /, **changes: object) -> KernelModel:
        """Change its `alias`, `labels`, `idle_suspend`, `suspended_ttl` or `max_lifetime`, even asleep.

        Once it has an alias, leaving a `with` block suspends it, as for `named`.
        `allow` and `services` replace its doors; a service of None is kept as it is.
        """
        model = await (await self._started()).update(checked(KernelUpdate, **changes))
        self._wanted = msgspec.structs.replace(self._wanted, alias=model.warmcell.alias)
        return model

    async def close_doors(self) -> None:
        """Close all of its doors, and cut the connections through them. Its variables and files stay."""
        await self.update(allow=[], services={})

    def forward(self, port: int, local_port: int = 0) -> Forward:
        """Within a `with` block, which gives its number, a port on 127.0.0.1 leads to the kernel's `port`."""
        return Forward(self._started, port, local_port)

    @on_background
    async def preview_url(self, port: int, expires: float = 3600) -> str:
        """On a gateway: a link by which any browser that has it reaches that port, for `expires` seconds."""
        port, wanted = checked(Ports, port=port).port, checked(NewPreview, expires=expires)
        return (await (await self._started()).preview(port, wanted)).url

    @on_background
    async def run(
        self,
        code: str,
        timeout: float | None = None,
        *,
        env: Mapping[str, str] | None = None,
        on_stdout: OnText = None,
        on_stderr: OnText = None,
        on_result: Callable[[Result], object] | None = None,
        on_error: Callable[[Error], object] | None = None,
    ) -> Execution:
        """Run a cell, after any that are waiting. An error in it comes back in the Execution.

        `timeout` counts from now, and so includes that wait. `env` is set for this cell alone.
        A timeout, or cancelling this call, interrupts the cell and keeps the variables; one that will not
        stop costs a restart. Callbacks run in the caller's thread as output comes, and hold up the cell.
        """
        cell = checked(Cell, code=code, timeout=timeout, env=dict(env or {}))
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
    async def processes(self) -> builtins.list[AsyncProcess]:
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
        """A new sandbox with a copy of this one's memory, files, labels and doors, and no name."""
        parent, child = await self._started(), copy.copy(self)
        child.files, child._starting = AsyncFiles(child._started), asyncio.Lock()
        child._is_ours, child._handle, child._id = True, None, None
        child._wanted = msgspec.structs.replace(self._wanted, alias=None)
        await child._adopt(parent.fork(NewFork(keep_random_state=keep_random_state)))
        return child

    @on_background
    async def save(self, name: str) -> StateModel:
        """Save memory and files for other kernels to `start_from`, in the place of any state of that name."""
        saved = await (await self._started()).save(name)
        for warning in saved.warnings:
            log.warning("%s", warning)
        return saved

    @on_background
    async def checkpoint(self, name: str) -> CheckpointModel:
        """Save memory and files under a name, in the place of any checkpoint that has it."""
        return await (await self._started()).checkpoint(name)

    @on_background
    async def checkpoints(self) -> builtins.list[CheckpointModel]:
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
            if self._id and not self._closed and not self._is_inherited:
                with contextlib.suppress(NotFound):
                    await (await self._find(self._id)).remove()
            await self.detach()

    @on_background
    async def detach(self) -> None:
        """Let go of the kernel, and leave it for `connect`."""
        self._closed = True
        await self._hang_up()

    @on_background
    async def _leave(self) -> None:
        """End a `with` block. A named sandbox can still be used, or closed, afterwards."""
        if not self._wanted.alias:
            return await (self.close() if self._is_ours else self.detach())
        try:
            if self._handle and not self._is_inherited:
                with contextlib.suppress(NotFound):
                    await self._handle.suspend(if_idle=True)
        finally:
            await self._hang_up()

    async def _hang_up(self) -> None:
        if self._handle and not self._is_inherited:
            handle, self._handle = self._handle, None
            at_exit.forget(handle)
            await handle.close()

    @property
    def _is_inherited(self) -> bool:
        """Whether we are a child of `os.fork`, and the kernel is our parent's to use and to close."""
        return self._id is not None and self._pid != os.getpid()

    async def _started(self) -> KernelHandle:
        if self._is_inherited:
            raise InvalidInput("this sandbox belongs to the parent of this process; make a new one here")
        async with self._starting:
            if self._closed:
                raise KernelDead("the sandbox has been closed")
            if not self._id:
                await self._adopt(service_for(self._settings).create(self._wanted))
            return await self._find(self.id)

    async def _find(self, id: str) -> KernelHandle:
        self._handle = self._handle or await service_for(self._settings).get(id)
        return self._handle

    async def _adopt(self, arriving: Coroutine[Any, Any, KernelHandle]) -> None:
        """If we are cancelled meanwhile, the kernel comes all the same, and has to be let go of."""

        async def arrive() -> None:
            self._handle, self._pid = await arriving, os.getpid()
            self._id, self._is_new = self._handle.id, self._handle.is_new
            at_exit.suspend(self._handle, if_idle=bool(self._wanted.alias))
            if self._wanted.alias:  # a server may open one for each request, and just drop it
                later = asyncio.get_running_loop().call_soon_threadsafe
                weakref.finalize(self, later, _drop, self._handle).atexit = False

        try:
            await aio.uninterrupted(arrive())
        except asyncio.CancelledError:
            aio.spawn(self._leave())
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


def _drop(handle: KernelHandle) -> None:
    at_exit.forget(handle)
    aio.spawn(handle.close())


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
