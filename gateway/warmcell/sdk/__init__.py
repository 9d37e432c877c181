"""A safe, stateful Python for a program to use: on this host, or on a gateway."""

from warmcell.execution import Execution
from warmcell.sdk.blocking import Sandbox, run
from warmcell.sdk.sandbox import AsyncSandbox, CommandResult

__all__ = ["AsyncSandbox", "CommandResult", "Execution", "Sandbox", "run"]
