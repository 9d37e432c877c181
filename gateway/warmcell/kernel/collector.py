"""Gathers one cell's messages into an Execution."""

from typing import Any, Literal

import msgspec

from warmcell._util import text
from warmcell._util.units import MIB
from warmcell.execution import Error, Event, Execution, Result
from warmcell.protocol.activity import Status
from warmcell.protocol.factory import RequestDropped
from warmcell.protocol.message import Message

MAX_STREAM = 4 * MIB  # characters kept of stdout, and of stderr
MAX_RESULTS = 32 * MIB

_RESULT_OVERHEAD = 1024


class _Stream(msgspec.Struct):
    name: Literal["stdout", "stderr"]
    text: str


class _Transient(msgspec.Struct):
    display_id: str | None = None


class _Display(msgspec.Struct):
    data: dict[str, Any]
    metadata: dict[str, Any] | None = None
    transient: _Transient | None = None


class _Failure(msgspec.Struct):
    ename: str = ""
    evalue: str = ""
    traceback: list[str] = []

    def plain(self) -> Error:
        return Error(self.ename, self.evalue, [text.without_colour(line) for line in self.traceback])


class _Reply(_Failure):
    status: str = "ok"
    execution_count: int | None = None


class Collector:
    """Folds a cell's messages into an Execution, within its limits."""

    def __init__(self) -> None:
        self.execution = Execution()
        self.begun = self.idle = self.replied = False
        self._streams: dict[str, list[str]] = {"stdout": [], "stderr": []}
        self._budget = {"stdout": MAX_STREAM, "stderr": MAX_STREAM, "results": MAX_RESULTS}
        self._displays: dict[str, list[Result]] = {}

    def add(self, message: Message) -> Event | None:
        execution = self.execution
        match message.type:
            case "status":
                self.begun, self.idle = True, message.read(Status).execution_state == "idle"
            case "execute_input":
                execution.execution_count = message.read(_Reply).execution_count
            case "execute_reply":
                self.replied, reply = True, message.read(_Reply)
                if reply.ename == RequestDropped.__name__ and self.begun:
                    self.give_up_on_reply()
                elif reply.status != "ok":
                    execution.status, execution.error = "error", reply.plain()
            case "stream":
                stream = message.read(_Stream)
                return self.add_text(stream.name, stream.text)
            case "error":
                execution.status, execution.error = "error", message.read(_Failure).plain()
                return {"type": "error", **msgspec.structs.asdict(execution.error)}
            case "execute_result" | "display_data" | "update_display_data":
                return self._add_result(message)
        return None

    def give_up_on_reply(self) -> None:
        """ipykernel sends none if an interrupt lands just before or after the cell's own code."""
        self.replied, self.execution.status = True, "error"
        self.execution.error = self.execution.error or Error("KeyboardInterrupt", "")

    def finish(self) -> Execution:
        self.execution.stdout, self.execution.stderr = ("".join(pieces) for pieces in self._streams.values())
        return self.execution

    def add_text(self, stream: str, text: str) -> Event:
        kept = text[: self._budget[stream]]
        if kept:
            self._streams[stream].append(kept)
            self._budget[stream] -= len(kept)
        self.execution.truncated |= len(kept) < len(text)
        return {"type": stream, "text": text}

    def _add_result(self, message: Message) -> Event | None:
        if len(message.content) > MAX_RESULTS:
            self.execution.truncated = True
            return None
        display = message.read(_Display)
        result = Result(display.data, display.metadata or {}, main=message.type == "execute_result")
        display_id = (display.transient and display.transient.display_id) or ""
        self._budget["results"] -= len(message.content) + _RESULT_OVERHEAD
        if self._budget["results"] < 0:
            self.execution.truncated = True
        elif message.type == "update_display_data":
            for shown in self._displays.get(display_id, []):
                shown.data, shown.metadata = result.data, result.metadata
        else:
            self.execution.results.append(result)
            self._displays.setdefault(display_id, []).append(result)
        if result.main and isinstance(plain := result.data.get("text/plain"), str):
            self.execution.text = plain
        return {"type": "result", **msgspec.structs.asdict(result)}
