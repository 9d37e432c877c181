"""The code interpreter's routes: running a cell, and contexts."""

import time

import msgspec

from warmcell._util.text import without_colour
from warmcell.errors import InvalidInput, WarmcellError
from warmcell.models import NDJSON, Cell, validating
from warmcell.protocol.fields import Env, PathText
from warmcell.protocol.processes import ProcessModel
from warmcell.server.e2b import helpers
from warmcell.server.e2b.base import InSandbox
from warmcell.server.e2b.contexts import SandboxContexts, checked_language
from warmcell.server.e2b.helpers import Event
from warmcell.server.operations import Access, operation
from warmcell.server.streaming import Sending
from warmcell_guest.shared.extensions import E2B_CHART, E2B_DATA

_FORMS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    E2B_DATA: "data",
    E2B_CHART: "chart",
}
_RESTARTED = "warmcell: the kernel was restarted, so the variables of earlier cells are gone.\n"


class Code(msgspec.Struct):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: Env | None = None


class NewContext(msgspec.Struct):
    language: str | None = None
    cwd: PathText | None = None


class _OfContexts(InSandbox):
    @property
    def contexts(self) -> SandboxContexts:
        return SandboxContexts(self.kernel, self.transit, self.sandboxes.lock(f"{self.kernel.id}/contexts"))


class Contexts(_OfContexts):
    @operation("List contexts", Access.KERNEL)
    async def get(self) -> None:
        self.reply([context.described() for context in await self.contexts.all()])

    @operation("Create a context", Access.KERNEL, action="create context", takes=NewContext)
    async def post(self) -> None:
        wanted = self.body(NewContext)
        self.reply((await self.unless_hung_up(self.contexts.create(wanted.language, wanted.cwd))).described())


class OneContext(_OfContexts):
    @operation("Remove a context", Access.KERNEL, action="remove context")
    async def delete(self, name: str) -> None:
        await self.contexts.remove(name)
        self.reply()


class Restart(_OfContexts):
    @operation("Restart a context", Access.KERNEL, action="restart context")
    async def post(self, name: str) -> None:
        await self.contexts.restart(name)
        self.reply()


class Execute(_OfContexts, Sending):
    _has_failed = False  # an execution has one error at most

    @operation("Run a cell. Hanging up interrupts it", Access.KERNEL, NDJSON, action="execute", takes=Code)
    async def post(self) -> None:
        wanted = self.body(Code)
        if wanted.context_id and wanted.language:
            raise InvalidInput("give a context or a language, and not both")
        with validating():
            cell = Cell(wanted.code, env=wanted.env_vars or {}, forms="e2b")
        self.set_header("Content-Type", NDJSON)
        await self.unless_hung_up(self._run(cell, wanted.context_id or checked_language(wanted.language)))
        if self.has_gone:
            self.abort()  # as at E2B, where the SDK then asks if the sandbox is running

    async def _run(self, cell: Cell, context_id: str) -> None:
        helper, count = (await self.contexts.ready(context_id)).helper, None
        try:
            count = await (self._in_helper(cell, helper) if helper else self._in_kernel(cell))
        except WarmcellError as error:
            if not self.has_begun and not self.has_gone:
                raise
            await self._tell(Event("error", name=type(error).__name__, value=str(error)))
        if count is not None:
            await self.send_event({"type": "number_of_executions", "execution_count": count})
        await self.send_event({"type": "end_of_execution"})

    async def _in_kernel(self, cell: Cell) -> int | None:
        execution = await self.kernel.execute(cell, lambda event: self._tell(msgspec.convert(event, Event)))
        if execution.restarted and execution.status != "died":
            await self._tell(Event("stderr", _RESTARTED))
        if error := execution.error:
            await self._tell(Event("error", name=error.name, value=error.value, traceback=error.traceback))
        return execution.execution_count

    async def _in_helper(self, cell: Cell, helper: ProcessModel) -> int | None:
        request, count = {"code": cell.code, "env": cell.env}, None
        try:
            count = (
                await helpers.ask(self.kernel, self.transit, helper, request, self._tell)
            ).execution_count
        except helpers.Ended as ended:
            value = f"the context has lost its variables, and starts anew for the next cell: {ended}"
            await self._tell(Event("error", name="ContextEnded", value=value))
        await self.save_files()
        return count

    async def _tell(self, event: Event) -> None:
        match event.type:
            case "stdout" | "stderr" if event.text:
                await self.send_event({"type": event.type, "text": event.text, "timestamp": time.time_ns()})
            case "result":
                await self.send_event({"type": "result", "is_main_result": event.main, **_forms(event.data)})
            case "error" if not self._has_failed:
                self._has_failed, traceback = True, without_colour("\n".join(event.traceback))
                await self.send_event(
                    {"type": "error", "name": event.name, "value": event.value, "traceback": traceback}
                )


def _forms(data: dict[str, object]) -> dict[str, object]:
    forms = {_FORMS[kind]: form for kind, form in data.items() if kind in _FORMS}
    text = forms.get("text")
    if isinstance(text, str) and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        forms["text"] = text[1:-1]  # E2B shows a string without its quotes
    return forms | {"extra": {kind: form for kind, form in data.items() if kind not in _FORMS}}
