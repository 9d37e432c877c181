"""The tools that a model is given. MCP and the OpenAI and Anthropic formats all call these."""

import asyncio
import contextlib
import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from warmcell.errors import InvalidInput, NotFound, WarmcellError
from warmcell.execution import Execution
from warmcell.protocol import rendering
from warmcell.sdk import AsyncSandbox
from warmcell.settings import suggestion

MAX_IMAGES = 8
MAX_IMAGE = 3 << 20  # what the model APIs take, once it is in base64
MAX_READ = 16 << 20

_PNG = b"\x89PNG\r\n\x1a\n"
_Path = Annotated[str, msgspec.Meta(description="Relative to /workspace.")]


class Reply(NamedTuple):
    text: str
    images: Sequence[bytes] = ()  # PNG
    is_error: bool = False


class _Tool(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The fields are its arguments, and the docstring is what the model reads."""

    kernel_id: Annotated[str, msgspec.Meta(description="Leave out for your default kernel.")] | None = None


class RunPython(_Tool):
    """Run Python in a Jupyter kernel, in a VM with no network, so nothing can be installed. Variables and
    the files in /workspace are kept between calls. You get what it prints, its last expression
    and its charts."""

    code: str


class RunShell(_Tool):
    """Run a bash command in the kernel's /workspace, and get its output and exit code."""

    command: str


class WriteFile(_Tool):
    """Write a text file in the kernel's /workspace."""

    path: _Path
    content: str


class ReadFile(_Tool):
    """Read a text file, or look at a PNG, in the kernel's /workspace."""

    path: _Path


class ListFiles(_Tool):
    """List a folder in the kernel's /workspace."""

    path: _Path = ""


class UploadFile(_Tool):
    """Copy one of the user's files into the kernel's /workspace, under its own name. Given a folder,
    this lists it. It can read only beneath these folders:"""

    host_path: str


class Reset(_Tool):
    """Clear the kernel's variables. Its files stay."""


class NewKernel(_Tool):
    """Start another kernel and get its id, to pass as kernel_id. With `fork`, it is a copy of this one."""

    fork: bool = False


_TOOLS: dict[str, type[_Tool]] = {
    "run_python": RunPython,
    "run_shell": RunShell,
    "write_file": WriteFile,
    "read_file": ReadFile,
    "list_files": ListFiles,
    "upload_file": UploadFile,
    "reset": Reset,
    "new_kernel": NewKernel,
}


class Definition(NamedTuple):
    name: str
    description: str
    schema: dict[str, Any]


class Toolbox:
    """One caller's tools. Their default kernel is `box`, or else is made at first use from `options`."""

    def __init__(
        self,
        box: AsyncSandbox | None = None,
        *,
        folders: Sequence[str | os.PathLike[str]] = (),
        timeout: float | None = 120,
        budget: int = 8000,
        **options: Any,
    ) -> None:
        self._default = box or AsyncSandbox(**options)
        self._made = [] if box else [self._default]
        self._others: dict[str, AsyncSandbox] = {}
        self._folders = [Path(folder).resolve() for folder in folders]
        self._timeout, self._budget, self._options = timeout, budget, options

    def definitions(self) -> list[Definition]:
        found = []
        for name, tool in self._offered().items():
            schema = msgspec.json.schema(tool)["$defs"][tool.__name__]
            folders = [", ".join(map(str, self._folders))] if tool is UploadFile else []
            del schema["title"], schema["description"]
            found.append(
                Definition(name, " ".join([*(inspect.getdoc(tool) or "").split(), *folders]), schema)
            )
        return found

    async def call(self, name: str, arguments: Mapping[str, object] | str) -> Reply:
        """Whatever goes wrong comes back as a reply, for the model to act on. `arguments` may be JSON."""
        offered = self._offered()
        if name not in offered:
            return Reply(f"There is no tool {name[:100]!r}; {suggestion(name, offered)}", is_error=True)
        try:
            given = msgspec.json.decode(arguments or "{}") if isinstance(arguments, str) else arguments
            tool = msgspec.convert(given, offered[name])
        except (msgspec.DecodeError, UnicodeError) as error:
            return Reply(f"The arguments are wrong: {error}", is_error=True)
        box = self._default
        try:
            if tool.kernel_id:
                box = await self._kernel(tool.kernel_id)
            reply = await self._use(tool, box)
        except WarmcellError as error:
            reply = Reply(await self._explain(error, box), is_error=True)
        return reply._replace(text=rendering.shorten(reply.text, self._budget))

    async def close(self) -> None:
        """Stop the kernels that it made, and let go of the rest."""
        await asyncio.gather(*(box.close() for box in self._made), return_exceptions=True)
        for box in self._others.values():
            await box.detach()

    def _offered(self) -> dict[str, type[_Tool]]:
        return {name: tool for name, tool in _TOOLS.items() if tool is not UploadFile or self._folders}

    async def _kernel(self, id: str) -> AsyncSandbox:
        """A gateway says whose a kernel is. Without one, a model reaches only those that it was given."""
        with contextlib.suppress(InvalidInput):
            if id == self._default.id:
                return self._default
        if id not in self._others:
            if not self._options.get("url"):
                raise NotFound(f"there is no kernel {id[:100]!r}; leave kernel_id out, or call new_kernel")
            access = {name: self._options.get(name) for name in ("url", "token")}
            self._others[id] = await AsyncSandbox.connect(id, **access)
        return self._others[id]

    async def _explain(self, error: WarmcellError, box: AsyncSandbox) -> str:
        if isinstance(error, NotFound) and box is self._default and box in self._made:
            try:
                await box.info()
            except WarmcellError:
                fresh = AsyncSandbox(**self._options)
                self._made.append(fresh)
                self._default = fresh
                return (
                    "Your kernel has expired, with its variables and files. The next call starts a new one."
                )
        return str(error)

    async def _use(self, tool: _Tool, box: AsyncSandbox) -> Reply:
        match tool:
            case RunPython():
                ran = await box.run(tool.code, self._timeout)
                return Reply(ran.render(self._budget), _showable(ran.images), ran.status != "ok")
            case RunShell():
                done = await box.shell(tool.command, self._timeout)
                output = Execution(stdout=done.stdout, stderr=done.stderr, error=done.error, files=done.files)
                ending = "" if done.exit_code is None else f"\n[exit code {done.exit_code}]"
                return Reply(output.render(self._budget) + ending, is_error=done.status != "ok")
            case WriteFile():
                await box.files.write(tool.path, tool.content)
                return Reply(f"Wrote {tool.path}")
            case ReadFile():
                return _shown(await box.files.read(tool.path, limit=MAX_READ))
            case ListFiles():
                entries = await box.files.list(tool.path)
                lines = (f"{e.name}/" if e.type == "folder" else f"{e.name}  {e.size} bytes" for e in entries)
                return Reply("\n".join(lines) or "[empty]")
            case UploadFile():
                return await self._upload(tool.host_path, box)
            case NewKernel():
                new = await (box.fork() if tool.fork else AsyncSandbox(**self._options))
                self._made.append(new)
                self._others[new.id] = new
                return Reply(new.id)
        await box.restart()
        return Reply("The variables are cleared.")

    async def _upload(self, host_path: str, box: AsyncSandbox) -> Reply:
        try:
            path = Path(self._folders[0], host_path).resolve()
            beneath = [path.relative_to(folder) for folder in self._folders if path.is_relative_to(folder)]
            if not any(all(not part.startswith(".") for part in rest.parts) for rest in beneath):
                raise InvalidInput(
                    f"only what is not hidden in {', '.join(map(str, self._folders))} can be read"
                )
            if path.is_dir():
                return Reply(
                    "\n".join(sorted(name for name in os.listdir(path) if name[0] != ".")) or "[empty]"
                )
        except (OSError, ValueError, RuntimeError) as error:
            raise InvalidInput(f"cannot read {host_path!r}: {error}") from error
        if not path.is_file():
            raise NotFound(f"there is no file {path}")
        await box.files.upload(path)
        return Reply(f"Copied to /workspace/{path.name}")


def _showable(images: Sequence[bytes]) -> list[bytes]:
    """One that a model's API refuses would fail the whole conversation."""
    return [image for image in images if image.startswith(_PNG) and len(image) <= MAX_IMAGE][:MAX_IMAGES]


def _shown(content: bytes) -> Reply:
    if images := _showable([content]):
        return Reply("[an image]", images)
    with contextlib.suppress(UnicodeDecodeError):
        if b"\0" not in content:
            return Reply(content.decode() or "[empty]")
    return Reply(f"This is {len(content)} bytes that are not text; open it with run_python.", is_error=True)
