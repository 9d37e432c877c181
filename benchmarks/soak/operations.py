"""Each kind of request: what it sends, what it does to the model, and what is checked in its answer."""

import ast
import itertools
import random
import zlib
from typing import Any

import httpx

from soak.journal import Journal
from soak.model import Kernel, Model, State

_UPLOAD_SIZES = (100, 20_000, 600_000)

# Gives the State that it found, and leaves the next. Its file is written as a careful program would.
_CELL = """
import os, pathlib, zlib
found = (
    globals().get("variable"),
    int(open("file").read()) if os.path.exists("file") else None,
    tuple(
        (path.name, f"{{len(data)}} bytes, CRC {{zlib.crc32(data):x}}")
        for path in sorted(pathlib.Path("uploads").glob("*"))
        for data in [path.read_bytes()]
    ),
)
with open("file.new", "w") as file:
    print({number}, file=file, flush=True)
    os.fsync(file)
os.replace("file.new", "file")
os.fsync(folder := os.open(".", os.O_RDONLY))
os.close(folder)
variable = {number}
print(found)
"""


class Unanswered(Exception):
    """A request was not acknowledged, so it may or may not have had its effect."""


class Operations:
    """Each method raises Unanswered unless its request is acknowledged."""

    def __init__(
        self, http: httpx.AsyncClient, model: Model, chance: random.Random, journal: Journal
    ) -> None:
        self.gateway_is_stopping = False
        self._http, self._model, self._chance, self._journal = http, model, chance, journal
        self._numbers = itertools.count(1)

    async def create(self) -> None:
        await self._add_kernel(None, "/api/kernels", {State()})

    async def fork(self, kernel: Kernel) -> None:
        await self._add_kernel(kernel, "/fork", set(kernel.possible))

    async def execute(self, kernel: Kernel) -> None:
        number, expected = next(self._numbers), kernel.possible
        with kernel.becoming(state.after_cell(number) for state in expected):
            body = {"code": _CELL.format(number=number)}
            execution = await self._request(kernel, "POST", "/execute", f"of {number}", json=body)
            if execution["status"] != "ok":
                raise self._failure(kernel, f"a cell ended in {execution['status']}: {execution['error']}")
        found = State(*ast.literal_eval(execution["stdout"]))
        if found not in expected:
            allowed = "".join(f"\n  {state}" for state in expected)
            self._journal.violation(f"a cell found\n  {found}\nwhich is none of{allowed}", kernel)
        kernel.possible, kernel.checked = {found.after_cell(number)}, True

    async def upload(self, kernel: Kernel) -> None:
        name, data = self._chance.choice("ab"), self._chance.randbytes(self._chance.choice(_UPLOAD_SIZES))
        fingerprint = f"{len(data)} bytes, CRC {zlib.crc32(data):x}"
        with kernel.becoming(state.with_upload(name, fingerprint) for state in kernel.possible):
            await self._request(kernel, "PUT", f"/files/uploads/{name}", f"of {fingerprint}", content=data)

    async def remove(self, kernel: Kernel) -> None:
        name = self._chance.choice(kernel.certain_uploads)
        with kernel.becoming(state.without_upload(name) for state in kernel.possible):
            await self._request(kernel, "DELETE", f"/files/uploads/{name}")

    async def suspend(self, kernel: Kernel) -> None:
        kernel.suspended = _is_suspended(await self._request(kernel, "POST", "/suspend"))

    async def resume(self, kernel: Kernel) -> None:
        await self._request(kernel, "POST", "/resume")

    async def checkpoint(self, kernel: Kernel) -> None:
        with kernel.checkpointing(name := self._chance.choice(("one", "two"))):
            await self._request(kernel, "POST", "/checkpoints", f"of {name}", json={"name": name})

    async def rollback(self, kernel: Kernel, name: str | None = None) -> None:
        name = name or self._chance.choice(sorted(kernel.acknowledged_checkpoints))
        with kernel.becoming(kernel.checkpoints[name]):
            model = await self._request(kernel, "POST", f"/checkpoints/{name}/rollback")
        kernel.suspended, kernel.checked = _is_suspended(model), False

    async def restart(self, kernel: Kernel) -> None:
        with kernel.becoming(state.without_memory() for state in kernel.possible):
            await self._request(kernel, "POST", "/restart")

    async def delete(self, kernel: Kernel) -> None:
        kernel.may_be_deleted = True
        await self._request(kernel, "DELETE", "")
        del self._model.kernels[kernel.id]
        self._model.deleted.add(kernel.id)

    async def _add_kernel(self, parent: Kernel | None, path: str, states: set[State]) -> None:
        self._model.unborn.append(states)
        model = await self._request(parent, "POST", path, json={})
        self._model.unborn.remove(states)
        self._model.kernels[model["id"]] = kernel = Kernel(model["id"], states, running=True)
        kernel.history.extend(parent.history if parent else ())
        self._journal.note(kernel, f"forked from {parent.id}" if parent else "created")

    async def _request(
        self, kernel: Kernel | None, method: str, path: str, about: str = "", **body: Any
    ) -> Any:
        """The answer's JSON, if it has any. Only a gateway that is being stopped may refuse or hang up."""
        what, response = f"{method} {path} {about}".strip(), None
        if kernel:
            kernel.suspended = False
        try:
            response = await self._http.request(method, (kernel.route if kernel else "") + path, **body)
            outcome = f"{response.status_code} {'' if response.is_success else response.text}".strip()
            excused = response.status_code == httpx.codes.SERVICE_UNAVAILABLE
        except httpx.TransportError as error:
            outcome = f"no answer ({type(error).__name__})"
            excused = not isinstance(error, httpx.TimeoutException)
        if kernel:
            self._journal.note(kernel, f"{what}: {outcome}")
        if response and response.is_success:
            return response.json() if response.content else None
        raise (
            Unanswered
            if excused and self.gateway_is_stopping
            else self._failure(kernel, f"{what}: {outcome}")
        )

    def _failure(self, kernel: Kernel | None, what: str) -> Unanswered:
        self._journal.violation(what, kernel)
        if kernel:
            kernel.broken = True
        return Unanswered()


def _is_suspended(model: dict[str, Any]) -> bool:
    """Whether a kernel's model says that its memory is on disk."""
    return model["warmcell"]["state"] == "suspended" and not model["warmcell"]["memory_lost"]
