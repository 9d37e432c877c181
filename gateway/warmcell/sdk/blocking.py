"""Sandbox: AsyncSandbox, waited for. It works from any thread, and inside a running event loop."""

import builtins
from collections.abc import Mapping
from typing import Any, Self

from warmcell._util import portal
from warmcell.execution import Execution
from warmcell.models import KernelModel
from warmcell.sdk.catalog import AsyncCatalog
from warmcell.sdk.decorators import Facade, blocking
from warmcell.sdk.files import AsyncFiles
from warmcell.sdk.ports import Forward
from warmcell.sdk.process import AsyncProcess
from warmcell.sdk.sandbox import AsyncSandbox


class Files(Facade[AsyncFiles]):
    def __init__(self, inner: AsyncFiles) -> None:
        self._inner = inner

    write = blocking(AsyncFiles.write)
    read = blocking(AsyncFiles.read)
    stream = blocking(AsyncFiles.stream)
    list = blocking(AsyncFiles.list)
    remove = blocking(AsyncFiles.remove)
    stat = blocking(AsyncFiles.stat)
    mkdir = blocking(AsyncFiles.mkdir)
    move = blocking(AsyncFiles.move)
    upload = blocking(AsyncFiles.upload)
    download = blocking(AsyncFiles.download)


class Process(Facade[AsyncProcess]):
    """A process in a sandbox. It lives through suspends, and ends with a restart or a rollback."""

    def __init__(self, inner: AsyncProcess) -> None:
        self._inner = inner
        self.id, self.pid, self.command = inner.id, inner.pid, inner.command

    def __repr__(self) -> str:
        return repr(self._inner)

    info = blocking(AsyncProcess.info)
    poll = blocking(AsyncProcess.poll)
    output = blocking(AsyncProcess.output)
    follow = blocking(AsyncProcess.follow)
    write = blocking(AsyncProcess.write)
    wait = blocking(AsyncProcess.wait)
    kill = blocking(AsyncProcess.kill)
    resize = blocking(AsyncProcess.resize)
    remove = blocking(AsyncProcess.remove)


class Catalog(Facade[AsyncCatalog]):
    """The saved states and datasets of this host, or of a gateway. The arguments are AsyncCatalog's."""

    def __init__(self, **settings: object) -> None:
        self._inner = AsyncCatalog(**settings)

    states = blocking(AsyncCatalog.states)
    remove_state = blocking(AsyncCatalog.remove_state)
    share_state = blocking(AsyncCatalog.share_state)
    datasets = blocking(AsyncCatalog.datasets)
    add_dataset = blocking(AsyncCatalog.add_dataset)
    remove_dataset = blocking(AsyncCatalog.remove_dataset)
    share_dataset = blocking(AsyncCatalog.share_dataset)


class Sandbox(Facade[AsyncSandbox]):
    """A kernel in a VM of its own, which starts at once. The arguments are AsyncSandbox's."""

    def __init__(
        self,
        *,
        url: str | None = None,
        token: str | None = None,
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        **settings: object,
    ) -> None:
        inner = AsyncSandbox(url=url, token=token, env=env, labels=labels, **settings)
        self._inner = portal.wait(inner.__aenter__())

    @classmethod
    def named(cls, name: str, **options: Any) -> Self:
        """The owner's kernel of that name, made if there is none. See `AsyncSandbox.named`."""
        return cls._around(portal.wait(AsyncSandbox.named(name, **options).__aenter__()))

    @classmethod
    def list(
        cls,
        *,
        labels: Mapping[str, str] | None = None,
        name: str | None = None,
        limit: int | None = None,
        after: KernelModel | None = None,
        **settings: Any,
    ) -> builtins.list[KernelModel]:
        """The kernels that have all these labels, oldest first. See `AsyncSandbox.list`."""
        return portal.wait(AsyncSandbox.list(labels=labels, name=name, limit=limit, after=after, **settings))

    @classmethod
    def connect(
        cls, kernel_id: str, *, url: str | None = None, token: str | None = None, **settings: Any
    ) -> Self:
        """A kernel that exists. Leaving a `with` block lets go of it, and only `close` stops it."""
        return cls._around(portal.wait(AsyncSandbox.connect(kernel_id, url=url, token=token, **settings)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        portal.wait(self._inner.__aexit__())

    @property
    def id(self) -> str:
        return self._inner.id

    @property
    def is_new(self) -> bool:
        """Whether this object made the kernel."""
        return self._inner.is_new

    @property
    def state(self) -> str:
        """starting, running, suspended or dead."""
        return self._inner.state

    @property
    def files(self) -> Files:
        return Files(self._inner.files)

    def fork(self, *, keep_random_state: bool = False) -> Self:
        """A new sandbox with a copy of this one's memory and files."""
        return self._around(portal.wait(self._inner.fork(keep_random_state=keep_random_state)))

    def start(
        self, command: str, *, cwd: str | None = None, env: Mapping[str, str] | None = None, pty: bool = False
    ) -> Process:
        """Start a command with bash, and leave it running. See `AsyncSandbox.start`."""
        return Process(portal.wait(self._inner.start(command, cwd=cwd, env=env, pty=pty)))

    def processes(self) -> builtins.list[Process]:
        """What `start` has started, for any client: those that run, and the latest that have ended."""
        return [Process(inner) for inner in portal.wait(self._inner.processes())]

    def forward(self, port: int, local_port: int = 0) -> Forward:
        """Within a `with` block, which gives its number, a port on 127.0.0.1 leads to the kernel's `port`."""
        return self._inner.forward(port, local_port)

    info = blocking(AsyncSandbox.info)
    close_doors = blocking(AsyncSandbox.close_doors)
    preview_url = blocking(AsyncSandbox.preview_url)
    update = blocking(AsyncSandbox.update)
    run = blocking(AsyncSandbox.run)
    shell = blocking(AsyncSandbox.shell)
    install = blocking(AsyncSandbox.install)
    put_dataframe = blocking(AsyncSandbox.put_dataframe)
    get_dataframe = blocking(AsyncSandbox.get_dataframe)
    save = blocking(AsyncSandbox.save)
    checkpoint = blocking(AsyncSandbox.checkpoint)
    checkpoints = blocking(AsyncSandbox.checkpoints)
    rollback = blocking(AsyncSandbox.rollback)
    delete_checkpoint = blocking(AsyncSandbox.delete_checkpoint)
    suspend = blocking(AsyncSandbox.suspend)
    resume = blocking(AsyncSandbox.resume)
    interrupt = blocking(AsyncSandbox.interrupt)
    restart = blocking(AsyncSandbox.restart)
    close = blocking(AsyncSandbox.close)
    detach = blocking(AsyncSandbox.detach)

    @classmethod
    def _around(cls, inner: AsyncSandbox) -> Self:
        box = cls.__new__(cls)
        box._inner = inner
        return box


def run(code: str, timeout: float | None = None, **options: Any) -> Execution:
    """Run `code` in a new VM, which is then removed. The options are Sandbox's."""
    with Sandbox(**options) as box:
        return box.run(code, timeout)
