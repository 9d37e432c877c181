"""Serves the calls and streams about processes. `shared.calls` says what each must do."""

from concurrent.futures import Future

from warmcell_guest.agent.dispatch import accepts, serves
from warmcell_guest.agent.processes.table import ProcessTable
from warmcell_guest.shared import calls
from warmcell_guest.shared.streams import Stream


class ProcessHandlers:
    def __init__(self, table: ProcessTable) -> None:
        self._table = table

    @serves(calls.StartProcess, quick=True)
    def start(
        self,
        *,
        id: str,
        command: str,
        cwd: str,
        env: dict[str, str],
        stdin: bool = True,
        terminal: list[int] | None = None,
        followed: bool = False,
        timeout: float | None = None,
    ) -> Future[calls.ProcessInfo]:
        return self._table.start(
            id, command, cwd, env, stdin=stdin, terminal=terminal, followed=followed, timeout=timeout
        )

    @serves(calls.ListProcesses, quick=True)
    def describe_all(self) -> list[calls.ProcessInfo]:
        return [process.describe() for process in self._table.all()]

    @serves(calls.GetProcess, quick=True)
    def describe(self, *, id: str) -> calls.ProcessInfo:
        return self._table.get(id).describe()

    @serves(calls.SignalProcess, quick=True)
    def send_signal(self, *, id: str, number: int) -> None:
        self._table.get(id).send_signal(number)

    @serves(calls.ResizeTerminal, quick=True)
    def resize(self, *, id: str, columns: int, rows: int) -> None:
        self._table.get(id).resize(columns, rows)

    @serves(calls.RemoveProcess, quick=True)
    def remove(self, *, id: str) -> None:
        self._table.remove(id)

    @accepts(calls.ReadOutput)
    def read_output(self, stream: Stream, /, *, id: str, offset: int | None, follow: bool) -> None:
        self._table.get(id).add_reader(stream, offset, follow=follow)

    @accepts(calls.WriteInput)
    def write_input(self, stream: Stream, /, *, id: str, close: bool) -> None:
        self._table.get(id).add_writer(stream, close=close)
