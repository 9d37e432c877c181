"""A safe, stateful Python for a program to use: on this host, or on a gateway."""

from warmcell.execution import Chart, Column, CommandResult, Error, Execution, Result, Series, Span, Table
from warmcell.models import CheckpointModel, Details, Installation, KernelModel, Usage
from warmcell.protocol.catalog import DatasetModel, StateModel
from warmcell.protocol.doors import Service
from warmcell.protocol.processes import ProcessModel
from warmcell.sdk.blocking import Catalog, Files, Process, Sandbox, run
from warmcell.sdk.catalog import AsyncCatalog
from warmcell.sdk.files import AsyncFiles
from warmcell.sdk.process import AsyncProcess
from warmcell.sdk.sandbox import AsyncSandbox
from warmcell.workspace import Entry

__all__ = [
    "AsyncCatalog",
    "AsyncFiles",
    "AsyncProcess",
    "AsyncSandbox",
    "Catalog",
    "Chart",
    "CheckpointModel",
    "Column",
    "CommandResult",
    "DatasetModel",
    "Details",
    "Entry",
    "Error",
    "Execution",
    "Files",
    "Installation",
    "KernelModel",
    "Process",
    "ProcessModel",
    "Result",
    "Sandbox",
    "Series",
    "Service",
    "Span",
    "StateModel",
    "Table",
    "Usage",
    "run",
]
