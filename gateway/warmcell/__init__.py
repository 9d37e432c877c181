"""Jupyter kernels in warm microVMs."""

import importlib
from typing import TYPE_CHECKING, Any

from warmcell.errors import WarmcellError

if TYPE_CHECKING:
    from warmcell.sdk import (
        AsyncCatalog,
        AsyncFiles,
        AsyncProcess,
        AsyncSandbox,
        Catalog,
        Chart,
        CheckpointModel,
        Column,
        CommandResult,
        DatasetModel,
        Details,
        Entry,
        Error,
        Execution,
        Files,
        Installation,
        KernelModel,
        Process,
        ProcessModel,
        Result,
        Sandbox,
        Series,
        Service,
        Span,
        StateModel,
        Table,
        Usage,
        run,
    )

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
    "WarmcellError",
    "run",
]


def __getattr__(name: str) -> Any:
    """The provisioner and the command import this package too, and should not wait for the SDK."""
    if name not in __all__:
        raise AttributeError(f"module 'warmcell' has no attribute {name!r}")
    return getattr(importlib.import_module("warmcell.sdk"), name)
