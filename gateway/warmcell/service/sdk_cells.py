"""Cells that call the guest's `services` module. Guests of every release have it, so its names stay."""

import shlex

from warmcell.execution import CommandResult, Execution
from warmcell.models import Cell
from warmcell.protocol.processes import Command
from warmcell_guest.shared import extensions


def call(name: str, *arguments: str, timeout: float | None = None) -> Cell:
    code = f"{extensions.SERVICE_CALL}.services.{name}(*{tuple(map(str, arguments))!r})"
    return Cell(code, timeout, store_history=False)


def shell(command: Command, timeout: float | None) -> Cell:
    script = command.command
    if command.cwd or command.env:
        variables = [f"{name}={value}" for name, value in command.env.items()]
        script = shlex.join(["exec", "env", "-C", command.cwd or ".", "--", *variables, "bash", "-c", script])
    return call("shell", script, timeout=timeout)


def command_result(ran: Execution) -> CommandResult:
    codes = [result.data.get(extensions.EXIT_CODE) for result in ran.results]
    code = next((code for code in codes if isinstance(code, int)), None)
    status = "error" if code and ran.status == "ok" else ran.status
    return CommandResult(code, ran.stdout, ran.stderr, status, ran.error, ran.files, ran.truncated)
