"""Prints the report of `doctor` or `verify`."""

from warmcell.audit.report import Report

_STYLES = {"ok": "green", "warn": "yellow", "fail": "bold red"}


def print_checks(report: Report) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=False, pad_edge=False)
    for overflow in ("ellipsis", "ellipsis", "fold"):
        table.add_column(no_wrap=overflow == "ellipsis", overflow=overflow)
    for check in report.checks:
        table.add_row(Text(check.status, _STYLES[check.status]), Text(check.name, "bold"), Text(check.detail))
    Console().print(table)
