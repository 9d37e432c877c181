"""One kernel on a gateway. Each method is a route."""

import contextlib
import io
import subprocess
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, TypeVar

import msgspec

from warmcell import errors, models, workspace
from warmcell._util import cleanup
from warmcell._util.pipes import Pipe
from warmcell.execution import CommandResult, Event, Execution, Listener
from warmcell.protocol.catalog import NewState, StateModel
from warmcell.protocol.message import decode
from warmcell.protocol.processes import Command, NewProcess, Output, OutputSink, ProcessModel, TerminalSize
from warmcell.service.base import Channels, KernelHandle
from warmcell.service.http import cleanup_remote
from warmcell.service.http.client import Client, Query, Route, encode
from warmcell.workspace import ByteRange, Change, Download, Entry
from warmcell_guest.shared.calls import start_of

T = TypeVar("T")


class HttpHandle(KernelHandle):
    def __init__(self, client: Client, id: str, *, is_new: bool = False) -> None:
        self.id, self.is_new = id, is_new
        self._client = client
        self._remover: subprocess.Popen[bytes] | None = None

    async def describe(self) -> models.KernelModel:
        return await self._ask("GET", models.KernelModel)

    async def update(self, changes: models.KernelUpdate) -> models.KernelModel:
        return await self._ask("PATCH", models.KernelModel, body=changes)

    async def close(self) -> None:
        if self._remover:
            with self._remover:
                self._remover.kill()
            self._remover = None
        await self._client.close()

    def remove_after_exit(self) -> None:
        self._remover = cleanup.start(cleanup_remote.__file__)
        assert self._remover.stdin is not None
        self._remover.stdin.write(f"{self._client.url_of(self._route())} {self._client.token}".encode())

    def suspend_at_exit(self, timeout: float, *, if_idle: bool = False) -> None:
        self._client.post_now(self._route("suspend"), timeout, {"if_idle": if_idle})

    async def suspend(self, *, if_idle: bool = False) -> None:
        await self._client.send("POST", self._route("suspend"), query={"if_idle": if_idle})

    async def resume(self) -> None:
        await self._post("resume")

    async def restart(self) -> None:
        await self._post("restart")

    async def shut_down(self, *, gracefully: bool) -> None:
        await self._post("shutdown", body=models.Shutdown(gracefully))

    async def fork(self, options: models.NewFork) -> KernelHandle:
        child = await self._ask("POST", models.KernelModel, "fork", body=options)
        return HttpHandle(self._client.another(), child.id, is_new=True)

    async def remove(self) -> None:
        await self._client.send("DELETE", self._route())

    async def save(self, name: str) -> StateModel:
        return await self._ask("POST", StateModel, "save", body=NewState(name))

    async def checkpoint(self, name: str) -> models.CheckpointModel:
        return await self._ask("POST", models.CheckpointModel, "checkpoints", body=models.NewCheckpoint(name))

    async def checkpoints(self) -> list[models.CheckpointModel]:
        return await self._ask("GET", list[models.CheckpointModel], "checkpoints")

    async def roll_back(self, name: str) -> None:
        await self._post("checkpoints", name, "rollback")

    async def delete_checkpoint(self, name: str) -> None:
        await self._client.send("DELETE", self._route("checkpoints", name))

    async def execute(self, cell: models.Cell, listener: Listener | None = None) -> Execution:
        return await self._run("execute", cell, listener, Execution, last="execution")

    async def interrupt(self) -> None:
        await self._post("interrupt")

    async def signal(self, number: int) -> None:
        await self._post("signal", body=models.Signal(number))

    async def connect(self, session: str = "") -> Channels:
        from warmcell.service.http.channels import HttpChannels  # the SDK does without `websockets`

        return await HttpChannels.open(self, self._client, session)

    async def write_file(self, path: str, chunks: AsyncIterable[bytes]) -> None:
        route, query = self._file(path)
        if query:  # an old gateway would hang up on the body, and its reason would be lost
            await self.stat("")
        await self._client.send("PUT", route, chunks, query)

    @contextlib.asynccontextmanager
    async def open_path(
        self, path: str, span: ByteRange | None = None
    ) -> AsyncIterator[Download | list[Entry]]:
        route, query = self._file(path)
        async with self._client.stream("GET", route, query=query, byte_range=span and _range(span)) as answer:
            if answer.status_code == 200 and answer.headers.get("Content-Type") == "application/json":
                yield decode(await answer.aread(), list[Entry], "the gateway's answer")
                return
            size = int(answer.headers.get("Content-Length", 0))
            if not span:
                yield Download(size, answer.aiter_bytes(), 0, size)
                return
            if answer.status_code == 200:
                raise errors.Unsupported(
                    f"the gateway at {self._client.url} does not serve parts of files; "
                    "upgrade it, and have any proxy pass `Range` on"
                )
            file_size = int(answer.headers.get("Content-Range", "0").rpartition("/")[2])
            start = start_of(span.offset, file_size)
            if answer.status_code == 206 and span.length != 0:
                yield Download(size, answer.aiter_bytes(), start, file_size)
            else:
                yield Download(0, workspace.chunks(io.BytesIO()), start, file_size)

    async def remove_file(self, path: str) -> None:
        route, query = self._file(path)
        await self._client.send("DELETE", route, query=query)

    async def stat(self, path: str, *, follow_links: bool = True) -> Entry:
        query: Query = {"path": workspace.normal(path, root=True), "follow_links": follow_links}
        return await self._client.ask("GET", self._route("stat"), Entry, query=query)

    async def glance(self, path: str) -> list[Entry] | None:
        shape: Any = list[Entry] | None
        found: list[Entry] | None = await self._client.ask(
            "GET", self._route("glance"), shape, query={"path": path}
        )
        return found

    async def make_folder(self, path: str) -> None:
        await self._post("mkdir", body=models.NewFolder(workspace.normal(path, root=True)))

    async def move(self, source: str, target: str) -> None:
        await self._post("move", body=models.Move(workspace.normal(source), workspace.normal(target)))

    async def refresh_share(self, news: models.Refresh) -> None:
        await self._post("share", "refresh", body=news)

    async def take_changes(self) -> list[Change]:
        return await self._ask("POST", list[Change], "share", "changes")

    async def connect_to_port(self, port: int) -> Pipe:
        from warmcell.service.http.tunnel import open_tunnel  # most programs do without `websockets`

        return await open_tunnel(self._client, self._route("ports", str(port)))

    async def preview(self, port: int, wanted: models.NewPreview) -> models.PreviewModel:
        if not self._client.is_gateway:
            return await super().preview(port, wanted)
        return await self._ask("POST", models.PreviewModel, "ports", str(port), "previews", body=wanted)

    async def install(self, wanted: models.Packages) -> models.Installation:
        return await self._ask("POST", models.Installation, "packages", body=wanted)

    async def _run_command(self, command: Command, listener: Listener | None) -> CommandResult:
        return await self._run("commands", command, listener, CommandResult, last="command")

    async def start_process(self, wanted: NewProcess) -> ProcessModel:
        return await self._ask("POST", ProcessModel, "processes", body=wanted)

    async def processes(self) -> list[ProcessModel]:
        return await self._ask("GET", list[ProcessModel], "processes")

    async def process(self, id: str) -> ProcessModel:
        return await self._ask("GET", ProcessModel, "processes", id)

    async def read_output(self, id: str, sink: OutputSink, *, offset: int = 0, follow: bool = False) -> None:
        async def listener(event: Event) -> None:
            await sink(msgspec.convert(event, Output))

        route, query = self._route("processes", id, "output"), {"offset": offset, "follow": follow}
        await self._events("GET", route, listener, last="end", query=query)

    async def write_input(self, id: str, chunks: AsyncIterable[bytes], *, close: bool = False) -> None:
        await self._client.send("POST", self._route("processes", id, "stdin"), chunks, {"close": close})

    async def wait_for_process(self, id: str) -> ProcessModel:
        return await self._ask("POST", ProcessModel, "processes", id, "wait")

    async def signal_process(self, id: str, number: int) -> None:
        await self._post("processes", id, "signal", body=models.Signal(number))

    async def resize_terminal(self, id: str, size: TerminalSize) -> None:
        await self._post("processes", id, "resize", body=size)

    async def remove_process(self, id: str) -> None:
        await self._client.send("DELETE", self._route("processes", id))

    def _route(self, *parts: str) -> Route:
        return "kernels", self.id, *parts

    def _file(self, path: str) -> tuple[Route, Query | None]:
        """A proxy may merge slashes, so an absolute path goes in the query, of a route that is its own."""
        path = workspace.normal(path, root=True)
        if path.startswith("/"):
            return self._route("file"), {"path": path}
        return self._route("files", *path.split("/")), None

    async def _ask(self, method: str, shape: type[T], *parts: str, body: object = None) -> T:
        return await self._client.ask(method, self._route(*parts), shape, body)

    async def _post(self, *parts: str, body: object = None) -> None:
        await self._client.send("POST", self._route(*parts), encode(body))

    async def _run(
        self, name: str, body: object, listener: Listener | None, shape: type[T], *, last: str
    ) -> T:
        if not listener:
            return await self._ask("POST", shape, name, body=body)
        return msgspec.convert(await self._events("POST", self._route(name), listener, last, body), shape)

    async def _events(
        self,
        method: str,
        route: Route,
        listener: Callable[[Event], Awaitable[None]],
        last: str,
        body: object = None,
        query: Mapping[str, int] | None = None,
    ) -> Event:
        """Give `listener` each event of an NDJSON answer, and return the one whose type is `last`."""
        async with self._client.stream(
            method, route, encode(body), query=query, accept=models.NDJSON
        ) as answer:
            async for line in _lines(answer.aiter_bytes()):
                event = decode(line, dict[str, Any], "the gateway's answer")
                if event["type"] == last:
                    return event
                if event["type"] == "problem":
                    details = (event.get(name) for name in ("code", "limit", "errno"))
                    raise errors.for_status(event["status"], event["message"], *details)
                await listener(event)
        raise errors.Unavailable(f"the gateway at {self._client.url} hung up before the end of its answer")


def _range(span: ByteRange) -> str:
    """HTTP cannot ask for no bytes, so then it is one."""
    if span.offset < 0:
        return str(span.offset)
    return f"{span.offset}-{'' if span.length is None else span.offset + max(span.length, 1) - 1}"


async def _lines(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Split at newlines alone. httpx also breaks at the line separators that JSON may have in a string."""
    line = bytearray()
    async for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield bytes(line + end)
            line.clear()
        line += rest
